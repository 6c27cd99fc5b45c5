"""Items: a prompt, the lead that comes next, and the goal that follows it."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, TypeAlias

import numpy as np

import mechplan as mp
from mechplan.studies.plan import sentences
from mechplan.toolkit import Row, brief, read_table, split

COLUMNS = ("prompt", "lead", "goal")
CONTEXTS = (
    "We talked about the {goal} at noon. Later we came back to the",
    "{Goal}: all about the",
    "The {goal}, the {goal}, the",
)
MOST_ITEMS = 10_000
MOST_LEADS = 12
FEWEST = 6  # prompts for a lead, and goals if any are to be held out: with fewer, noise too often looks clear
CLOSING = ".,;:!?%)]}'’"
FIRST_UNSPACED = 0x0E00  # from Thai on, through Chinese and Japanese

Given: TypeAlias = "str | PathLike[str] | Iterable[Mapping[str, Any] | Item] | None"


@dataclass(frozen=True)
class Item:
    """`lead` and `goal` begin with any space that they need."""

    id: str
    prompt: str
    lead: str
    goal: str
    _where: str = field(default="", compare=False)  # no part of a run's identity, so that its file may move

    @property
    def word(self) -> str:
        return self.goal.strip()


def read_items(given: Given) -> list[Item]:
    """One of our sets by its name, a table with the columns prompt, lead and goal, or a list of such rows."""
    rows = _rows("a-an" if given is None else given)
    if len(rows) > MOST_ITEMS:
        raise mp.InputError(f"There are {len(rows):,} items. Give at most {MOST_ITEMS:,}.")
    items = [row if isinstance(row, Item) else _item(str(i), row, where) for i, (where, row) in enumerate(rows, 1)]
    counts = Counter(lead for lead, _ in dict.fromkeys((item.lead, item.prompt) for item in items))
    if not 2 <= len(counts) <= MOST_LEADS or min(counts.values()) < FEWEST:
        raise mp.InputError(
            f"The items' leads are {brief(dict(counts), 200)}, with their counts. Give 2 to {MOST_LEADS} different "
            f'leads, such as "a" and "an", and at least {FEWEST} different prompts for each.'
        )
    if len({item.word for item in items}) < 2:
        raise mp.InputError(f"Every item's goal is {brief(items[0].word)}. Give several different goals.")
    return items


def _rows(given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, str) and given in sentences.SETS:
        return [(f"Our item {i}", row) for i, row in enumerate(sentences.rows(given), 1)]
    if isinstance(given, str | PathLike):
        return read_table(given, COLUMNS)
    given = given.to_dict("records") if hasattr(given, "columns") else given
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise mp.InputError(
            f"Items are {' or '.join(sentences.SETS)}, a file, or a list of rows: found {brief(given)}."
        )
    return [(f"Items, row {i}", row) for i, row in enumerate(given, 1)]


def _item(name: str, row: Any, where: str) -> Item:
    prompt, lead, goal = (_text(row, column, where) for column in COLUMNS)
    prompt = prompt.rstrip(" \u00a0")
    lead, goal = (unicodedata.normalize("NFC", word.rstrip()) for word in (lead, goal))  # one word, however typed
    lead = _after(prompt, lead)
    return Item(name, prompt, lead, _after(lead, goal), where)


def _text(row: Any, column: str, where: str) -> str:
    entry = row.get(column) if isinstance(row, Mapping) else None
    entry = str(entry) if isinstance(entry, int) else entry  # a count
    if not isinstance(entry, str) or not entry.strip():
        raise mp.InputError(f'{where}: "{column}" holds {brief(entry)}. Give each item a prompt, a lead and a goal.')
    return entry


def _after(before: str, typed: str) -> str:
    """With a space, unless none was typed and the script has none, or the two join as "l'" and "eau" do."""
    word = typed.lstrip()
    joins = before[-1] in "'’-(" or word[0] in CLOSING
    is_unspaced = ord(word[0]) >= FIRST_UNSPACED and not "\u1e00" <= word[0] <= "\u20cf" and not "가" <= word[0] <= "힣"
    return word if before[-1].isspace() or (word == typed and (joins or is_unspaced)) else f" {word}"


def has_goals_to_spare(items: Sequence[Item]) -> bool:
    return min(Counter(lead for lead, _ in {(item.lead, item.word) for item in items}).values()) >= FEWEST


def groups(items: Sequence[Item]) -> list[str]:
    """What counts once in an interval, and stays on one side of the split: a goal if there are enough, or a prompt."""
    return [item.word for item in items] if has_goals_to_spare(items) else [item.prompt for item in items]


def prompts(items: Sequence[Item], **columns: Sequence[Any]) -> mp.Prompts:
    """Each item has the column "goal", and its own entry of any others."""
    rows = []
    for number, item in enumerate(items):
        own = {name: entries[number] for name, entries in columns.items()}
        rows.append(Row(item.prompt, item.id, item._where, {}, {"goal": item.goal, **own}))
    return mp.Prompts(rows)


def checked_contexts(contexts: Iterable[str] | None) -> list[str]:
    given = list(CONTEXTS if contexts is None else [contexts] if isinstance(contexts, str) else contexts)
    if not given or not all(isinstance(text, str) and re.search("{[gG]oal}", text) for text in given):
        raise mp.InputError(f'A context holds "{{goal}}", as in "{CONTEXTS[-1]}": found {brief(given)}.')
    return given


def filled(contexts: Sequence[str], words: Sequence[str]) -> list[str]:
    """For each word, every context."""
    return [
        text.replace("{goal}", word).replace("{Goal}", word[0].upper() + word[1:])
        for word in words
        for text in contexts
    ]


def halves(items: Sequence[Item], seed: int) -> list[np.ndarray]:
    """The items that choose, and those reported on. Both have every lead, and they have no group in common."""
    names = groups(items)
    lead_of = {name: item.lead for name, item in zip(names, items, strict=True)}
    side: dict[str, int] = {}
    for lead in sorted(set(lead_of.values())):
        own = [name for name in lead_of if lead_of[name] == lead]
        for number, part in enumerate(split(len(own), (1, 1)[: len(own)], seed)):
            side |= {own[i]: number for i in part}
    parts = [np.flatnonzero([side[name] == number for name in names]) for number in (0, 1)]
    if any(len({items[row].lead for row in part.tolist()}) < len({item.lead for item in items}) for part in parts):
        raise mp.InputError("The leads share so many goals or prompts that they can't be split. Give each its own.")
    return parts


def partners(items: Sequence[Item], rows: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """For each of `rows`, one of them with another goal: of any lead, of another, and of its own; or else -1."""
    random = np.random.default_rng(seed)
    leads = np.array([items[row].lead for row in rows])
    words = np.array([items[row].word for row in rows])

    def drawn(allowed: np.ndarray) -> np.ndarray:
        return np.array([random.choice(rows[some]) if some.any() else -1 for some in allowed])

    differs = words[:, None] != words
    shares_lead = leads[:, None] == leads
    return {
        "other": drawn(differs),
        "other_lead": drawn(differs & ~shares_lead),
        "same_lead": drawn(differs & shares_lead),
    }
