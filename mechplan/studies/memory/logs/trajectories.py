"""Recorded agent runs, and the decision points in them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from mechplan import InputError
from mechplan.studies.memory.logs.conversation import Conversation, Message, digest, text_of
from mechplan.studies.memory.logs.formats import normalise
from mechplan.toolkit import brief, parse_json, read_text

MESSAGE_KEYS = ("messages", "traj", "history")
TASK_KEYS = ("task_id", "task", "instance_id")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
SYNTHETIC = "These runs are synthetic: they show the method at work, and say nothing of real agents."

Given: TypeAlias = "str | PathLike[str] | Iterable[Any]"


@dataclass(frozen=True)
class Trajectory:
    """One run, as OpenAI-style messages. `labels` has, for each target, an entry for each assistant message."""

    task: str
    messages: Sequence[Message]
    labels: Mapping[str, Sequence[bool | None]] = field(default_factory=dict)
    where: str = "The run"
    synthetic: bool = False

    @cached_property
    def conversation(self) -> Conversation:
        return Conversation.of(self.messages)

    @cached_property
    def points(self) -> list[DecisionPoint]:
        """One before each assistant message that anything comes before."""
        first = 0 if self.conversation.prefix else 1
        return [DecisionPoint(self, turn) for turn in range(first, len(self.conversation.blocks))]

    def _identity(self) -> str:
        return digest([self.task, self.messages, self.labels])


@dataclass(frozen=True, eq=False)
class DecisionPoint:
    """The moment before a run's assistant message. `turn` counts those from 0."""

    run: Trajectory
    turn: int

    @property
    def history(self) -> Conversation:
        """All that features may be computed from."""
        return self.run.conversation.before(self.turn)

    @property
    def action(self) -> Message:
        """The assistant message that comes next. It is for labels only."""
        return self.run.conversation.blocks[self.turn][0]

    @property
    def where(self) -> str:
        return f"{self.run.where}, turn {self.turn + 1}"


def read_trajectories(source: Given, limit: int | None = None) -> list[Trajectory]:
    """Runs from a file, a folder, or a list of records or of message lists. `limit` takes some, spread over tasks."""
    if limit is not None and limit < 1:
        raise InputError(f"The limit is a number of runs, 1 or more: found {limit}.")
    if isinstance(source, str | PathLike):
        runs = [run for path in _files(Path(source).expanduser()) for run in _in_file(path)]
    else:
        runs = _runs([source] if isinstance(source, Mapping) else list(source), "The trajectories", None)
    return runs if limit is None else _spread(runs, limit)


def check_tasks(runs: Sequence[Trajectory], fewest: int) -> None:
    if (count := len({run.task for run in runs if run.points})) < fewest:
        raise InputError(
            f"{runs[0].where} and the rest: found {count} task(s), and holding some out takes {fewest} or more. "
            'Add runs, raise the limit, or give each run a "task_id".'
        )


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    named = (file for file in path.rglob("*") if file.name.lower().removesuffix(".gz").endswith(SUFFIXES))
    visible = (file for file in named if not any(part.startswith(".") for part in file.relative_to(path).parts))
    if not (files := sorted(filter(Path.is_file, visible))):
        raise InputError(f"{path} holds no {', '.join(SUFFIXES)} file. Give a folder of trajectories, or one file.")
    # SWE-agent keeps its predictions and settings beside its .traj files.
    return [file for file in files if ".traj" in file.suffixes] or files


def _in_file(path: Path) -> list[Trajectory]:
    values = parse_json(read_text(path), str(path))
    name = path.name.removesuffix(".gz")
    instance = name.removesuffix(".traj") if name.endswith(".traj") else None  # SWE-agent names a file for its task
    return _runs(values[0] if len(values) == 1 and isinstance(values[0], list) else values, str(path), instance)


def _runs(records: list[Any], where: str, task: str | None) -> list[Trajectory]:
    if not records:
        raise InputError(f"{where}: there is no run. Give at least one.")
    if isinstance(records[0], Mapping) and "role" in records[0]:
        records = [records]
    return [_run(record, f"{where}, run {number}", task) for number, record in enumerate(records, 1)]


def _run(record: Any, where: str, task: str | None) -> Trajectory:
    if isinstance(record, Trajectory):
        return record
    record = record if isinstance(record, Mapping) else {"messages": record}
    listed = next((record[key] for key in MESSAGE_KEYS if isinstance(record.get(key), list | tuple)), None)
    if listed is None:
        raise InputError(
            f"{where}: found {brief(record.get('messages', record))}. "
            f"Give a list of messages, bare or under one of {', '.join(MESSAGE_KEYS)}."
        )
    system = normalise([{"role": "system", "content": record["system"]}], where) if record.get("system") else []
    messages = system + normalise(listed, where)
    actions = [message for message in messages if message["role"] == "assistant"]
    if not actions:
        raise InputError(f"{where} has no assistant message, so no decision point. Take it out.")
    labels = dict(_labels(record.get("labels"), actions, where))
    sent = [{key: entry for key, entry in message.items() if key != "labels"} for message in messages]
    named = next((_task(record[key]) for key in TASK_KEYS if record.get(key) not in (None, "")), task)
    return Trajectory(named or _opening(sent), sent, labels, where)


def _task(name: Any) -> str:
    """12, 12.0 and "12 " are one task. Taken as three, they could fall on two sides of a split."""
    return str(int(name) if isinstance(name, float) and name.is_integer() else name).strip()


def _opening(messages: Sequence[Message]) -> str:
    """With no task id, runs that open with the same request count as one task, so that a split can't part them."""
    return digest(text_of([message for message in messages if message["role"] == "user"][:1]))[:12]


def _labels(columns: Any, actions: Sequence[Message], where: str) -> Iterator[tuple[str, list[bool | None]]]:
    columns, marks = columns or {}, [action.get("labels", {}) for action in actions]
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


def as_label(value: Any, where: str) -> bool | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value not in (None, True, False):
        raise InputError(f"{where}: found {brief(value)}. A label is true, false, or null for one not to be scored.")
    return None if value is None else bool(value)


def _spread(runs: Sequence[Trajectory], limit: int) -> list[Trajectory]:
    """Every task's first run, then every task's second, and so on."""
    seen: Counter[str] = Counter()
    rounds = []
    for run in runs:
        rounds.append(seen[run.task])
        seen[run.task] += 1
    return [runs[i] for i in sorted(sorted(range(len(runs)), key=rounds.__getitem__)[:limit])]
