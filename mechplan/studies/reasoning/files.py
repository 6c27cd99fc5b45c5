"""Decisions from a table, and back."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from mechplan import InputError
from mechplan.studies.agents.decisions import Decision, parse_answer
from mechplan.toolkit import FileFormat, brief, parse_json, read_table

FORMAT = FileFormat(version=1)
MAX_OPTIONS = 100
OTHER_NAMES = {"trajectory_id": "trajectory", "action": "answer", "trace": "reasoning"}


def read_decisions(path: str | PathLike[str]) -> list[Decision]:
    """Rows of `prompt` and `options`, and perhaps `reasoning`, `answer`, `trajectory` and `best`.

    With no `reasoning` column, the reasoning and the answer are left to be sampled from the model.
    With no `trajectory`, rows that have the same prompt count as one.
    """
    rows = [(where, _renamed(row)) for where, row in read_table(path, ("prompt", "options"))]
    has_reasoning = any("reasoning" in row for _, row in rows)
    decisions = []
    firsts: dict[str, str] = {}
    steps: dict[str, int] = {}
    for number, (where, row) in enumerate(rows, 1):
        FORMAT.check_row(row, where)
        prompt, options = _prompt(row["prompt"], where), _options(row["options"], where)
        trajectory = _text(row, "trajectory", where).strip() or firsts.setdefault(repr(prompt), f"row {number}")
        step = steps[trajectory] = steps.get(trajectory, -1) + 1
        reasoning, final = _text(row, "reasoning", where) if has_reasoning else None, _text(row, "answer", where)
        answer, best = parse_answer(final, options), _best(row.get("best"), options, where)
        decisions.append(Decision(prompt, reasoning, options, answer, trajectory, step, best, final, where=where))
    return decisions


def write_decisions(path: Path, decisions: Iterable[tuple[Decision, Mapping[str, Any]]]) -> None:
    """JSON Lines that `read_decisions` can read, each with more columns."""
    names = ("trajectory", "prompt", "reasoning", "options", "best")
    rows = (
        {name: getattr(one, name) for name in names} | {**more, "answer": one.answer or one.final}
        for one, more in decisions
    )
    FORMAT.write_rows(path, rows)


def _renamed(row: dict[str, Any]) -> dict[str, Any]:
    return {**{name: row[other] for other, name in OTHER_NAMES.items() if other in row}, **row}


def _text(row: Mapping[str, Any], name: str, where: str) -> str:
    entry = row.get(name)
    if name == "answer" and not isinstance(entry, str | None):
        return json.dumps(entry)
    if isinstance(entry, list | dict):
        raise InputError(f'{where}: "{name}" is {brief(entry)}. Give text.')
    return "" if entry is None else str(entry)


def _prompt(entry: Any, where: str) -> Any:
    if isinstance(entry, str) or (isinstance(entry, list) and all(isinstance(part, dict) for part in entry)):
        return entry
    raise InputError(f'{where}: "prompt" is {brief(entry)}. Give text, or a list of chat messages.')


def _listed(entry: Any, name: str, where: str) -> tuple[str, ...]:
    """A list, or in a cell, a JSON list or text with | or commas between the items."""
    if isinstance(entry, str):
        is_json = entry.lstrip().startswith("[")
        separator = "|" if "|" in entry else ","
        entry = parse_json(entry, f'{where}, "{name}"')[0] if is_json else [x.strip() for x in entry.split(separator)]
    items = entry if isinstance(entry, list) else [entry]
    if not all(isinstance(item, str | int | float) and str(item).strip() for item in items):
        raise InputError(f'{where}: "{name}" is {brief(entry)}. Give a list of texts, none empty, as in ["A", "B"].')
    return tuple(item if isinstance(item, str) else json.dumps(item) for item in items)


def _options(entry: Any, where: str) -> tuple[str, ...]:
    options = _listed(entry, "options", where)
    if not 2 <= len({option.strip() for option in options}) == len(options) <= MAX_OPTIONS:
        raise InputError(f'{where}: "options" is {brief(options)}. Give 2 to {MAX_OPTIONS} options that all differ.')
    return options


def _best(entry: Any, options: tuple[str, ...], where: str) -> tuple[str, ...]:
    if entry in (None, "", []):
        return ()
    best = [parse_answer(item, options) for item in ((entry,) if entry in options else _listed(entry, "best", where))]
    if None in best:
        raise InputError(f'{where}: "best" is {brief(entry)}, and the options are {brief(options)}. Choose among them.')
    return tuple(filter(None, best))
