"""One run's record: its messages under any of their usual keys, with its task, its tools and its labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mechplan import InputError
from mechplan.studies.memory.logs.conversation import REASONING, Message, digest, text_of
from mechplan.studies.memory.logs.formats import gemini, mini_swe_agent, responses
from mechplan.studies.memory.logs.formats.parts import (
    Record,
    Unknown,
    filled,
    from_json,
    is_plain_document,
    kind_of,
    listed,
)
from mechplan.studies.memory.logs.formats.tools import tools_in
from mechplan.studies.memory.logs.messages import as_records, normalise, without
from mechplan.studies.memory.logs.trajectories import Trajectory, as_label
from mechplan.toolkit import brief

MESSAGE_KEYS = ("messages", "traj", "history", "conversations", "conversation", "contents", "trajectory", "items")
SYSTEM_KEYS = ("system", "systemInstruction", "system_instruction", "systeminstruction")  # tables have lower case
TASK_KEYS = ("task_id", "task", "instance_id")
KNOWN = (
    "These are read: OpenAI chat and Responses, Anthropic, Bedrock Converse, Gemini, Ollama, ShareGPT, Codex, "
    "Claude Code, SWE-agent, mini-swe-agent, tau-bench, tau2-bench, Inspect and ATIF. To convert any other, write "
    'a line of JSON for each run: {"task_id": "1", "messages": [{"role": "user", "content": "Hi"}, '
    '{"role": "assistant", "content": "Hello"}]}. Tool calls and their results are as in OpenAI chat.'
)
RELEASED_PARTS = (
    *("text", "tool_use", "tool_result", "thinking", "redacted_thinking"),
    *("image", "image_url", "input_audio", "document", "file"),
)


def as_run(record: Any, where: str, task: str | None, unknown: Unknown) -> Trajectory:
    """`task` serves if the record names none. A run that is refused adds nothing to `unknown`."""
    if isinstance(record, Trajectory):
        return record
    record = record if isinstance(record, Mapping) else {"messages": record}
    record = _with_config(record)
    given = _messages(record, where)
    reply = _reply(record, given, where)
    given += reply
    counted: Unknown = Counter()
    is_mini = mini_swe_agent.wrote(record, given)
    if is_mini:
        given = mini_swe_agent.with_actions(responses.as_chat(given, counted))
    messages = normalise(_system(record), where, counted) + normalise(given, where, counted)
    named = next((_task(record[key]) for key in TASK_KEYS if record.get(key) not in (None, "")), task)
    actions = [message for message in messages if message["role"] == "assistant"]
    if not actions:
        about = f" (task {brief(named)})" if named else ""
        raise InputError(f"{where}{about} has no assistant message, so no decision point.")
    sent = [without(message, "labels", *REASONING) for message in messages]
    run = Trajectory(
        named or _opening(sent),
        sent,
        dict(_labels(from_json(record.get("labels"), where), actions, where)),
        where,
        tools=tools_in(record, where),
        reasoning=[{key: action[key] for key in REASONING if key in action} for action in actions],
        read_as_released=not is_mini and not reply and all(map(_was_read_rightly, given)),
    )
    unknown.update(counted)
    return run


def _messages(record: Mapping[str, Any], where: str) -> list[Record]:
    values = (from_json(record.get(key), f'{where}, "{key}"') for key in MESSAGE_KEYS)
    found = next((value for value in values if isinstance(value, list | tuple)), None)
    if found is None and any(isinstance(record.get(key), list) for key in ("input", "output")):
        asked = record.get("input")
        found = [{"role": "user", "content": asked}] if isinstance(asked, str) else listed(asked)
        found += record["output"] if isinstance(record.get("output"), list) else []
    if found is None or (found and not any(map(_may_be_message, found))):
        raise InputError(f"{where}: found {brief(record.get('messages', record))}, which is no known log. {KNOWN}")
    return as_records(found, where)


def _with_config(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gemini's Python client takes the system instruction and the tools in a "config"."""
    config = record.get("config")
    return {**config, **filled(record)} if "contents" in record and isinstance(config, Mapping) else record


def _reply(record: Mapping[str, Any], given: Sequence[Record], where: str) -> list[Record]:
    """A reply that was saved beside its request, as Converse, OpenAI, Gemini or Ollama returned it."""
    if given and (responses.is_models(given[-1]) or given[-1].get("role") == "model"):
        return []
    for holder in (record, record.get("response")):
        match holder:
            case {"output": {"message": {**reply}}} | {"choices": [{"message": {**reply}}, *_]}:
                return as_records([{"role": "assistant", **reply}], where)
            case {"candidates": [{"content": {**reply}}, *_]}:
                return as_records([{"role": "model", **reply}], where)
            case {"message": {"role": "assistant", **reply}} | {"role": "assistant", **reply}:
                return as_records([{"role": "assistant", **reply}], where)
    return []


def _may_be_message(value: Any) -> bool:
    return isinstance(value, Mapping) and bool({"role", "from", "parts"} & value.keys())


def _system(record: Mapping[str, Any]) -> list[Record]:
    is_response = "input" in record or isinstance(record.get("output"), list)
    keys = (*SYSTEM_KEYS, "instructions") if is_response else SYSTEM_KEYS
    system = next(filter(None, map(record.get, keys)), None)
    if isinstance(system, Mapping) and "parts" in system:
        system = gemini.parts_of(system)
    return [{"role": "system", "content": system}] if system else []


def _was_read_rightly(message: Record) -> bool:
    """Whether version 0.1.0 is sure to have read a message as it is read today."""
    parts = [part for part in listed(message.get("content")) if not isinstance(part, str)]
    parts += [one for part in parts if kind_of(part) == "tool_result" for one in listed(part.get("content"))]
    are_known = all(
        isinstance(part, str) or (kind_of(part) in RELEASED_PARTS and "value" not in part) for part in parts
    )
    has_id = message.get("role") not in ("tool", "function") or {"tool_call_id", "tool_call_ids"} & message.keys()
    was_dropped = any(map(message.get, ("refusal", "images", "audio"))) or any(map(is_plain_document, parts))
    return are_known and bool(has_id) and not was_dropped


def _task(name: Any) -> str:
    """12, 12.0 and "12 " are one task. Taken as three, they could fall on two sides of a split."""
    return str(int(name) if isinstance(name, float) and name.is_integer() else name).strip()


def _opening(messages: Sequence[Message]) -> str:
    """With no task id, runs that open with the same request count as one task, so that a split can't part them."""
    return digest(text_of([message for message in messages if message["role"] == "user"][:1]))[:12]


def _labels(columns: Any, actions: Sequence[Message], where: str) -> Iterator[tuple[str, list[bool | None]]]:
    columns = columns or {}
    marks = [action.get("labels", {}) for action in actions]
    for given in (columns, *marks):
        if not isinstance(given, Mapping):
            raise InputError(f'{where}: "labels" is {brief(given)}. Give an object with a key for each target.')
    for name in sorted({*columns, *(name for mark in marks for name in mark)}):
        column = columns.get(name, [mark.get(name) for mark in marks])
        if not isinstance(column, list) or len(column) != len(actions):
            raise InputError(
                f'{where}: the labels for "{name}" are {brief(column)}. '
                f"Give a list with one for each of the {len(actions)} assistant messages."
            )
        yield name, [as_label(entry, f'{where}, turn {turn}, label "{name}"') for turn, entry in enumerate(column, 1)]
