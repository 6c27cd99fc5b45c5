"""Direct logit attribution: a difference of two logits, split among all that wrote to the residual stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.sites import Site, final
from mechplan.engine.executors.self_check import TOLERANCE
from mechplan.engine.models.wiring import Wiring, unsupported

if TYPE_CHECKING:
    from mechplan.engine.run import Run

Seen = Mapping[tuple[str, int], Tensor]
_HOOKS = {"before": "hook_resid_pre", "after": "hook_resid_post", "z": "attn.hook_z", "mlp": "hook_mlp_out"}


def part_names(run: Run) -> list[str]:
    """A layer without heads has one part, "mixer", in their place."""
    adapter, names = run.session.adapter, ["input"]
    with_heads, has_mlps = run.session.survey.attention_layers, Wiring(run.session).has_mlps
    for layer in range(adapter.layers):
        names += [f"{layer}.{one}" for one in range(adapter.heads)] if layer in with_heads else [f"mixer {layer}"]
        names += [f"mlp {layer}"] * has_mlps
    return [*names, "biases"]


def contributions(run: Run, contrasts: Sequence[tuple[int, int]]) -> Float[np.ndarray, "example figure"]:
    """For each example: its first token's logit minus its second's at the last position, and then the parts."""
    wiring, adapter, points = Wiring(run.session), run.session.adapter, run.session.survey.points
    sites = {(kind, i): Site(hook, i, pos=-1) for kind, hook in _HOOKS.items() for i in range(adapter.layers)}
    sites = {spot: site for spot, site in sites.items() if site.hook in points} | {("final", 0): final()}
    read = zip(*run.stream(*sites.values()), strict=True)
    seen = {spot: torch.cat(values) for spot, values in zip(sites, read, strict=True)}
    with torch.no_grad():
        capped = [adapter.unembed(x[None], tokens)[0] for x, tokens in zip(seen["final", 0], contrasts, strict=True)]
        scores = torch.stack([first - second for first, second in capped]).cpu()
        return torch.cat([scores[:, None], _checked_parts(wiring, seen, torch.tensor(contrasts))], dim=1).numpy()


def _checked_parts(wiring: Wiring, seen: Seen, contrasts: Tensor) -> Float[Tensor, "example part"]:
    adapter, norm = wiring.adapter, wiring.norm("ln_final")
    weight, bias = adapter.unembedding()
    direction = weight[contrasts[:, 0]].float() - weight[contrasts[:, 1]].float()
    offset = 0 if bias is None else (bias[contrasts[:, 0]].float() - bias[contrasts[:, 1]].float()).cpu()
    held = norm.held(seen["after", adapter.layers - 1], direction)
    parts, biases = [_dot(seen["before", 0], held)[:, None]], _dot(norm.bias, direction) + offset
    for layer in range(adapter.layers):
        mixed, constant = _attention_parts(wiring, seen, layer, held)
        parts += [mixed, *([_dot(seen["mlp", layer], held)[:, None]] if wiring.has_mlps else [])]
        biases = biases + constant
    found = torch.cat([*parts, biases[:, None]], dim=1)
    error = (found.sum(1) - _dot(seen["final", 0], direction) - offset).abs()
    if (error > TOLERANCE.get(adapter.dtype, 1e-3) * found.norm(dim=1) + 1e-5).any():
        raise unsupported(f"the parts miss the score by {float(error.max()):.2g}")
    return found


def _attention_parts(wiring: Wiring, seen: Seen, layer: int, held: Tensor) -> tuple[Tensor, Tensor | float]:
    """What each head gives to the score, and what the layer's biases give."""
    if ("z", layer) not in seen:
        added = _dot(seen["after", layer], held) - _dot(seen["before", layer], held)
        return (added - _dot(seen["mlp", layer], held))[:, None], 0.0
    written, bias = wiring.written(layer, seen["z", layer]), wiring.writing(layer)[1].float()
    constant: Tensor | float = 0.0
    if (norm := wiring.norm_after_attention(layer)) is not None:
        constant, held = _dot(norm.bias, held), norm.held(written.sum(1) + bias, held)
    return _dot(written, held[:, None]), constant + _dot(bias, held)


def _dot(x: Float[Tensor, "... width"], direction: Float[Tensor, "... width"]) -> Float[Tensor, "..."]:
    return (x.to(direction) * direction).sum(-1).cpu()
