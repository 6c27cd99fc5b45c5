"""Hook functions that apply a batch's changes and take its reads. Both executors use them."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mechplan.core.errors import InputError, brief
from mechplan.engine.models.adapter import Hook
from mechplan.engine.models.survey import Point, never_fires
from mechplan.engine.planning.jobs import Change, Read, Tap


class Row(NamedTuple):
    """A row of a batch. It holds positions `start` to `stop`, and its keys begin at column `pad`."""

    changes: Sequence[Change]
    taps: Sequence[Tap]
    start: int
    stop: int
    pad: int = 0
    known_heads: bool = False  # whether a change overwrites every head in the row's first layer


class Visit:
    """All that a batch does at one hook point: its changes in order, then its reads."""

    def __init__(self) -> None:
        self.changes: list[tuple[int, Row, Change, int, int]] = []
        self.taps: list[tuple[int, Row, Tap, Sequence[int]]] = []
        self.fired = False

    def __call__(self, activation: Tensor, hook: Any = None) -> Tensor | None:
        self.fired = True
        if self.changes:
            activation = activation.clone()
        for number, row, change, first, last in self.changes:
            view = _positions_first(activation[number], change.point)
            for one in range(first, last) if change.stepwise else ():
                _apply(view, row, change, one, one + 1, change.positions[one] + 1)
            if not change.stepwise:
                _apply(view, row, change, first, last, change.keys)
        for number, row, tap, positions in self.taps:
            view = _positions_first(activation[number], tap.point)
            found = view[_index(positions, row.start, tap.read.heads)]
            tap.read.parts[positions[0]] = (
                _keys(found, row, tap.read.keys, tap.point) if tap.point.keyed else found
            ).clone()
        return activation if self.changes else None


def visits(rows: Sequence[Row]) -> dict[Point, Visit]:
    found: dict[Point, Visit] = defaultdict(Visit)
    for number, row in enumerate(rows):
        for change in row.changes:
            first, last = window(change.positions, row.start, row.stop)
            if first < last:
                found[change.point].changes.append((number, row, change, first, last))
        for tap in row.taps:
            first, last = window(tap.positions, row.start, row.stop)
            if first < last:
                found[tap.point].taps.append((number, row, tap, tap.positions[first:last]))
    return dict(sorted(found.items(), key=lambda item: item[0].order))


def as_hooks(planned: dict[Point, Visit]) -> list[Hook]:
    return [(point.name, visit) for point, visit in planned.items()]


def check_fired(planned: dict[Point, Visit]) -> None:
    for point, visit in planned.items():
        if not visit.fired:
            raise InputError(never_fires(point.name))


def window(positions: Sequence[int], start: int, stop: int) -> tuple[int, int]:
    """Which of some sorted positions lie from `start` to `stop`."""
    return bisect_left(positions, start), bisect_left(positions, stop)


def _positions_first(activation: Tensor, point: Point) -> Tensor:
    return activation if point.axis == 1 else activation.transpose(0, 1)


def _index(positions: Sequence[int], start: int, heads: tuple[int, ...] | None) -> tuple[Any, ...]:
    """An index for (position, head). Slices, where they can serve, cost far less than lists."""
    columns: Any = slice(positions[0] - start, positions[-1] - start + 1)
    if positions[-1] - positions[0] >= len(positions):
        columns = torch.tensor(positions) - start
    if heads is None:
        return (columns,)
    if len(heads) == 1:
        return columns, slice(heads[0], heads[0] + 1)
    return columns if isinstance(columns, slice) else columns[:, None], torch.tensor(heads)


def _keys(weights: Tensor, row: Row, count: int, point: Point) -> Tensor:
    """A pattern's key axis as the prompt's own, whatever the batch's padding."""
    real = weights[..., row.pad : row.pad + min(count, row.stop)]
    unseen = float("-inf") if "scores" in point.name else 0.0
    return torch.nn.functional.pad(real, (0, count - real.shape[-1]), value=unseen)


def _apply(view: Tensor, row: Row, change: Change, first: int, last: int, keys: int) -> None:
    index = _index(change.positions[first:last], row.start, change.edit.site.heads)
    found = view[index]
    current = _keys(found, row, keys, change.point) if change.point.keyed else found
    inputs = [_input(given, change, first, last).to(current) for given in change.inputs]
    new = change.edit.fn(current, *inputs)
    if not isinstance(new, Tensor) or new.shape != current.shape:
        shown = tuple(new.shape) if isinstance(new, Tensor) else brief(new)
        raise InputError(
            f'{change.where}: the edit at "{change.edit.site.hook}" was given a slice of shape '
            f"{tuple(current.shape)} and returned {shown}. Return a tensor of the same shape."
        )
    if change.point.keyed:
        count = min(keys, row.stop)
        found[..., row.pad : row.pad + count] = new[..., :count]
        new = found
    view[index] = new.to(view).clone()


def _input(given: Read | Tensor, change: Change, first: int, last: int) -> Tensor:
    if isinstance(given, Read):
        value = given.value[first:last]
    else:
        value = given[first:last] if change.by_position(given, len(change.positions)) else given
    # Others share these values, and a user's function may write to its arguments.
    return value if change.edit.copies else value.clone()
