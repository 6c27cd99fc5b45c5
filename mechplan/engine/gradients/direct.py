"""Direct logit attribution: a difference of two logits, split among all that wrote to the residual stream."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.sites import Site, final
from mechplan.engine.execute import uncopied
from mechplan.engine.gradients.passes import Found, fitted
from mechplan.engine.gradients.scoring import chosen_logits
from mechplan.engine.models.parts import Unsplittable, part_hooks
from mechplan.engine.models.wiring import Wiring

if TYPE_CHECKING:
    from mechplan.engine.run import Run

Seen = Mapping[tuple[str, int], Tensor]


def part_names(run: Run) -> list[str]:
    """A layer without heads has one part, "mixer", in their place."""
    adapter, names = run.session.adapter, ["input"]
    with_heads, has_mlps = run.session.survey.attention_layers, Wiring(run.session).has_mlps
    for layer in range(adapter.layers):
        names += [f"{layer}.{one}" for one in range(adapter.heads)] if layer in with_heads else [f"mixer {layer}"]
        names += [f"mlp {layer}"] * has_mlps
    return [*names, "biases"]


def contributions(run: Run, contrasts: Sequence[tuple[int, int]]) -> Iterator[Found]:
    """For each example: its first token's logit minus its second's at the last position, and then the parts."""
    wiring = Wiring(run.session)
    wiring.check_parts()

    def work(some: Sequence[int]) -> Tensor:
        return _figures(wiring, _read(wiring, run.subset(some)), [contrasts[number] for number in some])

    for examples in passes_of(run):
        yield from fitted(run.session, work, examples)


def passes_of(run: Run) -> Iterator[range]:
    """The examples, about as many at a time as one pass takes."""
    adapter = run.session.adapter
    budget = run.session.budget
    longest = max(len(example.tokens) for example in run.examples)
    kept = 4 * adapter.cfg.d_model * (8 * adapter.layers + 2 * adapter.heads)
    waiting = range(len(run))
    while waiting:
        count = max(1, min(budget.rows(kept), budget.tokens // longest))
        yield waiting[:count]
        waiting = waiting[count:]


def _read(wiring: Wiring, run: Run) -> Seen:
    sites = {spot: Site(name, pos=-1) for spot, name in part_hooks(wiring).items()}
    sites["final", 0] = final()
    read = zip(*uncopied(run, *sites.values()), strict=True)
    return {spot: torch.cat(values) for spot, values in zip(sites, read, strict=True)}


def _figures(wiring: Wiring, seen: Seen, contrasts: Sequence[tuple[int, int]]) -> Float[Tensor, "example figure"]:
    picks = [(row, token) for row, tokens in enumerate(contrasts) for token in tokens]
    first, second = chosen_logits(wiring.session, seen["final", 0], picks).cpu().view(-1, 2).T
    return torch.cat([(first - second)[:, None], _checked_parts(wiring, seen, torch.tensor(contrasts))], dim=1)


def _checked_parts(wiring: Wiring, seen: Seen, contrasts: Tensor) -> Float[Tensor, "example part"]:
    """Computed on the final norm's device, and brought down together."""
    adapter = wiring.adapter
    norm = wiring.norm("ln_final")
    weight, bias = adapter.unembedding()
    scale = wiring.session.survey.unembedding.scale
    direction = _contrasted(weight, contrasts).to(norm.gain) * scale
    offset = 0 if bias is None else _contrasted(bias, contrasts).to(norm.gain) * scale
    held = norm.held(seen["after", adapter.layers - 1], direction * wiring.scales.final)
    parts = [_dot(seen["before", 0], held)[:, None]]
    biases = _dot(norm.bias, direction * wiring.scales.final) + offset
    for layer in range(adapter.layers):
        mixed, constant = _attention_parts(wiring, seen, layer, held)
        parts += [mixed, *([_dot(seen["mlp", layer], held)[:, None]] if wiring.has_mlps else [])]
        biases = biases + constant
    found = torch.cat([*parts, biases[:, None]], dim=1)
    error = (found.sum(1) - _dot(seen["final", 0], direction) - offset).abs().cpu()
    found = found.cpu()
    if not (error <= wiring.session.survey.precision.tolerance * found.norm(dim=1) + 1e-5).all():
        raise Unsplittable(f"the parts miss the score by {float(error.max()):.2g}")
    return found


def _attention_parts(wiring: Wiring, seen: Seen, layer: int, held: Tensor) -> tuple[Tensor, Tensor | float]:
    """What each head gives to the score, and what the layer's biases give."""
    if ("z", layer) not in seen:
        added = _dot(seen["after", layer], held) - _dot(seen["before", layer], held)
        return (added - (_dot(seen["mlp", layer], held) if wiring.has_mlps else 0))[:, None], 0.0
    written = wiring.written(layer, seen["z", layer])
    bias = wiring.written_bias(layer)
    if (norm := wiring.norm_after_attention(layer)) is None:
        return _dot(written, held[:, None]), _dot(bias, held)
    inner = norm.held(written.sum(1) + bias, held).to(held)
    return _dot(written, inner[:, None]), _dot(norm.bias, held) + _dot(bias, inner)


def _contrasted(table: Float[Tensor, "vocab ..."], contrasts: Tensor) -> Float[Tensor, "example ..."]:
    both = table[contrasts].float()
    return both[:, 0] - both[:, 1]


def _dot(x: Float[Tensor, "... width"], direction: Float[Tensor, "... width"]) -> Float[Tensor, "..."]:
    return (x.to(direction) * direction).sum(-1)
