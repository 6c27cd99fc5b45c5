"""A table's rows as records of pairs, under our column names."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from mechplan.core.answer_cells import answers_in, token_ids, written_list, written_texts
from mechplan.core.errors import InputError, brief
from mechplan.core.faults import Tally
from mechplan.core.pair_columns import ANSWERS, KNOWN, PROMPTS, SPANS, Layout, checked_renames
from mechplan.core.store.tables import Record, check_filled, is_empty, open_table

# EAP-IG's greater-than files keep the start year's last two digits under these names, which elsewhere hold ids.
YEAR_COLUMNS = ("label", "correct_idx")
YEARS = [f"{year:02}" for year in range(100)]


class PairTable:
    """A file or a DataFrame of pairs. `record` converts one row, and `tally` gathers the warnings."""

    def __init__(self, source: Any, rename: Any):
        renames = checked_renames({} if rename is None else rename)
        self.table = open_table(source, KNOWN | set(renames), partial(Layout, renames))
        self.layout = Layout(renames, self.table.name, self.table.columns)
        self.tally = Tally()
        self._answers = [role for role in ANSWERS if role in self.layout.taken]
        if all(is_empty(row.get(self.layout.taken[role])) for role in self._answers for row in self.table.records):
            self._answers = []
        self._years = None if self._answers else self._year_column()
        self._ids = set(self.layout.ids)  # the roles that were seen to hold ids, and sets
        self._sets: set[str] = set()

    def record(self, given: Record, where: str) -> Record:
        taken = {role: self.layout.taken[role] for role in (*PROMPTS, *self._answers)}
        check_filled(given, taken.values(), where)
        record = {new: given[old] for old, new in self.layout.others.items() if old in given}
        record |= {role: given[old] for role, old in taken.items()}
        record |= {role: self._prompt(role, record[role], where) for role in PROMPTS}
        record |= {name: _text(record[name], name, where) for name in SPANS if name in record}
        record |= {role: self._answer(role, record, where) for role in self._answers}
        if self._years:
            record |= self._later_and_earlier(given, where)
        if any("\xa0" in entry for entry in record.values() if isinstance(entry, str)):
            self.tally.add(where, "found a no-break space, which gives other tokens than a space. It is kept as typed.")
        return record

    def description(self) -> str:
        """How the columns were taken, once the rows are read. It is empty if there is nothing to tell."""
        roles = (*PROMPTS, *self._answers)
        parts = [self._taken_as(role) for role in roles]
        if self._years:
            later, earlier = self._year_roles
            parts.append(f'"{self._years}" as a year, with the later years as {later} and the others as {earlier}')
        elif not self._ids and not self._sets and all(self.layout.taken[role] == role for role in roles):
            return ""
        elif not self._answers:
            parts.append("no column as answers")
        return f"{self.table.name}: took {', '.join(parts)}."

    def _taken_as(self, role: str) -> str:
        kinds = ["token ids"] * (role in self._ids) + ["sets whose probabilities add"] * (role in self._sets)
        return f'"{self.layout.taken[role]}" as {role}' + (f" ({', in '.join(kinds)})" if kinds else "")

    def _prompt(self, role: str, entry: Any, where: str) -> Any:
        if role in self.layout.ids:
            return token_ids(entry, self.layout.taken[role], where)
        return _messages(entry) if isinstance(entry, str) and entry.startswith('[{"') else entry

    def _answer(self, role: str, record: Record, where: str) -> Any:
        column = self.layout.taken[role]
        entry = record[role]
        numbers_are_ids = self.table.typed or _is_tokens(record["base"])
        if role in self.layout.ids or (numbers_are_ids and _is_whole(entry)):
            entry = token_ids(entry, column, where)
        elif isinstance(entry, str):
            entry = self._written(entry, role, where)
        elif not isinstance(entry, list | set):
            entry = _text(entry, column, where)
        if isinstance(entry, str):
            return entry
        return self._as_set(role, answers_in(entry, column, where), where)

    def _written(self, text: str, role: str, where: str) -> Any:
        """A list that was written into a cell, or else the text."""
        found = written_texts(text)
        if found is None and re.fullmatch(r"\[.+[,\s].+\]", text, re.DOTALL):
            found = written_list(text)
            if found is None:
                words = "looks like a list, but its entries lack quotes, so it is scored as one answer"
                self.tally.add(where, f'"{self.layout.taken[role]}" {words}. Write a set as [" a", " b"].')
        return found or text

    def _as_set(self, role: str, answers: Sequence[Any], where: str) -> Any:
        column = self.layout.taken[role]
        if column in ("answers", "wrong_answers") and any(isinstance(answer, list) for answer in answers):
            raise InputError(
                f'{where}: "{column}" holds {brief(answers)}, which auto-circuit reads as an answer for each '
                "position. Answers here follow the prompt: give those of its last position."
            )
        distinct = list({repr(answer): answer for answer in answers}.values())
        if len(distinct) < len(answers):
            self.tally.add(where, f'"{column}" lists an answer twice. It counts once.')
        if not all(isinstance(answer, str) for answer in distinct):
            self._ids.add(role)
        if len(distinct) > 1:
            self._sets.add(role)
        return distinct if len(distinct) > 1 or isinstance(distinct[0], list) else distinct[0]

    def _year_column(self) -> str | None:
        """The column that, in most rows, repeats the end of a year in a prompt that stops at its century."""
        records = self.table.records
        prompt = self.layout.taken["donor" if self.layout.is_mirrored else "base"]
        for column in (name for name in YEAR_COLUMNS if self.layout.others.get(name) == name):
            if 2 * sum(_is_start_year(record.get(column), record.get(prompt)) for record in records) > len(records):
                return column
        return None

    @property
    def _year_roles(self) -> Sequence[str]:
        return ANSWERS[::-1] if self.layout.is_mirrored else ANSWERS

    def _later_and_earlier(self, given: Record, where: str) -> Record:
        entry = given.get(self._years or "")
        year = _year(entry)
        if year not in YEARS[:-1]:
            raise InputError(f'{where}: "{self._years}" holds {brief(entry)}. Give a year from 0 to 98.')
        first_later = YEARS.index(year) + 1
        return dict(zip(self._year_roles, (YEARS[first_later:], YEARS[:first_later]), strict=True))


def _year(entry: Any) -> str:
    digits = str(entry).strip().removesuffix(".0")
    return digits and digits.zfill(2)


def _is_start_year(entry: Any, prompt: Any) -> bool:
    if not isinstance(prompt, str) or _year(entry) not in YEARS:
        return False
    return prompt[-2:] in YEARS and prompt[-2:] + _year(entry) in prompt[:-2]


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, int | float) and not isinstance(entry, bool) and float(entry).is_integer()


def _is_tokens(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(isinstance(part, int) for part in prompt)


def _text(entry: Any, column: str, where: str) -> str | None:
    """In a text file, a number is text."""
    if isinstance(entry, int | float) and not isinstance(entry, bool):
        return str(entry)
    if entry is not None and not isinstance(entry, str):
        raise InputError(f'{where}: "{column}" holds {brief(entry)}. Give text.')
    return entry


def _messages(text: str) -> Any:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return found if all(isinstance(part, dict) and "role" in part for part in found) else text
