"""One small forward pass that finds which hook points fire, in what order and with what shape."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from mechplan.core.errors import InputError
from mechplan.core.sites import FINAL, LOGITS, Site, resid
from mechplan.engine.models.adapter import Adapter, wrapped
from mechplan.engine.models.precision import Precision

_ROWS = 2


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


class Survey:
    """A model's hook points. It holds no reference to the model."""

    def __init__(self, adapter: Adapter, precision: Precision):
        self.precision = precision
        self.layers = adapter.layers
        self.recurrent = bool(adapter.recurrent_layers)
        self.names = set(adapter.points)
        self.points = _survey(adapter)
        self.points[LOGITS] = Point(LOGITS, len(self.names), self.layers, 1, (adapter.vocab,), False)
        self.final = self.points.get(FINAL, self.points[LOGITS])
        self.reuse_problem: str | None = None
        self.checked = False
        self.said: set[str] = set()  # reasons for falling back that have been given once

    def point(self, site: Site) -> Point:
        """The site's hook point, or an error that says why it can't be used."""
        point = self.points.get(site.hook)
        if point is None:
            raise InputError(self._why_missing(site.hook))
        if point.axis is None:
            raise InputError(f'"{site.hook}" has no axis for examples and positions. Use a raw hook function there.')
        if site.heads is not None:
            _check_heads(site.hook, site.heads, point)
        return point

    def entrance(self, layer: int) -> Point:
        return self.point(resid(layer))

    def heads(self, layer: int) -> Point | None:
        return self.points.get(f"blocks.{layer}.attn.hook_z")

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer in range(self.layers) if self.heads(layer) is not None]

    def _why_missing(self, name: str) -> str:
        block = re.match(r"blocks\.(\d+)\.(.*)", name)
        if block and int(block[1]) >= self.layers:
            return f'"{name}": there is no layer {block[1]}. This model has layers 0 to {self.layers - 1}.'
        if block and "attn" in block[2] and int(block[1]) not in self.attention_layers:
            return f'"{name}": layer {block[1]} has no attention heads. These layers do: {self.attention_layers}.'
        if name in self.names:
            return never_fires(name)
        close = difflib.get_close_matches(name, self.points, 3)
        return f'This model has no hook point "{name}". ' + (
            f"The closest are {close}." if close else "See model.hook_dict."
        )


def never_fires(name: str) -> str:
    return (
        f'The hook point "{name}" exists but never fires on this model. If it has a flag, such as '
        "model.set_use_attn_result(True), turn that on; otherwise use another site."
    )


def _check_heads(name: str, heads: tuple[int, ...], point: Point) -> None:
    if len(point.shape) < 2:
        raise InputError(f'"{name}" has no axis for heads. Leave the heads out.')
    if max(heads) >= point.shape[0]:
        kind = "key/value groups" if name.endswith(("hook_k", "hook_v")) else "heads"
        raise InputError(f'"{name}" has {point.shape[0]} {kind}, and {max(heads)} was asked for. Count from 0.')


def _survey(adapter: Adapter) -> dict[str, Point]:
    # A length that no other axis has shows which axis holds the positions.
    length = next(n for n in (7, 11, 13, 17) if n not in (adapter.heads, adapter.kv_heads, adapter.cfg.d_head))
    fired: dict[str, Point] = {}
    place = [-1]

    def note(name: str, activation: Any, hook: Any) -> None:
        if name not in fired:
            fired[name] = Point(name, len(fired), place[0], *_layout(activation, length))

    def enter(layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        place[0] = layer
        output = forward(*args, **kwargs)
        place[0] += layer == adapter.layers - 1
        return output

    own_name = _own_names(adapter.points)
    with ExitStack() as stack:
        stack.enter_context(adapter.evaluating())
        stack.enter_context(_without_user_hooks(adapter))
        stack.enter_context(adapter.hooked((name, partial(note, name)) for name in dict.fromkeys(own_name.values())))
        for layer, block in enumerate(adapter.blocks):
            stack.enter_context(wrapped(block, partial(enter, layer)))
        adapter.logits(torch.arange(_ROWS * length).view(_ROWS, length) % adapter.vocab)
    return {name: fired[own] for name, own in own_name.items() if own in fired}


def _own_names(points: dict[str, Any]) -> dict[str, str]:
    """One name for each hook point. `hook_resid_mid` stays apart, and first: its edits act differently."""
    first: dict[int, str] = {}
    middles = {name: name for name in points if name.endswith(".hook_resid_mid")}
    return middles | {name: first.setdefault(id(point), name) for name, point in points.items() if name not in middles}


def _without_user_hooks(adapter: Adapter) -> ExitStack:
    """A user's hooks may expect their own prompts' shape, and would fail on the survey's."""
    stack = ExitStack()
    for module in adapter.modules:
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            if hooks:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
    return stack


def _layout(activation: Any, length: int) -> tuple[int | None, tuple[int, ...], bool]:
    shape = tuple(activation.shape) if isinstance(activation, torch.Tensor) else ()
    if shape[:1] != (_ROWS,) or length not in shape[1:3]:
        return None, (), False
    axis = shape.index(length, 1)
    return axis, shape[1:axis] + shape[axis + 1 :], len(shape) == 4 and shape[2:] == (length, length)
