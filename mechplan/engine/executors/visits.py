"""What a pass does at a hook point. One gather and one scatter serve all the rows that a write or a shelf has there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechplan.engine.executors.blocks import own_copy
from mechplan.engine.executors.indices import Indices, upload
from mechplan.engine.models.points import Point
from mechplan.engine.planning.checks import edited
from mechplan.engine.planning.jobs import Change, Constant, Drawn
from mechplan.engine.planning.plan import Plan
from mechplan.engine.planning.ragged import Numbers, alike
from mechplan.engine.planning.rows_apart import check_edit_apart
from mechplan.engine.planning.slots import ROW, Finder, Rows, Shelf, Spots
from mechplan.engine.planning.writes import Call, Write

Step = Callable[[Tensor], None]  # on an activation with the axes (row, position, ...)


class Shelves:
    """The values that a chunk keeps on the device: what its passes have read, and its edits' constants."""

    def __init__(self, plan: Plan):
        self.plan = plan
        self.buffers: dict[Shelf, Tensor] = {}
        self._constants: dict[tuple[int, torch.device], Tensor] = {}

    def at(self, shelf: Shelf, picks: Numbers) -> Tensor:
        buffer = self.buffers[shelf]
        return buffer.index_select(0, upload(picks.ravel(), buffer.device)).unflatten(0, picks.shape)

    def of_twins(self, point: Point, rows: Rows, width: int) -> Tensor:
        """What the rows' twins have at a hook point, as (row, position, ...)."""
        slots = rows.twin[:, None] * ROW + rows.positions(width)
        return self.at(Shelf(point), self.plan.layout.pick(Shelf(point), slots))

    def put(self, shelf: Shelf, entries: Tensor, values: Tensor) -> None:
        if shelf not in self.buffers:
            self.buffers[shelf] = values.new_empty(len(self.plan.layout.shelves[shelf]), *values.shape[1:])
        self.buffers[shelf][entries] = values

    def constant(self, given: Tensor | Sequence[Tensor], like: Tensor) -> Tensor:
        """A constant, or some tables joined, on the activation's device. It goes up once."""
        if (id(given), like.device) not in self._constants:
            whole = (
                given
                if isinstance(given, Tensor)
                else torch.cat([table.to(given[0].device, like.dtype) for table in given])
            )
            self._constants[id(given), like.device] = whole.to(like)
        return self._constants[id(given), like.device].to(like)


class Visit:
    """All that a pass does at one hook point: its changes in order, then its reads."""

    def __init__(self, point: Point):
        self.point = point
        self.changes: list[Step] = []
        self.reads: list[Step] = []
        self.needed: list[Spots] = []  # that have to be computed, in the last layer
        self.fired = False

    def __call__(self, activation: Tensor, hook: Any = None) -> Tensor | None:
        self.fired = True
        if self.changes:
            activation = activation.clone()
        view = activation if self.point.axis == 1 else activation.transpose(1, 2)
        for step in (*self.changes, *self.reads):
            step(view)
        return activation if self.changes else None


