"""Pairs of prompts that differ in one place."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from mechplan.core.errors import InputError, brief, warn
from mechplan.core.prompts import Prompts, Row, as_list, checked, example_ids, indices, one_each
from mechplan.core.store.tables import read_table

ANSWERS = ("base_answer", "donor_answer")
SPANS = ("source", "donor_source", "target")


class Pairs:
    """Base prompts (the ones that are edited), their donors, and the answer that each should give.

    The span "source" is where the two differ and "target" is the last token, unless `source`,
    `donor_source` or `target` give the text to use. `columns` adds entries for a metric to read.
    """

    def __init__(
        self,
        base: Iterable[Any],
        donor: Iterable[Any],
        base_answer: Iterable[Any] | None = None,
        donor_answer: Iterable[Any] | None = None,
        *,
        source: Iterable[str | None] | None = None,
        donor_source: Iterable[str | None] | None = None,
        target: Iterable[str | None] | None = None,
        ids: Iterable[Any] | None = None,
        columns: Mapping[str, Iterable[Any]] | None = None,
        prepend_bos: bool | None = None,
    ):
        bases = as_list(base)
        if not bases:
            raise InputError("There are no pairs. Give at least one.")
        given = dict(zip((*ANSWERS, *SPANS), (base_answer, donor_answer, source, donor_source, target), strict=True))
        given = {**(columns or {}), **{k: v for k, v in given.items() if v is not None}, "base": bases, "donor": donor}
        table = {name: one_each(name, entries, len(bases)) for name, entries in given.items()}
        records = [(f"Pairs, row {i + 1}", {name: table[name][i] for name in table}) for i in range(len(bases))]
        self._fill(records, example_ids(ids, len(bases)), prepend_bos)

    @classmethod
    def read(cls, path: str | PathLike[str], *, prepend_bos: bool | None = None) -> Pairs:
        """Read CSV, TSV, JSON or JSON Lines with the columns base, donor, base_answer and donor_answer."""
        records = [
            (where, _from_file(record, where)) for where, record in read_table(path, ("base", "donor", *ANSWERS))
        ]
        pairs = cls.__new__(cls)
        pairs._fill(records, example_ids(None, len(records)), prepend_bos)
        return pairs

    def _fill(self, records: list[tuple[str, dict[str, Any]]], ids: list[str], prepend_bos: bool | None) -> None:
        rows = [_rows(record, name, where) for (where, record), name in zip(records, ids, strict=True)]
        self.base = Prompts([base for base, _ in rows], prepend_bos=prepend_bos)
        self.donor = Prompts([donor for _, donor in rows], prepend_bos=prepend_bos)

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, which: int | slice | Iterable[int]) -> Pairs:
        """Some of the pairs. They keep their ids."""
        chosen, pairs = indices(which, len(self)), copy.copy(self)
        pairs.base, pairs.donor = self.base[chosen], self.donor[chosen]
        return pairs

    def __repr__(self) -> str:
        return f"Pairs({len(self)} pairs, the first base {brief(self.base.rows[0].content)})"


def _from_file(record: dict[str, Any], where: str) -> dict[str, Any]:
    """In a file, a number is text, and a cell may hold chat messages as JSON."""
    record = dict(record)
    for name in (*ANSWERS, *SPANS):
        entry = record.get(name)
        if isinstance(entry, int | float) and not isinstance(entry, bool):
            record[name] = str(entry)
        elif entry is not None and not isinstance(entry, str):
            raise InputError(f'{where}: "{name}" holds {brief(entry)}. Give text.')
    if any("\xa0" in entry for entry in record.values() if isinstance(entry, str)):
        warn(f"{where}: found a no-break space, which gives other tokens than a space. It is kept as typed.")
    for name in ("base", "donor"):
        if isinstance(record[name], str) and record[name].startswith('[{"'):
            record[name] = _messages(record[name])
    return record


def _messages(text: str) -> Any:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return found if all(isinstance(part, dict) and "role" in part for part in found) else text


def _rows(record: dict[str, Any], name: str, where: str) -> tuple[Row, Row]:
    record = _move_space(record, where)
    base, donor = checked(record["base"], where), checked(record["donor"], where)
    if base == donor:
        raise InputError(f"{where}: the base and the donor are both {brief(base)}. Change a word in one of them.")
    source, donor_source, target = (record.get(span) or None for span in SPANS)
    columns = {key: entry for key, entry in record.items() if key not in ("base", "donor", *SPANS)}
    if donor_source is None and isinstance(source, str) and isinstance(base, str) and isinstance(donor, str):
        donor_source = _counterpart(base, donor, source)
    return (
        Row(base, name, where, {"source": source, "target": target}, columns, contrast=donor),
        Row(donor, name, where, {"source": donor_source or source, "target": target}, columns, contrast=base),
    )


def _counterpart(base: str, donor: str, source: str) -> tuple[int, int] | None:
    """Where the donor has the base's source: in its place, if all around it is the same."""
    before, found, after = base.rpartition(source)
    if found and donor.startswith(before) and donor.endswith(after) and len(donor) > len(before) + len(after):
        return len(before), len(donor) - len(after)
    return None


def _move_space(record: dict[str, Any], where: str) -> dict[str, Any]:
    """Tokenizers join a space to the word after it, so a prompt's last space belongs to its answer."""
    texts: list[Any] = [record.get(name) for name in ("base", "donor", *ANSWERS)]
    if not all(isinstance(text, str) and text for text in texts):
        return record
    base, donor, *answers = texts
    if not (base.endswith(" ") and donor.endswith(" ") and all(answer[0].isalpha() for answer in answers)):
        return record
    warn(f"{where}: the prompts end in a space, which would fuse with the answer. It was moved to the answers.")
    moved = {name: " " + answer for name, answer in zip(ANSWERS, answers, strict=True)}
    return {**record, "base": base[:-1], "donor": donor[:-1], **moved}
