"""Rows of named columns, from CSV, TSV, JSON or JSON Lines, and to a spreadsheet."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechplan.core.errors import InputError, brief
from mechplan.core.store.files import MAX_BYTES, parse_json, read_text, write_atomic

if TYPE_CHECKING:
    import pandas as pd

MAX_ROWS = 1_000_000
HEADER_SEARCH = 20  # rows of titles and notes that may stand above the header


def read_table(
    path: str | PathLike[str], required: Sequence[str], may_be_empty: Sequence[str] = ()
) -> list[tuple[str, dict[str, Any]]]:
    """Each row with its name in messages ("pairs.csv, row 3"). Rows count from 1, and empty ones don't count.

    Every row must fill the `required` columns, except those that `may_be_empty`.
    """
    text = read_text(path)
    if text.count("\n") > 4 * MAX_ROWS:
        raise _too_many(path)
    is_json = text.lstrip()[0] in "[{" and not {".csv", ".tsv"} & set(Path(path).suffixes)
    is_json = is_json or re.match(r'\s*(\[\s*)?\{\s*"', text) is not None
    records = _json_records(text, str(path), required) if is_json else _csv_records(text, str(path), required)
    if not records:
        raise InputError(f"{path} has no rows. Add at least one, with {_listed(required)}.")
    if len(records) > MAX_ROWS:
        raise _too_many(path)
    rows = [(f"{path}, row {number}", record) for number, record in enumerate(records, 1)]
    needed = [name for name in required if name not in may_be_empty]
    return [(where, _complete(record, needed, where)) for where, record in rows]


def write_table(frame: pd.DataFrame, path: str | PathLike[str]) -> None:
    """Write CSV in which text stays text: a spreadsheet would run a cell that starts like a formula."""
    safe = frame.map(_as_text).rename(columns=_as_text)
    write_atomic(Path(path), safe.to_csv(index=False).encode())


def _as_text(cell: Any) -> Any:
    risky = isinstance(cell, str) and (cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in ("\t", "\r"))
    return "'" + cell if risky else cell


def _too_many(path: str | PathLike[str]) -> InputError:
    return InputError(f"{path} has over {MAX_ROWS:,} rows, the limit. Split it.")


def _listed(names: Sequence[str]) -> str:
    return ("the columns " if len(names) > 1 else "the column ") + ", ".join(names)


def _name(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.strip().lower())


def _complete(record: Any, needed: Sequence[str], where: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InputError(f"{where}: found {brief(record)}. Give an object with {_listed(needed)}.")
    record = {_name(key): entry for key, entry in record.items()}
    for name in needed:
        entry = record.get(name)
        if entry is None or entry == [] or (isinstance(entry, str) and not entry.strip(" ")):
            found = "empty" if name in record else f"missing (it has {brief(list(record), 120)})"
            raise InputError(f'{where}: "{name}" is {found}. Fill it in, or remove the row.')
    return record


def _json_records(text: str, where: str, required: Sequence[str]) -> list[Any]:
    values = parse_json(text, where)
    only = values[0]
    if len(values) > 1:
        return values
    if isinstance(only, dict) and only and all(isinstance(entry, list) for entry in only.values()):
        if required[0] not in map(_name, only) and len(only) == 1:  # {"pairs": [...]}
            return next(iter(only.values()))
        if len({len(entry) for entry in only.values()}) > 1:
            raise InputError(f"{where}: its columns differ in length. Give each one entry for every row.")
        return [dict(zip(only, entries, strict=True)) for entries in zip(*only.values(), strict=True)]
    return only if isinstance(only, list) else values


def _csv_records(text: str, where: str, required: Sequence[str]) -> list[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    delimiter, skip, header = _find_header(text, where, required)
    line, body = (text + "\n").split("\n", skip)[-2:]
    if 0 < line.count(delimiter) == line.count(delimiter + " "):
        # Typed with a space after each separator. Only one goes: an answer's own leading space counts.
        body = re.sub(rf'("[^"]*")|(?<={re.escape(delimiter)}) ', lambda match: match[1] or "", body)
    records: list[dict[str, str]] = []
    try:
        # Tab-separated files seldom follow CSV's rules for quotes.
        for cells in csv.reader(io.StringIO(body), delimiter=delimiter, strict=delimiter != "\t"):
            if any(cell.strip() for cell in cells) and [_name(cell) for cell in cells] != header:
                records.append(_record(header, cells, f"{where}, row {len(records) + 1}"))
    except csv.Error as error:
        raise InputError(f"{where}, row {len(records) + 1}: a quote is not closed ({error}). Mend it.") from None
    return records


def _record(header: list[str], cells: list[str], where: str) -> dict[str, str]:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise InputError(
            f"{where}: found {len(cells)} cells under {len(header)} headers. "
            "Put quotes round text that holds the separator."
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(text: str, where: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    lines = [line.rstrip("\n") for line in itertools.islice(io.StringIO(text), 50 * HEADER_SEARCH)]
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(",;\t| ")][:HEADER_SEARCH]
    options = [
        (
            delimiter,
            number,
            [_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))],
        )
        for number, line in filled
        for delimiter in ",;\t|"
    ]
    best = max(options, key=lambda option: len(set(required) & set(option[2])), default=(",", 0, []))
    header = best[2]
    if missing := [name for name in required if name not in header]:
        raise InputError(
            f"{where}: the header lacks {_listed(missing)} (found {brief(header, 120)}). "
            f"The first row must name {_listed(required)}."
        )
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f'{where}: the header names "{twice[0]}" twice. Rename or remove one.')
    return best
