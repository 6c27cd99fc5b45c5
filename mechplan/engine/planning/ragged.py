"""Rows of unequal length as flat arrays, so that planning costs the same for many examples as for few."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

Numbers = Int[np.ndarray, "..."]


@dataclass(frozen=True, eq=False)
class Ragged:
    """Every row's entries, one row after another."""

    values: Int[np.ndarray, "entry"]
    counts: Int[np.ndarray, "row"]

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> Ragged:
        values = np.fromiter(itertools.chain.from_iterable(rows), dtype=np.int64)
        return cls(values, np.array([len(row) for row in rows], dtype=np.int64))

    @cached_property
    def starts(self) -> Int[np.ndarray, "row"]:
        return self.counts.cumsum() - self.counts

    @cached_property
    def rows(self) -> Int[np.ndarray, "entry"]:
        """The row that each entry is in."""
        return owners(self.counts)

    @property
    def offsets(self) -> Int[np.ndarray, "entry"]:
        """Each entry's place in its row."""
        return np.arange(len(self.values)) - self.starts[self.rows]

    def span(self, row: int) -> slice:
        return slice(self.starts[row], self.starts[row] + self.counts[row])

    def row(self, row: int) -> list[int]:
        return self.values[self.span(row)].tolist()

    def entries(self, rows: Numbers) -> Int[np.ndarray, "entry"]:
        """Where these rows' entries lie in `values`."""
        return ranges(self.starts[rows], self.counts[rows])

    def take(self, rows: Numbers) -> Ragged:
        return Ragged(self.values[self.entries(rows)], self.counts[rows])

    def where(self, keep: Bool[np.ndarray, "entry"]) -> Ragged:
        return Ragged(self.values[keep], np.bincount(self.rows[keep], minlength=len(self.counts)))

    def first(self, default: int) -> Int[np.ndarray, "row"]:
        return self._at(self.starts, default)

    def last(self, default: int) -> Int[np.ndarray, "row"]:
        return self._at(self.starts + self.counts - 1, default)

    def _at(self, entries: Numbers, default: int) -> Int[np.ndarray, "row"]:
        found = np.full(len(self.counts), default)
        filled = self.counts > 0
        found[filled] = self.values[entries[filled]]
        return found


def owners(counts: Numbers) -> Numbers:
    """Each row's number, as many times as it has entries."""
    return np.arange(len(counts)).repeat(counts)


def ranges(starts: Numbers, counts: Numbers) -> Numbers:
    """`range(start, start + count)` for each row, one after another."""
    shifts = (starts - counts.cumsum() + counts).repeat(counts)
    return shifts + np.arange(len(shifts))


def joined(parts: Sequence[Numbers]) -> Numbers:
    return np.concatenate(parts) if parts else np.zeros(0, dtype=np.int64)


def largest(rows: Numbers, values: Numbers, count: int, least: int = 0) -> Numbers:
    """The largest value in each of `count` rows."""
    found = np.full(count, least)
    np.maximum.at(found, rows, values)
    return found


def distinct(values: Numbers) -> Numbers:
    """In order. Several times as fast as `np.unique`, which hashes."""
    ordered = np.sort(values, axis=None)
    return ordered[np.diff(ordered, prepend=-1) != 0]


def alike(*keys: Numbers) -> list[Numbers]:
    """The indices, in groups that agree on every key."""
    table = np.stack(keys)
    order = np.lexsort(table)
    changes = np.diff(table[:, order]).any(0)
    return np.split(order, np.flatnonzero(changes) + 1)
