"""What methods assume of a model, each checked against its own forward pass. No family is trusted by its name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mechplan.engine.models.adapter import Adapter
from mechplan.engine.models.points import Point
from mechplan.engine.models.precision import Precision
from mechplan.engine.models.trial import Trial, mismatch, some_tokens, try_out

Points = Mapping[str, Point]
Problems = Iterator[tuple[str, str]]  # a hook point's own name, and what is wrong there


def alike_at_first(adapter: Adapter) -> Tensor:
    """Two rows that differ only in their second half."""
    tokens = some_tokens(adapter, 2)
    half = tokens.shape[1] // 2
    tokens[1, :half] = tokens[0, :half]
    tokens[1, half:] = (tokens[0, half:] + 1) % adapter.vocab
    return tokens


def is_causal(trial: Trial, points: Points, precision: Precision) -> bool:
    """On `alike_at_first`: later tokens leave earlier logits as they were, and no pattern looks ahead."""
    patterns = {point.name for name, point in points.items() if point.keyed and name.endswith(".hook_pattern")}
    if any((trial.seen[name].triu(1) > 0).any() for name in patterns):
        return False
    ours, theirs = trial.logits[:, : trial.tokens.shape[1] // 2].float()
    allowed = precision.tolerance if precision.is_coarse else precision.step_tolerance
    return not len(ours) or not mismatch(theirs - ours.mean(), ours - ours.mean()) > allowed


def miscut_heads(adapter: Adapter, trial: Trial, points: Points) -> Problems:
    """Where a slice of `hook_z` is not one head, or the queries, keys or values are cut in some other way."""
    tried = set()
    for layer in range(adapter.layers):
        z, pattern = (points.get(f"blocks.{layer}.attn.hook_{kind}") for kind in ("z", "pattern"))
        if z is None or len(z.shape) != 2:
            continue
        if pattern is not None and pattern.keyed:
            alone = z.shape in tried or _moves_one_slice(adapter, trial, pattern, z)
            if pattern.shape[0] != z.shape[0] or not alone:
                yield z.name, f"its {z.shape[0]} slices don't each hold one of this layer's {pattern.shape[0]} heads"
                continue
            tried.add(z.shape)
        for letter in "qkv":
            point = points.get(f"blocks.{layer}.attn.hook_{letter}")
            count = point.shape[0] if point is not None and len(point.shape) == 2 else 0
            if point is not None and count and (z.shape[0] != count if letter == "q" else z.shape[0] % count):
                yield point.name, f"its {count} slices don't go with this layer's {z.shape[0]} heads"


def _moves_one_slice(adapter: Adapter, trial: Trial, pattern: Point, z: Point) -> bool:
    """Silencing the first head's attention must leave every other slice as it was."""

    def silence(weights: Tensor, hook: Any) -> Tensor:
        return torch.cat([torch.zeros_like(weights[:, :1]), weights[:, 1:]], dim=1)

    changed = try_out(adapter, trial.tokens, [z.name], [(pattern.name, silence)]).seen[z.name]
    # But for its length, which a norm over all heads changes.
    others = [normalize(x[:, :, 1:].float(), dim=-1).flatten() for x in (changed, trial.seen[z.name])]
    return z.shape[0] == 1 or not mismatch(*others) > 0.05


def uncarried_middles(adapter: Adapter, trial: Trial, points: Points, precision: Precision) -> Problems:
    """A bridge's `hook_resid_mid` is only the MLP's input. We add an edit there to the block's output ourselves."""
    for layer in range(adapter.layers) if adapter.carries_middles else ():
        middle, mlp, after = (points.get(f"blocks.{layer}.hook_{x}") for x in ("resid_mid", "mlp_out", "resid_post"))
        if middle is None:
            continue
        seen = [trial.seen[point.name] for point in (middle, mlp, after) if point is not None]
        alike = len(seen) == 3 and len({x.numel() for x in seen}) == 1
        if not alike or mismatch(seen[0].float() + seen[1].view_as(seen[0]), seen[2]) > precision.step_tolerance:
            yield middle.name, "this block's output is not the stream there plus the MLP's output"


def takes_edits(adapter: Adapter, point: Point) -> bool:
    """Some hook points are shown a copy, or a value that has been used already."""
    tokens = some_tokens(adapter, 1, 3)
    before = try_out(adapter, tokens, []).logits
    # Only NaN gets past weights that are all zero.
    edits = ([(point.name, partial(_disturbed, fill))] for fill in (None, torch.nan))
    return any(not torch.equal(try_out(adapter, tokens, [], edit).logits, before) for edit in edits)


def _disturbed(fill: float | None, activation: Tensor, hook: Any) -> Tensor:
    if not activation.is_floating_point():
        return activation.roll(1)
    if fill is not None:
        return torch.full_like(activation, fill)
    noise = torch.rand(activation.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return (activation + 0.5) * (noise + 0.5).to(activation)
