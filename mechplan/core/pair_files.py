"""A table's rows as records of pairs, under our column names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from mechplan.core.answer_cells import (
    Written,
    answers_in,
    doubt_about,
    holds_ids,
    is_surely_set,
    is_written_id,
    token_ids,
    written_list,
    written_set,
)
from mechplan.core.chat_cells import looks_like_messages, written_messages
from mechplan.core.errors import InputError, brief
from mechplan.core.faults import Tally
from mechplan.core.pair_columns import ANSWERS, KNOWN, PROMPTS, SPANS, Layout, renaming
from mechplan.core.store.columns import checked_renames
from mechplan.core.store.tables import Record, check_filled, is_empty, open_table

# EAP-IG's greater-than files keep the start year's last two digits under these names, which elsewhere hold ids.
YEAR_COLUMNS = ("label", "correct_idx")
YEARS = [f"{year:02}" for year in range(100)]
EMPTY_SETS = ("[]", "()", "set()")
AS_A_SET = 'Write a set as [" a", " b"]'
AMONG_FRACTIONS = (
    "is a number among answers with fractions, so it is text, such as 2.0, and no token id. "
    "To keep answers as they were typed, read them with dtype=str."
)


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
        self._chats: set[str] = set()
        self._parsed: set[str] = set()  # the roles in which text was read as a list
        # One cell can't show what it means, so its whole column decides, and the two of answers decide together.
        answers = self._cells([self.layout.taken[role] for role in self._answers if role not in self.layout.texts])
        self._has_sets = self._holds_written_sets(answers)
        self._has_id_sets = self._has_sets and any(_is_tokens(written_set(x)) for x in answers if isinstance(x, str))
        self._has_fractions = any(isinstance(cell, float) and not _is_whole(cell) for cell in answers)
        others = [old for old, new in self.layout.others.items() if new not in SPANS and not holds_ids(new)]
        self._other_sets = [old for old in others if self._holds_written_sets(self._cells([old]))]

    def _cells(self, columns: Sequence[str]) -> list[Any]:
        return [record.get(column) for record in self.table.records for column in columns]

    def _holds_written_sets(self, cells: Sequence[Any]) -> bool:
        """Beside a real list, text is meant as text."""
        if not self.table.flat or any(isinstance(cell, list | set) for cell in cells):
            return False
        return any(isinstance(cell, str) and is_surely_set(cell) for cell in cells)

    def record(self, given: Record, where: str) -> Record:
        taken = {role: self.layout.taken[role] for role in (*PROMPTS, *self._answers)}
        check_filled(given, taken.values(), where)
        record = {new: self._other(old, given[old]) for old, new in self.layout.others.items() if old in given}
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
        parts += [f'"{column}" as sets, if a metric reads it as answers' for column in self._other_sets]
        has_kinds = self._ids or self._sets or self._chats or self._parsed or self._other_sets
        if self._years:
            later, earlier = self._year_roles
            parts.append(f'"{self._years}" as a year, with the later years as {later} and the others as {earlier}')
        elif not has_kinds and all(self.layout.taken[role] == role for role in roles):
            return ""
        elif not self._answers:
            parts.append("no column as answers")
        line = f"{self.table.name}: took {', '.join(parts)}."
        if self.layout.taken["base"] == "clean":
            line += ' The clean prompt is the one edited. To patch from it instead, rename "clean" to "donor".'
        if parsed := [role for role in roles if role in self._parsed]:
            line += f" If the lists are meant as text, use {renaming(self.layout.taken, parsed, '_text')}."
        return line

    def _taken_as(self, role: str) -> str:
        kinds = ["token ids"] * (role in self._ids) + ["sets whose probabilities add"] * (role in self._sets)
        kinds += ["chat messages"] * (role in self._chats)
        return f'"{self.layout.taken[role]}" as {role}' + (f" ({', in '.join(kinds)})" if kinds else "")

    def _other(self, column: str, entry: Any) -> Any:
        if not isinstance(entry, str):
            return entry
        is_ids = holds_ids(self.layout.others[column]) and (is_written_id(entry) or written_list(entry))
        return Written(entry) if is_ids or (column in self._other_sets and written_set(entry)) else entry

    def _prompt(self, role: str, entry: Any, where: str) -> Any:
        if role in self.layout.ids:
            return token_ids(entry, self.layout.taken[role], where)
        if not isinstance(entry, str) or role in self.layout.texts:
            return entry
        if (self.table.flat or entry.startswith('[{"')) and (messages := written_messages(entry)):
            self._chats.add(role)
            self._parsed.add(role)
            return messages
        if looks_like_messages(entry):
            fix = "Write them as valid JSON" if self.table.flat else "Give a real list"
            self._doubt(role, where, f"looks like chat messages, and is read as text. {fix}")
        elif self.table.flat and _is_tokens(written_set(entry)) and (role == "base" or "base" in self.layout.ids):
            ids = renaming(self.layout.taken, PROMPTS, "_ids")
            self._doubt(role, where, f"is a list of numbers, and is read as text. If they are token ids, use {ids}")
        return entry

    def _doubt(self, role: str, where: str, words: str) -> None:
        as_text = renaming(self.layout.taken, PROMPTS if role in PROMPTS else self._answers, "_text")
        self.tally.add(where, f'"{self.layout.taken[role]}" {words}. If it is text, say so with {as_text}.')

    def _answer(self, role: str, record: Record, where: str) -> Any:
        column = self.layout.taken[role]
        entry = record[role]
        if self._is_ids(role, entry, _is_tokens(record["base"])):
            entry = token_ids(entry, column, where)
        elif not isinstance(entry, str | list | set):
            entry = _text(entry, column, where)
            if self.table.typed and role not in self.layout.texts:
                self.tally.add(where, f'"{column}" {AMONG_FRACTIONS}')
        elif isinstance(entry, str) and role not in self.layout.texts:
            entry = self._written(entry, role, where)
        if isinstance(entry, str):
            return entry
        return self._as_set(role, answers_in(entry, column, where), where)

    def _is_ids(self, role: str, entry: Any, after_ids: bool) -> bool:
        if role in self.layout.ids | self.layout.texts:
            return role in self.layout.ids
        if not isinstance(entry, str):
            return _is_whole(entry) and (self.table.typed or after_ids) and not self._has_fractions
        if after_ids and self.table.flat and _is_tokens(written_set(entry)):
            return True
        is_csv = self.table.flat and not self.table.typed
        return entry.isdigit() and is_written_id(entry) and (self._has_id_sets or (after_ids and is_csv))

    def _written(self, text: str, role: str, where: str) -> Any:
        """A list that was written into a cell, or else the text."""
        column = self.layout.taken[role]
        if self._has_sets and text in EMPTY_SETS:
            return []
        if self._has_sets and (found := written_set(text)):
            self._parsed.add(role)
            return found
        if doubt := doubt_about(text, column):
            self.tally.add(where, doubt)
        elif self.table.flat and written_set(text):
            ids = renaming(self.layout.taken, self._answers, "_ids")
            fix = f"If it holds token ids, use {ids}" if _is_tokens(written_set(text)) else AS_A_SET
            self._doubt(role, where, f"may be a set, and is scored as text. {fix}")
        elif self.table.flat and is_surely_set(text.lstrip()):
            self._doubt(role, where, "starts with a space, so it is scored as text. For a set, take the space off")
        elif self.table.flat and re.fullmatch(r"\[.+[,\s].+\]", text, re.DOTALL):
            words = "looks like a list, but its entries lack quotes, so it is scored as one answer"
            self._doubt(role, where, f"{words}. {AS_A_SET}")
        return text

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