class Visits:
    """One pass's visits. Each row's keys begin at its entry in `pads`."""

    def __init__(self, shelves: Shelves, rows: Rows, pads: Numbers, heads_of: Callable[[int], Point | None]):
        self.shelves = shelves
        self.rows = rows
        self.pads = pads
        self.finder = Finder(rows)
        self.at: dict[Point, Visit] = {}
        for layer in np.unique(rows.layer[rows.known_heads]).tolist():
            point = heads_of(layer)
            assert point is not None
            self._visit(point).changes.append(partial(self._put_known_heads, point))
        for write in shelves.plan.writes:
            self._add_write(write) if isinstance(write, Write) else self._add_call(write)
        for shelf, units in shelves.plan.layout.shelves.items():
            if (spots := self.finder.spots(units, shelf.units)) is not None:
                self._visit(shelf.point).reads.append(partial(self._keep, shelf, spots))
                self._visit(shelf.point).needed.append(spots)

    def _visit(self, point: Point) -> Visit:
        return self.at.setdefault(point, Visit(point))

    def _add_write(self, write: Write) -> None:
        if (spots := self.finder.spots(write.units, write.target.units)) is not None:
            self._visit(write.target.point).changes.append(partial(self._write, write, spots))

    def _add_call(self, call: Call) -> None:
        if (spots := self.finder.spots(call.hits.slots)) is not None:
            visit = self._visit(call.hits.change.point)
            visit.changes.append(partial(self._call, call, spots))
            if not call.hits.change.divisible:
                visit.needed.append(spots)

    def _put_known_heads(self, point: Point, view: Tensor) -> None:
        """These rows are the last that run in their layer."""
        rows = self.rows[self.rows.known_heads & (self.rows.layer == point.layer)]
        view[-len(rows) :] = self.shelves.of_twins(point, rows, view.shape[1])

    def _keep(self, shelf: Shelf, spots: Spots, view: Tensor) -> None:
        entries, *index = Indices(*spots[: 3 + shelf.by_head]).on(view.device)
        values = view[tuple(index)]
        if shelf.point.keyed:
            values = self._keys(shelf.point, spots.row, self.shelves.plan.needs.keys[shelf]).out_of(values)
        self.shelves.put(shelf, entries, values)

    def _write(self, write: Write, spots: Spots, view: Tensor) -> None:
        index = Indices(*spots[1 : 3 + write.target.by_head]).on(view.device)
        if isinstance(write.source, Shelf):
            given = self.shelves.at(write.source, write.picks[spots.entry]).to(view)
        else:
            given = self.shelves.constant(write.source, view)[upload(write.picks[spots.entry], view.device)]
        current = view[index]
        if write.target.point.keyed:
            keys = self._keys(write.target.point, spots.row, given.shape[-1])
            view[index] = keys.into(current, write.fn(keys.out_of(current), given).to(view))
        else:
            view[index] = write.fn(current, given).to(view)

    def _keys(self, point: Point, rows: Numbers, count: int) -> _Keys:
        return _Keys(self.pads[rows], np.minimum(self.rows.stop[rows], count), count, point.unseen)

    def _call(self, call: Call, spots: Spots, view: Tensor) -> None:
        """Slices of one shape make a block."""
        hits, change = call.hits, call.hits.change
        firsts = np.arange(len(spots.row)) if change.stepwise else np.flatnonzero(np.diff(spots.row, prepend=-1))
        counts = np.diff(firsts, append=len(spots.row))
        examples = hits.examples[spots.entry[firsts]]
        keys = hits.slots[spots.entry[firsts]] % ROW + 1 if change.stepwise else change.keys[examples]
        for group in alike(counts, keys * change.point.keyed, *_input_shapes(change, examples)):
            block = Spots(*(column[firsts[group, None] + np.arange(counts[group[0]])] for column in spots))
            self._call_on_block(call, block, int(keys[group[0]]), view)

    def _call_on_block(self, call: Call, block: Spots, key_count: int, view: Tensor) -> None:
        change = call.hits.change
        heads = change.edit.site.heads
        places = [block.row, block.column]
        if heads is not None:
            places = list(np.broadcast_arrays(block.row[..., None], block.column[..., None], np.array(heads)))
        index = Indices(*places).on(view.device)
        found = view[index]
        keys = self._keys(change.point, block.row[:, 0], key_count) if change.point.keyed else None
        current = found if keys is None else keys.out_of(found)
        new = self._called(call, block.entry, current)
        view[index] = new if keys is None else keys.into(found, new)

    def _called(self, call: Call, entries: Int[np.ndarray, "row pos"], current: Tensor) -> Tensor:
        hits, edit = call.hits, call.hits.change.edit
        examples = hits.examples[entries[:, 0]].tolist()
        whole = edit.batched or (edit.kind is not None and not call.feeds)
        feeds = iter(call.feeds)
        inputs: list[Any] = []
        for given in hits.change.inputs:
            if isinstance(given, Constant):
                inputs.append(self._constants(given, examples, hits.offsets[entries], current, whole))
            elif isinstance(given, Drawn):
                drawn = np.stack(list(map(given.of, examples, (hits.slots[entries] % ROW).tolist())))
                inputs.append(upload(drawn, current.device).to(current))
            else:
                shelf, picks = next(feeds)
                values = self.shelves.at(shelf, picks[entries]).to(current)
                inputs.append(values[..., : given.keys[examples[0]]] if shelf.point.keyed else values)
        names = hits.prompts.examples
        if whole:
            check_edit_apart(hits.change, names[examples[0]].where, current, inputs)
            return edited(edit, names[examples[0]].where, current, inputs)
        new = torch.empty_like(current)
        for row, example in enumerate(examples):
            own, *rest = (own_copy(values[row]) for values in (current, *inputs))
            new[row] = edited(edit, names[example].where, own, rest)
        return new

    def _constants(
        self, constant: Constant, examples: list[int], offsets: Int[np.ndarray, "row pos"], like: Tensor, whole: bool
    ) -> Tensor | list[Tensor]:
        """Copies, since a user's function may write to its arguments."""
        firsts = offsets[:, 0] * constant.by_position[examples]
        shared = whole and not constant.each and (firsts == firsts[0]).all()
        values = []
        for example, first in zip(examples[:1] if shared else examples, firsts.tolist(), strict=False):
            value = self.shelves.constant(constant.of(example), like)
            values.append(value[first : first + offsets.shape[1]] if constant.by_position[example] else value)
        if shared:
            return values[0].clone()
        return as_block(values, like) if whole else values


