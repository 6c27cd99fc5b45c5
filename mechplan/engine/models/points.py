"""A model's hook points: which fire, in what order and with what shape."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mechplan.engine.models.trial import Trial


@dataclass(frozen=True, eq=False)
class Point:
    """A hook point. Its `layer` is -1 before the first block, and the number of layers after the last."""

    name: str
    order: int
    layer: int
    axis: int | None  # of positions; None where the activation is not (row, ..., position, ...)
    shape: tuple[int, ...]  # of one position
    keyed: bool  # whether the last axis is key positions, as in an attention pattern

    @property
    def unseen(self) -> float:
        """What a keyed point holds for a key that can't be attended to."""
        return -math.inf if "scores" in self.name else 0.0

    def slice_shape(self, heads: tuple[int, ...] | None, keys: int) -> tuple[int, ...]:
        """Of one position, in a prompt with this many keys."""
        shape = (*self.shape[:-1], keys) if self.keyed else self.shape
        return shape if heads is None else (len(heads), *shape[1:])

    def size(self, heads: tuple[int, ...] | None, keys: int) -> int:
        return math.prod(self.slice_shape(heads, keys))


def own_names(points: Mapping[str, Any]) -> dict[str, str]:
    """One name for each hook point. `hook_resid_mid` stays apart, and first: its edits act differently."""
    first: dict[int, str] = {}
    middles = {name: name for name in points if name.endswith(".hook_resid_mid")}
    return middles | {name: first.setdefault(id(point), name) for name, point in points.items() if name not in middles}


def fired(first: Trial, second: Trial) -> dict[str, Point]:
    """From two trials, which differ in their rows and their length, and so show which axes those are."""
    return {
        name: Point(name, order, first.layers[name], *_layout(name, first, second))
        for order, name in enumerate(first.seen)
    }


def _layout(name: str, first: Trial, second: Trial) -> tuple[int | None, tuple[int, ...], bool]:
    shape, other = (tuple(getattr(trial.seen.get(name), "shape", ())) for trial in (first, second))
    rows, lengths = zip(first.tokens.shape, second.tokens.shape, strict=True)
    sizes = list(zip(shape, other, strict=False))
    varying = [axis for axis, (ours, theirs) in enumerate(sizes) if axis and ours != theirs]
    if len(shape) != len(other) or sizes[:1] != [rows] or lengths not in sizes[1:3]:
        return None, (), False
    axis = sizes.index(lengths, 1)
    keyed = len(shape) == 4 and sizes[2:] == [lengths, lengths]
    if set(varying) - {axis, 3 if keyed else axis}:
        return None, (), False
    return axis, shape[1:axis] + shape[axis + 1 :], keyed


def never_fires(name: str) -> str:
    return (
        f'The hook point "{name}" exists but never fires on this model. If it has a flag, such as '
        "model.set_use_attn_result(True), turn that on; otherwise use another site."
    )
