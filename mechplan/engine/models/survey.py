"""What a few small passes show of a model: its hook points, and which of our assumptions hold."""

from __future__ import annotations

import difflib
import re
from collections.abc import Hashable
from typing import Any

from mechplan.core.errors import InputError
from mechplan.core.sites import FINAL, LOGITS, Site, resid
from mechplan.core.units import NEURONS
from mechplan.engine.models import alterations, assumptions, unembedding
from mechplan.engine.models.adapter import Adapter
from mechplan.engine.models.blocks import Calling
from mechplan.engine.models.points import Point, fired, never_fires, own_names
from mechplan.engine.models.precision import Precision
from mechplan.engine.models.trial import some_tokens, try_out


class Survey:
    """It holds no reference to the model. `miscut` and `uneditable` give a reason for each hook point in them."""

    def __init__(self, adapter: Adapter, precision: Precision):
        self.precision = precision
        self.layers = adapter.layers
        self.recurrent = bool(adapter.recurrent_layers)
        self.has_replaced_forward = alterations.has_replaced_forward(adapter)
        self.names = set(adapter.points)
        own = own_names(adapter.points)
        watched = list(dict.fromkeys(own.values()))
        trial = try_out(adapter, assumptions.alike_at_first(adapter), watched)
        shorter = some_tokens(adapter, 1, trial.tokens.shape[1] - 1)
        probed = try_out(adapter, shorter, watched, unembedding.probe(adapter))
        points = fired(trial, probed)
        self.points = {name: points[first] for name, first in own.items() if first in points}
        self.points[LOGITS] = Point(LOGITS, len(self.names), self.layers, 1, trial.logits.shape[2:], False)
        self.final = self.points.get(FINAL, self.points[LOGITS])
        self.repeated = trial.repeated
        self.calling = {layer: Calling.of(call, probed.calls[layer]) for layer, call in trial.calls.items()}
        self.causal = assumptions.is_causal(trial, self.points, precision)
        self.miscut = dict(assumptions.miscut_heads(adapter, trial, self.points))
        self.uneditable = dict(assumptions.uncarried_middles(adapter, trial, self.points, precision))
        self.unembedding = unembedding.measured(adapter, precision, trial, probed, trial.seen.get(self.final.name))
        self.said: set[str] = set()  # reasons for falling back that have been given once
        self.answers: dict[Hashable, Any] = {}  # of the checks that are made later

    def point(self, site: Site) -> Point:
        """The site's hook point, or an error that says why it can't be used."""
        point = self.points.get(site.hook)
        if point is None:
            raise InputError(self._why_missing(site.hook))
        if point.axis is None:
            raise InputError(f'"{site.hook}" has no axis for examples and positions. Use a raw hook function there.')
        if point.name in self.repeated:
            raise InputError(
                f'"{site.hook}" fires more than once in a pass of this model, with different values, so it names '
                "no one place. Use another site, or a raw hook function."
            )
        if site.heads is not None:
            self._check_heads(site.hook, site.heads, point)
        return point

    def entrance(self, layer: int) -> Point:
        return self.point(resid(layer))

    def heads(self, layer: int) -> Point | None:
        return self.points.get(f"blocks.{layer}.attn.hook_z")

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer in range(self.layers) if self.heads(layer) is not None]

    def head_count(self, layer: int) -> int:
        """Layers may differ in it."""
        point = self.heads(layer)
        return point.shape[0] if point is not None and len(point.shape) > 1 else 0

    @property
    def most_heads(self) -> int:
        return max(map(self.head_count, range(self.layers)))

    @property
    def vocab(self) -> int:
        """How many logits there are. A toy model may have fewer than it has input tokens."""
        return self.points[LOGITS].shape[0]

    def _why_missing(self, name: str) -> str:
        block = re.match(r"blocks\.(\d+)\.(.*)", name)
        if block and int(block[1]) >= self.layers:
            return f'"{name}": there is no layer {block[1]}. This model has layers 0 to {self.layers - 1}.'
        if block and "attn" in block[2] and int(block[1]) not in self.attention_layers:
            return f'"{name}": layer {block[1]} has no attention heads. These layers do: {self.attention_layers}.'
        if block and block[2] == NEURONS:
            return (
                f"Layer {block[1]} has no neurons that can be hooked: its MLP has no single last projection, as in a "
                "mixture of experts. Use mlp_in() or mlp_out()."
            )
        if name in self.names:
            return never_fires(name)
        close = difflib.get_close_matches(name, self.points, 3)
        return f'This model has no hook point "{name}". ' + (
            f"The closest are {close}." if close else "See model.hook_dict."
        )

    def _check_heads(self, name: str, heads: tuple[int, ...], point: Point) -> None:
        if len(point.shape) < 2:
            raise InputError(f'"{name}" has no axis for heads. Leave the heads out.')
        if point.name in self.miscut:
            raise InputError(f'"{name}" is not cut into heads on this model: {self.miscut[point.name]}. Use them all.')
        if max(heads) >= point.shape[0]:
            kind = "key/value groups" if name.endswith(("hook_k", "hook_v")) else "heads"
            raise InputError(f'"{name}" has {point.shape[0]} {kind}, and {max(heads)} was asked for. Count from 0.')