def as_block(values: Sequence[Tensor], like: Tensor) -> Tensor:
    """Stacked, with axes of size 1 after the first, so that each broadcasts as it would on its own slice."""
    missing = max(0, like.ndim - 1 - values[0].ndim)
    return torch.stack(list(values)).view(len(values), *[1] * missing, *values[0].shape)


def _input_shapes(change: Change, examples: Numbers) -> list[Numbers]:
    """Numbers that are equal for examples whose inputs have the same shapes."""
    found = [feed.keys[examples] for feed in change.feeds if feed.point.keyed]
    for given in change.inputs:
        if isinstance(given, Constant):
            found.append(given.by_position[examples].astype(int))
            shapes: dict[torch.Size, int] = defaultdict(lambda: len(shapes))  # noqa: B023
            if len(given.values) > 1:
                found.append(np.array([shapes[given.values[example].shape] for example in examples.tolist()]))
    return found


class _Keys:
    """Between a pass's padded columns and a prompt's own keys, along the last axis of attention weights."""

    def __init__(self, pads: Numbers, seen: Numbers, count: int, unseen: float):
        self.bounds = Indices(pads, seen)
        self.count = count
        self.unseen = unseen

    def out_of(self, weights: Tensor) -> Tensor:
        pads, seen = self._bounds(weights)
        keys = torch.arange(self.count, device=weights.device)
        return _picked(weights, pads + keys).masked_fill(keys >= seen, self.unseen)

    def into(self, weights: Tensor, own: Tensor) -> Tensor:
        pads, seen = self._bounds(weights)
        keys = torch.arange(weights.shape[-1], device=weights.device) - pads
        real: Bool[Tensor, "..."] = (keys >= 0) & (keys < seen)
        return torch.where(real, _picked(own, keys), weights)

    def _bounds(self, weights: Tensor) -> list[Tensor]:
        return [x.view(-1, *[1] * (weights.ndim - 1)) for x in self.bounds.on(weights.device)]


def _picked(weights: Tensor, keys: Tensor) -> Tensor:
    return weights.gather(-1, keys.clamp(0, weights.shape[-1] - 1).expand(*weights.shape[:-1], -1))
