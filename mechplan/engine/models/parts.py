"""A check that the residual stream is the sum of its heads' and MLPs' outputs, and of nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from einops import einsum
from torch import Tensor

from mechplan.core.errors import InputError
from mechplan.core.sites import FINAL
from mechplan.engine.models.norms import Stream
from mechplan.engine.models.precision import Precision
from mechplan.engine.models.trial import mismatch, some_tokens, try_out

if TYPE_CHECKING:
    from mechplan.engine.models.wiring import Wiring

_HOOKS = {"before": "hook_resid_pre", "after": "hook_resid_post", "z": "attn.hook_z", "mlp": "hook_mlp_out"}


class Scales(NamedTuple):
    """Constants that a model multiplies by: each layer's attention output, and the final norm's."""

    attention: Sequence[float]
    final: float


class Unsplittable(InputError):
    def __init__(self, reason: str):
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"This model's residual stream can't be split into its heads' and MLPs' parts: {self.reason}. "
            "patch_heads and patch_paths work without splitting it."
        )


def part_hooks(wiring: Wiring) -> dict[tuple[str, int], str]:
    """The hook points of a block's input, its parts and its output, where they fire."""
    names = {(kind, i): f"blocks.{i}.{hook}" for kind, hook in _HOOKS.items() for i in range(wiring.adapter.layers)}
    return {spot: name for spot, name in names.items() if name in wiring.session.survey.points}


def measured_scales(wiring: Wiring) -> Scales:
    adapter = wiring.adapter
    precision = wiring.session.survey.precision
    names = part_hooks(wiring)
    trial = try_out(adapter, some_tokens(adapter, 1), [*names.values(), FINAL])
    seen = {spot: trial.seen[name].float() for spot, name in names.items()}
    for layer in range(adapter.layers):
        if ("after", layer) not in seen or wiring.has_mlps != (("mlp", layer) in seen):
            raise Unsplittable(f"layer {layer} lacks a hook point for its output or its MLP's")
        if layer and mismatch(seen["before", layer], seen["after", layer - 1]) > precision.step_tolerance:
            raise Unsplittable(f"the stream changes between layers {layer - 1} and {layer}")
    with torch.no_grad():
        attention = [_attention_scale(wiring, seen, layer, precision) for layer in range(adapter.layers)]
        normed = wiring.norm("ln_final")(seen["after", adapter.layers - 1])
    final = trial.seen[FINAL].to(normed)
    scale = _ratio(final, normed, precision) if final.shape == normed.shape else None
    if scale is None or mismatch(scale * normed, final) > precision.step_tolerance:
        raise Unsplittable("more than a norm lies between its last layer and its unembedding")
    return Scales(attention, scale)


def _attention_scale(wiring: Wiring, seen: dict[tuple[str, int], Tensor], layer: int, precision: Precision) -> float:
    """A layer without heads has one part, which is whatever it adds besides its MLP."""
    if ("z", layer) not in seen:
        return 1.0
    after = seen["after", layer]
    rest = seen["before", layer].to(after)
    if wiring.has_mlps:
        rest = rest + seen["mlp", layer].to(after).reshape(after.shape)
    weights, bias = wiring.writing(layer)
    z = seen["z", layer].to(weights)
    output = einsum(z, weights, "... head inner, head inner width -> ... width").float() + bias
    norm = wiring.norm_after_attention(layer)
    output = (output if norm is None else norm(output)).to(after)
    # Where the stream is large, rounding would swamp the difference, so 1 stands if it fits.
    scales = [1.0] if norm is not None else [1.0, _ratio(after - rest, output, precision)]
    errors = [mismatch(rest + scale * output, after) for scale in scales]
    best = 0 if errors[0] <= max(2 * errors[-1], 1e-6) else 1
    if errors[best] > precision.step_tolerance:
        raise Unsplittable(f"layer {layer} does more than add its heads' and its MLP's outputs to the stream")
    return scales[best]


def _ratio(found: Stream, unscaled: Stream, precision: Precision) -> float:
    """By least squares, and exactly 1 where it is that to within rounding."""
    size = float(unscaled.square().sum())
    ratio = float((found * unscaled).sum()) / size if size else 1.0
    return 1.0 if abs(ratio - 1) < precision.step_tolerance / 4 else ratio
