"""Edits as index arrays. Built-in edits of one kind become one write, however many cells they come from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechplan.engine.planning.jobs import Change, Constant, Drawn
from mechplan.engine.planning.narrowing import Hits
from mechplan.engine.planning.ragged import Numbers, distinct
from mechplan.engine.planning.slots import Shelf

Pick = Callable[[Shelf, Numbers], Numbers]  # from units to their places on a shelf


@dataclass(frozen=True, eq=False)
class Write:
    """`fn(current, source[picks])` for each of some sorted units."""

    target: Shelf
    stage: int
    fn: Callable[..., Tensor]
    units: Int[np.ndarray, "unit"]
    source: Shelf | Sequence[Tensor]  # constants are joined into one table
    picks: Int[np.ndarray, "unit"]


class Call(NamedTuple):
    """An edit whose function has to see whole slices, with the places of its sources' values."""

    hits: Hits
    feeds: Sequence[tuple[Shelf, Numbers]]

    @property
    def stage(self) -> int:
        return self.hits.stage


def writes(hits: Sequence[Hits], pick: Pick) -> list[Write | Call]:
    """In the order in which they apply."""
    groups: dict[Hashable, list[Hits]] = defaultdict(list)
    found: list[Write | Call] = []
    for one in hits:
        if (kind := _kind(one.change)) is not None:
            groups[one.stage, kind].append(one)
        else:
            found.append(_call(one, pick))
    found += [_write(group, pick) for group in groups.values()]
    return sorted(found, key=lambda write: write.stage)


def _kind(change: Change) -> Hashable | None:
    """Equal for changes that one write can serve. None for one that must be called by itself."""
    edit, point = change.edit, change.point
    if edit.kind is None or not edit.pointwise or len(change.inputs) != 1:
        return None
    (given,) = change.inputs
    target = edit.kind, point, edit.site.heads is None
    if isinstance(given, Drawn):
        return None
    if isinstance(given, Constant):
        return None if point.keyed else (target, given.values[0].device)
    same_shape = given.point.slice_shape(given.heads, 0) == point.slice_shape(edit.site.heads, 0)
    if not same_shape or (given.heads is None) != (edit.site.heads is None) or (point.keyed and not edit.copies):
        return None
    return target, given.point


def _call(hits: Hits, pick: Pick) -> Call:
    feeds = []
    for feed, slots in zip(hits.change.feeds, hits.feeds, strict=True):
        shelf = Shelf(feed.point, feed.heads is not None)
        feeds.append((shelf, pick(shelf, shelf.of(slots, feed.heads))))
    return Call(hits, feeds)


def _write(group: Sequence[Hits], pick: Pick) -> Write:
    change = group[0].change
    target = Shelf(change.point, change.edit.site.heads is not None)
    units = np.concatenate([target.of(hits.slots, hits.change.edit.site.heads).ravel() for hits in group])
    source: Shelf | list[Tensor]
    if change.feeds:
        source = Shelf(change.feeds[0].point, target.by_head)
        wanted = [source.of(hits.feeds[0], hits.change.feeds[0].heads).ravel() for hits in group]
        picks = pick(source, np.concatenate(wanted))
    else:
        source, picks = _constants(group)
    order = np.argsort(units, kind="stable")
    return Write(target, group[0].stage, change.edit.fn, units[order], source, picks[order])


def _constants(group: Sequence[Hits]) -> tuple[list[Tensor], Numbers]:
    """Tables with a row for each unit of the constants, and the row that each hit takes."""
    tables: list[Tensor] = []
    known: dict[Hashable, tuple[Numbers, Numbers]] = {}
    picks = []
    size = 0
    for hits in group:
        (constant,) = hits.change.inputs
        assert isinstance(constant, Constant)
        heads = hits.change.edit.site.heads
        shape = hits.change.point.slice_shape(heads, 0)
        values = hits.examples % len(constant.values)
        used = distinct(values)
        key = id(constant.values), shape, used.tobytes()
        if key not in known:
            rows = [_rows(constant.values[index], shape) for index in used.tolist()]
            counts = np.array([row.shape[0] for row in rows])
            known[key] = size + (counts.cumsum() - counts) * len(heads or [0]), counts
            table = rows[0] if len(rows) == 1 else _joined(rows)
            tables.append(table if heads is None else table.flatten(0, 1))
            size += len(tables[-1])
        starts, counts = (column[np.searchsorted(used, values)] for column in known[key])
        places = np.arange(len(heads or [0]))
        picks.append((starts + hits.offsets * (counts > 1) * len(places))[:, None] + places)
    return tables, np.concatenate(picks, axis=None)


def _joined(rows: Sequence[Tensor]) -> Tensor:
    """Alone, torch.cat would round whole numbers to a half-precision neighbour's dtype."""
    dtype = torch.float64 if any(row.dtype == torch.float64 for row in rows) else torch.float32
    return torch.cat([row.to(rows[0].device, dtype) for row in rows])


def _rows(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A constant with a row for each position, or one for all."""
    return value.expand(value.shape[0] if value.ndim > len(shape) else 1, *shape)
