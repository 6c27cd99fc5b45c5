"""OpenAI, Anthropic and SWE-agent messages, checked and put in OpenAI's form."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mechplan import InputError
from mechplan.studies.memory.logs.conversation import Message
from mechplan.toolkit import brief, message_text

ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}
UNSEEN = ("thinking", "redacted_thinking")  # an API drops these from later requests


class _Dumped(str):
    """A call's arguments, which were given as a mapping."""


def check(message: Any, where: str) -> None:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f'{where}: found {brief(message)}. A message needs a "role" among {", ".join(ROLES)}.')
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(
        isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping) for call in calls
    ):
        raise InputError(
            f'{where}: "tool_calls" is {brief(calls)}. Give a list of {{"id", "function": {{"name", "arguments"}}}}.'
        )


def normalise(messages: Sequence[Any], where: str) -> list[Message]:
    """Messages with text content and only the fields that are sent. Assistant messages keep their "labels"."""
    found: list[Message] = []
    awaited = None  # the id of a SWE-agent action, whose output comes as the user's message
    for number, message in enumerate(messages, 1):
        check(message, f"{where}, message {number}")
        if message.get("is_demo"):
            continue
        if awaited and message["role"] == "user":
            message = {**message, "role": "tool", "tool_call_id": awaited}
        awaited = None
        if message["role"] == "assistant" and message.get("action") and not message.get("tool_calls"):
            awaited = f"action_{number}"
            calls = [_call(awaited, "command", message["action"])]
            message = {**message, "content": message.get("thought"), "tool_calls": calls}
        found += _converted(message, found[-1] if found else {}, number)
    return found


def _converted(message: Message, previous: Message, number: int) -> Iterator[Message]:
    role, content = ROLES[message["role"]], message.get("content")
    parts = content if isinstance(content, list) else [] if content is None else [content]
    for result in _of_type(parts, "tool_result"):
        yield {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": _text(result.get("content"))}
    text = _text(parts)
    if role == "assistant":
        calls = _calls(message, parts, number)
        extra = {"tool_calls": calls, "labels": message.get("labels")}
        yield {"role": role, "content": text, **{name: entry for name, entry in extra.items() if entry}}
    elif role == "tool":
        yield {"role": role, "tool_call_id": _answered(message, previous), "content": text}
    elif text or not _of_type(parts, "tool_result"):
        yield {"role": role, "content": text}


def _calls(message: Message, parts: list[Any], number: int) -> list[dict[str, Any]]:
    given = [*(message.get("tool_calls") or []), *_of_type(parts, "tool_use")]
    if isinstance(message.get("function_call"), Mapping):
        given.append(message["function_call"])
    calls = []
    for index, call in enumerate(given):
        function = call.get("function", call)
        arguments = function.get("arguments", function.get("input", ""))
        calls.append(_call(call.get("id") or f"call_{number}_{index}", function.get("name"), arguments))
    return calls


def _call(key: Any, name: Any, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else _Dumped(json.dumps(arguments, ensure_ascii=False))
    return {"id": key, "type": "function", "function": {"name": name, "arguments": text}}


def with_arguments_as_given(message: Message) -> Message:
    """For a chat template, which may quote text where it would print a mapping as it is."""
    if not message.get("tool_calls"):
        return message
    return {**message, "tool_calls": [_as_given(call) for call in message["tool_calls"]]}


def _as_given(call: Mapping[str, Any]) -> Mapping[str, Any]:
    arguments = call.get("function", {}).get("arguments")
    if not isinstance(arguments, _Dumped):
        return call
    return {**call, "function": {**call["function"], "arguments": json.loads(arguments)}}


def _answered(message: Message, previous: Message) -> Any:
    """The id of the call that a result answers."""
    several = message.get("tool_call_ids")
    named = message.get("tool_call_id") or (several[0] if isinstance(several, list) and several else None)
    return named or next((call["id"] for call in previous.get("tool_calls", [])), None)


def _of_type(parts: list[Any], kind: str) -> list[Mapping[str, Any]]:
    return [part for part in parts if isinstance(part, Mapping) and part.get("type") == kind]


def _text(content: Any) -> str:
    """The text of some content. An image or a document stands as its type, not as its bytes."""
    lines = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, Mapping) and "text" not in part else None
        if part is not None and kind not in ("tool_use", "tool_result", *UNSEEN):
            media = kind in ("image", "image_url", "input_audio", "document", "file")
            lines.append(f"[{kind}]" if media else message_text({"content": [part]}))
    return "\n".join(lines).encode(errors="replace").decode()
