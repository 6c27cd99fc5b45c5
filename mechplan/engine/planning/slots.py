"""Addresses. Every token that a chunk may compute has a slot: a number made of its row and its position.

The first rows are the unedited sequences, numbered as twins. Edited rows follow.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from mechplan.engine.models.points import Point
from mechplan.engine.planning.ragged import Numbers, owners, ranges

ROW = 2**22  # slots in a row, which is more than any prompt has tokens

Slots = Int[np.ndarray, "..."]


class Shelf(NamedTuple):
    """Where a hook point's values are kept. A unit of it is one slot, or one head of a slot."""

    point: Point
    by_head: bool = False

    @property
    def units(self) -> int:
        """In one slot."""
        return self.point.shape[0] if self.by_head else 1

    def of(self, slots: Slots, heads: tuple[int, ...] | None) -> Numbers:
        """These slots' units. With heads, they have one more axis."""
        return slots if heads is None else slots[..., None] * self.units + np.array(heads)


class Spots(NamedTuple):
    """Which of some units lie in a pass, and where."""

    entry: Int[np.ndarray, "spot"]
    row: Int[np.ndarray, "spot"]
    column: Int[np.ndarray, "spot"]
    head: Int[np.ndarray, "spot"]


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows of passes. Each runs the positions `start` to `stop`, from `layer` up, and takes the rest from its twin."""

    number: Int[np.ndarray, "row"]
    twin: Int[np.ndarray, "row"]
    start: Int[np.ndarray, "row"]
    stop: Int[np.ndarray, "row"]
    layer: Int[np.ndarray, "row"]
    known_heads: Bool[np.ndarray, "row"]  # whether the heads' outputs in `layer` are the twin's
    divisible: Bool[np.ndarray, "row"]  # whether it may be fed in pieces

    @classmethod
    def whole(cls, number: Numbers, twin: Numbers, start: Numbers, stop: Numbers) -> Rows:
        """Rows that run every layer."""
        no = np.zeros(len(number), dtype=bool)
        return cls(number, twin, start, stop, np.zeros_like(number), no, ~no)

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        parts = [cls.whole(*np.zeros((4, 0), dtype=int)), *parts]
        return cls(*(np.concatenate([getattr(part, one.name) for part in parts]) for one in fields(cls)))

    def __len__(self) -> int:
        return len(self.number)

    def __getitem__(self, which: Any) -> Rows:
        return Rows(*(getattr(self, one.name)[which] for one in fields(self)))

    @property
    def widths(self) -> Int[np.ndarray, "row"]:
        return self.stop - self.start

    def positions(self, width: int) -> Int[np.ndarray, "row column"]:
        """Padded on the right with each row's last."""
        return np.minimum(self.start[:, None] + np.arange(width), self.stop[:, None] - 1)


class Finder:
    """Finds a pass's own among sorted units."""

    def __init__(self, rows: Rows):
        self.first = rows.number * ROW + rows.start
        self.stop = rows.number * ROW + rows.stop
        self.lowest = int(self.first.min())
        self.highest = int(self.stop.max())

    def spots(self, units: Numbers, per_slot: int = 1) -> Spots | None:
        if not len(units) or units[0] >= self.highest * per_slot or units[-1] < self.lowest * per_slot:
            return None
        starts = np.searchsorted(units, self.first * per_slot)
        counts = np.searchsorted(units, self.stop * per_slot) - starts
        if not counts.any():
            return None
        entry = ranges(starts, counts)
        row = owners(counts)
        slot, head = np.divmod(units[entry], per_slot)
        return Spots(entry, row, slot - self.first[row], head)


def slots_between(rows: Numbers, starts: Numbers, stops: Numbers) -> Slots:
    return ranges(rows * ROW + starts, stops - starts)
