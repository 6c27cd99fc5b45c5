"""Keys, values and recurrent states that later passes start from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

Heads = Float[Tensor, "row head pos width"]


@dataclass(eq=False)
class State:
    """One sequence's keys and values from `start` on. Its parent holds the rest, and any layer that it lacks."""

    parent: State | None
    start: int
    attention: dict[int, list[Float[Tensor, "head pos width"]]] = field(default_factory=dict)
    recurrent: dict[int, list[Tensor]] = field(default_factory=dict)

    def write(self, target: Heads, rows: slice, layer: int, which: int) -> None:
        """Fill the target's positions, for these rows, with keys (`which` 0) or values (1)."""
        own = self.attention.get(layer)
        length = target.shape[2]
        inherited = length if own is None else min(length, self.start)
        if inherited:
            assert self.parent is not None
            self.parent.write(target[:, :, :inherited], rows, layer, which)
        if own is not None and length > inherited:
            target[rows, :, inherited:] = own[which][:, : length - inherited]


class Past:
    """What a batch of rows attends to. Prefixes are padded on the left, so that each ends where the new tokens begin.

    Without `keep`, a layer's keys and values exist only while that layer runs.
    """

    def __init__(self, prefixes: Sequence[tuple[State | None, int]], keep: bool):
        self.prefixes, self.keep = list(prefixes), keep
        self.width = self._first_width = max(length for _, length in prefixes)
        self.pads = [self.width - length for _, length in prefixes]
        self.attention: dict[int, list[Heads]] = {}
        self.recurrent: dict[int, list[Tensor]] = {}
        self._runs = self._group()

    def _group(self) -> list[tuple[State, int, slice]]:
        """Rows that share a prefix, as evenly spaced slices: one copy then serves them all."""
        sharing: dict[tuple[State, int], list[int]] = defaultdict(list)
        for row, (state, length) in enumerate(self.prefixes):
            if state is not None and length:
                sharing[state, length].append(row)
        return [(state, length, part) for (state, length), rows in sharing.items() for part in _slices(rows)]

    def extend(self, layer: int, keys: Heads, values: Heads) -> list[Heads]:
        """A layer's keys and values: those so far, then these."""
        if layer in self.attention:
            whole = [torch.cat(pair, dim=2) for pair in zip(self.attention[layer], (keys, values), strict=True)]
        else:
            whole = [self._after_prefix(layer, which, new) for which, new in enumerate((keys, values))]
        if self.keep:
            self.attention[layer] = whole
        return whole

    def _after_prefix(self, layer: int, which: int, new: Heads) -> Heads:
        if not self.width:
            return new
        rows, heads, count, width = new.shape
        whole = (new.new_zeros if any(self.pads) else new.new_empty)(rows, heads, self.width + count, width)
        for state, length, part in self._runs:
            if part.start < rows:
                state.write(whole[:, :, self.width - length : self.width], part, layer, which)
        whole[:, :, self.width :] = new
        return whole

    def recurrent_before(self, layer: int, rows: int) -> list[Tensor] | None:
        """A linear-attention layer's states for the first rows, or None at the start of the text."""
        if layer in self.recurrent or not self.width or not rows:
            return self.recurrent.get(layer)
        states = [state.recurrent.get(layer) for state, _ in self.prefixes[:rows] if state is not None]
        return None if None in states else [torch.stack(part) for part in zip(*states, strict=True)]

    def select(self, rows: Sequence[int]) -> None:
        """Keep only these rows. Every layer must have run."""
        self.pads = [self.pads[row] for row in rows]
        for held in (self.attention, self.recurrent):
            for layer, tensors in held.items():
                held[layer] = [tensor[list(rows)] for tensor in tensors]

    def state(self, row: int, count: int, parent: State | None) -> State:
        """The first `count` new positions of one row."""
        own = slice(self._first_width, self._first_width + count)
        state = State(parent, self.prefixes[row][1])
        for layer, tensors in self.attention.items():
            if row < len(tensors[0]):
                state.attention[layer] = [tensor[row, :, own].clone() for tensor in tensors]
        for layer, tensors in self.recurrent.items():
            if row < len(tensors[0]):
                state.recurrent[layer] = [tensor[row].clone() for tensor in tensors]
        return state


def _slices(rows: list[int]) -> list[slice]:
    parts, first = [], 0
    while first < len(rows):
        step = rows[first + 1] - rows[first] if first + 1 < len(rows) else 1
        last = first
        while last + 1 < len(rows) and rows[last + 1] - rows[last] == step:
            last += 1
        parts.append(slice(rows[first], rows[last] + 1, step))
        first = last + 1
    return parts
