"""First-order estimates of patching: the donor's value minus the base's, times the score's gradient.

With several steps, the gradient is averaged along the line from the base's embeddings to the donor's.
Each function gives, for each pair: the base's score, the donor's, and then the estimates.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from mechplan.core.edges import EdgeGraph, Stage
from mechplan.engine.gradients.passes import Batch
from mechplan.engine.models.parts import Unsplittable
from mechplan.engine.models.wiring import Spot, Wiring

INPUT = ("resid", 0)


class Step(NamedTuple):
    """At one point of the line: the activations there, the gradients, and the donor's values minus the base's."""

    seen: dict[Spot, Tensor]
    slopes: dict[Spot, Tensor]
    changes: dict[Spot, Tensor]


def node_estimates(steps: int, batch: Batch) -> Float[Tensor, "pair figure"]:
    """For the input, then each layer's heads (where it has any) and its MLP."""
    spots = sender_spots(batch.wiring)
    device = batch.wiring.adapter.device

    def estimate(step: Step) -> Float[Tensor, "line node"]:
        products = [(step.changes[spot] * step.slopes[spot]).sum((1, -1)) for spot in spots]
        return torch.cat([product.reshape(len(product), -1).to(device) for product in products], dim=1)

    ends, estimates = _averaged(batch, steps, [], spots, estimate)
    return torch.cat([ends, estimates.cpu()], dim=1)


def edge_estimates(graph: EdgeGraph, steps: int, batch: Batch) -> Float[Tensor, "pair figure"]:
    """For the graph's edges, in order."""
    wiring, layers = batch.wiring, range(graph.layers)
    inputs = [("resid", i) for i in layers] + [("summed", i) for i in layers if wiring.norm_after_attention(i)]
    receivers = [(kind, stage.layer) for stage in graph.stages for kind in _inputs_of(stage)]

    def estimate(step: Step) -> Float[Tensor, "line sender receiver"]:
        sent = _all_sent(wiring, graph, step)
        scores = sent.new_zeros(len(sent), *graph.exists.shape)
        for stage in graph.stages:
            slopes = _residual_slopes(wiring, stage, step).to(sent)
            slopes = rearrange(slopes, "line pos receiver width -> line receiver (pos width)")
            scores[:, : stage.upstream, stage.receivers] = sent[:, : stage.upstream] @ slopes.mT
        return scores

    ends, estimates = _averaged(batch, steps, inputs, receivers, estimate)
    return torch.cat([ends, estimates.flatten(1)[:, torch.from_numpy(graph.cells)].cpu()], dim=1)


def sender_spots(wiring: Wiring) -> list[Spot]:
    with_heads, spots = wiring.session.survey.attention_layers, [INPUT]
    for layer in range(wiring.adapter.layers):
        spots += [("z", layer)] * (layer in with_heads) + [("mlp_out", layer)] * wiring.has_mlps
    return spots


def _averaged(
    batch: Batch, steps: int, seen_at: Sequence[Spot], slopes_at: Sequence[Spot], estimate: Callable[[Step], Tensor]
) -> tuple[Float[Tensor, "pair 2"], Float[Tensor, "pair ..."]]:
    """The base's and the donor's scores, and the mean estimate, which is still on the device."""
    senders = sender_spots(batch.wiring)
    donor, finals = batch.record(senders, donor=True)
    for number in range(steps):
        scores, seen, slopes = _backward(batch, donor[INPUT], number / steps, [*senders, *seen_at], slopes_at)
        if number == 0:  # the base itself
            ends = torch.stack([scores, batch.scores(finals)], dim=1)
            changes = {spot: donor[spot].float() - seen[spot].float() for spot in senders}
            total = estimate(Step(seen, slopes, changes))
        else:
            total += estimate(Step(seen, slopes, changes))
    return ends, batch.by_pair(total.div_(steps))


def _backward(
    batch: Batch, donor_input: Tensor, share: float, seen_at: Sequence[Spot], slopes_at: Sequence[Spot]
) -> tuple[Float[Tensor, "pair"], dict[Spot, Tensor], dict[Spot, Tensor]]:
    seen, nudges = {}, dict.fromkeys(slopes_at, torch.zeros(()))

    def watch(spot: Spot, x: Tensor) -> Tensor:
        x = torch.lerp(x.detach(), donor_input, share) if spot == INPUT else x
        seen[spot] = x.detach()
        if spot in nudges:  # the gradient of an added zero is the activation's along this one branch
            nudges[spot] = torch.zeros_like(x, requires_grad=True)
            x = x + nudges[spot]
        return x

    with torch.enable_grad():
        scores = batch.scores(batch.run({spot: partial(watch, spot) for spot in (*seen_at, *slopes_at)}))
        slopes = torch.autograd.grad(scores.sum(), list(nudges.values()), allow_unused=True)
    if any(slope is None for slope in slopes):
        raise Unsplittable("one of its hook points passes no gradient")
    return scores.detach(), seen, {spot: slope.float() for spot, slope in zip(nudges, slopes, strict=True)}


def _inputs_of(stage: Stage) -> Sequence[str]:
    return "qkv" if stage.kind == "attention" else [stage.kind]


def _all_sent(wiring: Wiring, graph: EdgeGraph, step: Step) -> Float[Tensor, "line sender flat"]:
    """How far each sender's change moves the residual stream, to first order."""
    first = step.changes[INPUT]
    sent = first.new_empty(len(first), len(graph.senders), *first.shape[1:])
    sent[:, 0] = first
    for kind, layer, _, _, senders in graph.stages[:-1]:
        if kind == "mlp":
            sent[:, senders.start] = step.changes["mlp_out", layer]
            continue
        written = wiring.written(layer, step.changes["z", layer])
        if (norm := wiring.norm_after_attention(layer)) is not None:
            written = norm.gain * norm.slope(step.seen["summed", layer][:, :, None], written)
        sent[:, senders] = rearrange(written, "line pos head width -> line head pos width")
    return sent.flatten(2)


def _residual_slopes(wiring: Wiring, stage: Stage, step: Step) -> Float[Tensor, "line pos receiver width"]:
    """The gradient at each receiver's own copy of the residual stream."""
    if stage.kind != "attention":
        return step.slopes[stage.kind, stage.layer][:, :, None]
    norm = wiring.norm("ln1", stage.layer)
    normed = []
    for letter in "qkv":
        weights = wiring.reading(letter, stage.layer)
        slopes = step.slopes[letter, stage.layer].to(weights)
        normed.append(einsum(slopes, weights, "line pos head inner, head width inner -> line pos head width"))
    return norm.slope(step.seen["resid", stage.layer][:, :, None], torch.cat(normed, dim=2) * norm.gain)
