"""One message for a whole table: its first row at fault, and how many there are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mechplan.core.errors import InputError, warn

T = TypeVar("T")
U = TypeVar("U")

DROP_UNALIGNED = "To leave such pairs out, use pairs.aligned(model) or --drop-bad-rows."


@dataclass(eq=False)
class Origin:
    """Shared by all the rows of one table. For each model, it holds the rows whose answers were looked at."""

    names: Mapping[str, str] = field(default_factory=dict)  # the table's own, for columns that we renamed
    looked_at: dict[str, set[Any]] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.names, {}, self.warned | set(self.looked_at))  # a worker has nothing to add


class Tally:
    """Warnings about rows, of which each kind is given once."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, where: str, words: str) -> None:
        self._first.setdefault(words, where)
        self._counts[words] += 1

    def warn(self, total: int) -> None:
        for words, where in self._first.items():
            warn(f"{where}: {words}{counted(self._counts[words], total)}")


def counted(count: int, total: int) -> str:
    """A sentence to put after a message about one row."""
    return f" This holds for {count:,} of the {total:,} rows." if total > 1 else ""


def sift(fn: Callable[[T], U], rows: Iterable[T]) -> tuple[list[U], str, int]:
    """What `fn` gives for the rows that it takes, its first refusal, and the number that it refuses."""
    kept = []
    first = ""
    refused = 0
    for row in rows:
        try:
            kept.append(fn(row))
        except InputError as error:
            first = first or str(error)
            refused += 1
    return kept, first, refused


def each_row(fn: Callable[[T], U], rows: Iterable[T], fix: str = "") -> list[U]:
    """`fn` for every row, or one refusal that counts the rows at fault."""
    kept, first, refused = sift(fn, rows)
    if refused:
        total = len(kept) + refused
        count = f" {refused:,} of the {total:,} rows can't be used." if total > 1 else ""
        raise InputError(f"{first}{count} {fix if kept else ''}".rstrip())
    return kept


def usable_rows(fn: Callable[[T], U], rows: Iterable[T]) -> list[U]:
    """`fn` for the rows that it takes, and one warning that counts the others."""
    kept, first, refused = sift(fn, rows)
    if not kept:
        raise InputError(f"{first} No row can be used.")
    if refused:
        warn(f"Left out {refused:,} of {len(kept) + refused:,} rows. The first is {first}")
    return kept
