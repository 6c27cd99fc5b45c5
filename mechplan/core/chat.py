"""Chat messages as the text that a model reads."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mechplan.core.errors import InputError, brief

Message = Mapping[str, Any]


def message_text(message: Message) -> str:
    """A message's content and its tool calls. Many templates drop the calls or fail on null content."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(_part_text(part) for part in content)
    calls = [call.get("function", call) for call in message.get("tool_calls") or []]
    lines = [f"Tool call: {call.get('name')}({_as_text(call.get('arguments', ''))})" for call in calls]
    return "\n".join(filter(None, [_as_text(content), *lines]))


def render_chat(tokenizer: Any, messages: Sequence[Message], where: str = "The prompt") -> str:
    """The messages through the tokenizer's template, ready for the assistant to speak or go on."""
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(f"{where} is a list of chat messages, and this model has no chat template. Give plain text.")
    turns = [_turn(message, where) for message in messages]
    going_on = turns[-1]["role"] == "assistant"
    problem = "it leaves out a message"
    for attempt in (turns, _alternating(turns)):
        try:
            text = tokenizer.apply_chat_template(
                attempt, tokenize=False, add_generation_prompt=not going_on, continue_final_message=going_on
            )
        except Exception as error:  # a template may raise anything
            problem = str(error)
            continue
        if all(turn["content"].strip() in text for turn in attempt if turn["role"] == "tool"):
            return str(text)
    raise InputError(f"{where}: the model's chat template refuses these messages ({problem}). Check their roles.")


def _turn(message: Message, where: str) -> dict[str, str]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'{where}: a chat message needs a "role" and "content": found {brief(message)}.')
    return {"role": message["role"], "content": message_text(message)}


def _alternating(turns: list[dict[str, str]]) -> list[dict[str, str]]:
    """For templates with no tool role: results are the user's, and one speaker's turns are joined."""
    joined: list[dict[str, str]] = []
    for turn in turns:
        if turn["role"] == "tool":
            turn = {"role": "user", "content": f"Tool result: {turn['content']}"}
        if joined and joined[-1]["role"] == turn["role"]:
            turn = {"role": turn["role"], "content": f"{joined.pop()['content']}\n\n{turn['content']}"}
        joined.append(turn)
    return joined


def _part_text(part: Any) -> str:
    return _as_text(part["text"] if isinstance(part, Mapping) and "text" in part else part)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
