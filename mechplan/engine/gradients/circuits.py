"""Running a circuit: the base's prompt, with every edge outside the circuit carrying the donor's value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechplan.core.edges import EdgeGraph, Edges, Stage
from mechplan.core.metrics import Metric
from mechplan.core.positions import Span
from mechplan.core.sites import logits
from mechplan.core.tokens import Example
from mechplan.engine.gradients.estimates import INPUT, sender_spots
from mechplan.engine.gradients.passes import Batch, in_batches
from mechplan.engine.gradients.scoring import Finals
from mechplan.engine.models.parts import Unsplittable
from mechplan.engine.models.wiring import Spot, Wiring

if TYPE_CHECKING:
    from mechplan.engine.run import Run

Activation = Float[Tensor, "line pos ..."]


def circuit_scores(graph: EdgeGraph, circuits: Sequence[Edges], batch: Batch) -> Float[Tensor, "pair circuit"]:
    donor, _ = batch.record(sender_spots(batch.wiring), donor=True)
    return torch.stack([batch.scores(_Pass(batch, graph, donor, circuit).run()) for circuit in circuits], dim=1)


def placed_scores(
    graph: EdgeGraph,
    circuits: Sequence[Mapping[Span | None, Edges]],
    means: Callable[[Example], Mapping[Spot, Tensor]] | None,
    batch: Batch,
) -> Float[Tensor, "pair circuit"]:
    """For circuits whose edges are kept only at some spans. With `means`, those stand in for the donor's values."""
    donor = batch.record(sender_spots(batch.wiring), donor=True)[0] if means is None else _means(batch, means)
    beyond = None if means is None else ~_tokens_at(batch, Span())  # where an answer goes on, there is no mean
    scores = []
    for circuit in circuits:
        one = _Pass(batch, graph, donor, circuit.get(None, np.arange(0)))
        one.spared = [(graph.matrix(some), _tokens_at(batch, at)) for at, some in circuit.items() if at is not None]
        one.spared += [] if beyond is None else [(graph.exists, beyond)]
        scores.append(batch.scores(one.run()))
    return torch.stack(scores, dim=1)


def _means(batch: Batch, means: Callable[[Example], Mapping[Spot, Tensor]]) -> dict[Spot, Tensor]:
    """In the shapes, and on the devices, of the senders' own outputs."""
    seen, _ = batch.record(sender_spots(batch.wiring))
    found = {spot: torch.zeros_like(own) for spot, own in seen.items()}
    for spot, values in found.items():
        known = pad_sequence([means(example)[spot] for example in batch.examples], batch_first=True)
        values[:, : known.shape[1]] = known.to(values)
    return found


def _tokens_at(batch: Batch, span: Span) -> Bool[np.ndarray, "token"]:
    found = np.zeros((len(batch.lines), max(len(line.base) - line.start for line in batch.lines)), dtype=bool)
    for own, line, example in zip(found, batch.lines, batch.examples, strict=True):
        own[[position - line.start for position in example.positions(span) if position >= line.start]] = True
    return found.ravel()


def checked_graph(run: Run) -> EdgeGraph:
    """The model's edges, once it is shown that they are all of it.

    Patching every edge must turn each sender's output into the donor's, which tests what receivers read.
    Patching only those into the logits must do so for the logits, which tests what senders write.
    """
    run.session.refresh()
    adapter = run.session.adapter
    graph = Wiring(run.session).graph()
    tokens = np.random.default_rng(0).integers(adapter.vocab, size=(2, 1, min(6, adapter.context)))
    tokens[1, 0, 0] = tokens[0, 0, 0]  # a first token's huge activations would add only rounding error

    def error(batch: Batch) -> Float[Tensor, "pair"]:
        donor, wanted = batch.record(sender_spots(batch.wiring), donor=True)
        empty = _Pass(batch, graph, donor, np.arange(0))
        all_but_last = _Pass(batch, graph, donor, np.flatnonzero(graph.ends[1] < len(graph.receivers) - 1))
        empty.run()
        shares = [_share(all_but_last.run() - wanted, batch.run({}) - wanted)]
        for stage in graph.stages[:-1]:
            gaps = (one.gaps[:, stage.senders].flatten(1) for one in (empty, all_but_last))
            shares.append(_share(*gaps))
        return torch.stack([share.cpu() for share in shares]).max()[None]

    _, (left,) = next(in_batches(run.on(tokens[0]), run.on(tokens[1]), Metric(torch.sum, logits(None)), error))
    precision = run.session.survey.precision
    coarse = precision.is_coarse
    if left > precision.tolerance * (2 if coarse else 1):  # rounding alone leaves 0.07 in a bfloat16 model of 30 layers
        hint = f" (rounding in {precision.name} may be the cause: try full float32)" if coarse else ""
        raise Unsplittable(f"with its edges patched, {left:.2g} of the difference between two prompts remains{hint}")
    return graph


def _share(left: Float[Tensor, "... width"], whole: Float[Tensor, "... width"]) -> Float[Tensor, ""]:
    """The median over positions, since rounding may send one token to another expert."""
    sizes = whole.float().norm(dim=-1).flatten()
    return (left.float().norm(dim=-1).flatten() / sizes.clamp(min=1e-6 + 1e-3 * sizes.max()) * (sizes > 0)).median()


class _Pass:
    """Notes how far each sender is from its donor value, and adds that to the receivers that it is cut off from."""

    def __init__(self, batch: Batch, graph: EdgeGraph, donor: dict[Spot, Tensor], circuit: Edges):
        self.batch = batch
        self.wiring = batch.wiring
        self.graph = graph
        self.donor = donor
        lines, positions, width = donor[INPUT].shape
        self.gaps = torch.empty(lines * positions, len(graph.senders), width, device=donor[INPUT].device)
        self.cut = torch.from_numpy(~graph.matrix(circuit)).to(self.gaps.device).T.float()  # read only upstream
        self.inputs: dict[str, Tensor] = {}  # changes to the running layer's normed residual, for "q", "k" and "v"
        self.normed: list[_NormedHeads] = []
        self.spared: list[tuple[np.ndarray, np.ndarray]] = []  # more edges, each set with the tokens that keep it

    def run(self) -> Finals:
        watchers: dict[Spot, Any] = {}
        for stage in self.graph.stages:
            layer = stage.layer
            if stage.kind == "attention":
                watchers["resid", layer] = partial(self._enter, stage)
                watchers["z", layer] = partial(self._heads, stage)
                watchers |= {(letter, layer): partial(self._project, letter, layer) for letter in "qkv"}
            else:
                watchers[stage.kind, layer] = partial(self._receive, stage)
            if stage.kind == "mlp":
                watchers["mlp_out", layer] = partial(self._send, ("mlp_out", layer), stage.senders.start)
        return self.batch.run(watchers)

    def _send(self, spot: Spot, sender: int, x: Activation) -> None:
        self.gaps[:, sender] = (self.donor[spot].float() - x.float()).flatten(0, 1)

    def _heads(self, stage: Stage, z: Activation) -> None:
        gaps = self.wiring.written(stage.layer, (self.donor["z", stage.layer] - z).flatten(0, 1))
        if self.wiring.norm_after_attention(stage.layer) is not None:
            self.normed.append(_NormedHeads(self.wiring, stage, z.flatten(0, 1), gaps))
            gaps = self.normed[-1].norm.centred(gaps) * self.normed[-1].norm.gain
        self.gaps[:, stage.senders] = gaps

    def _received(self, stage: Stage, x: Activation) -> Float[Tensor, "line pos receiver width"]:
        """Each receiver's own copy of the residual stream."""
        cut = self.cut[stage.receivers, : stage.upstream]
        weights = cut.repeat(len(self.gaps), 1, 1)
        for edges, tokens in self.spared:
            kept = tokens[:, None, None] & edges[: stage.upstream, stage.receivers].T
            weights = weights.masked_fill(torch.from_numpy(kept).to(weights.device), 0)
        stream = x.flatten(0, 1).to(self.gaps)[:, None]
        if layers := [heads for heads in self.normed if heads.senders.stop <= stage.upstream]:
            mixes = weights if self.spared else cut
            inverses = [heads.inverse_scales(mixes[..., heads.senders]) for heads in layers]
            for heads, inverse in zip(layers, inverses, strict=True):
                weights[:, :, heads.senders] *= inverse[..., None]
            rescaled = [
                new - heads.inverse_scales(0 * cut[:1, heads.senders])
                for heads, new in zip(layers, inverses, strict=True)
            ]
            stream = stream + torch.stack(rescaled, dim=2) @ torch.stack(
                [heads.output.to(stream) for heads in layers], dim=1
            )
        return torch.baddbmm(stream, weights, self.gaps[:, : stage.upstream]).unflatten(0, x.shape[:2])

    def _receive(self, stage: Stage, x: Activation) -> Activation:
        return self._received(stage, x)[:, :, 0]

    def _enter(self, stage: Stage, x: Activation) -> None:
        if stage.layer == 0:
            self._send(INPUT, 0, x)
        norm, graph = self.wiring.norm("ln1", stage.layer), self.graph
        changes = norm.unit(self._received(stage, x)).sub_(norm.unit(x)[:, :, None]).mul_(norm.gain)
        self.inputs = dict(zip("qkv", changes.split([graph.heads, graph.groups, graph.groups], dim=2), strict=True))

    def _project(self, letter: str, layer: int, x: Activation) -> Activation:
        weights = self.wiring.reading(letter, layer)
        change = self.inputs[letter].to(weights)
        return x + einsum(change, weights, "line pos head width, head width inner -> line pos head inner")


class _NormedHeads:
    """A layer whose heads are summed and then normed. Each receiver gets the norm of its own mix of heads.

    That mix's scale follows from inner products, so no receiver needs a copy of the layer's output.
    """

    def __init__(self, wiring: Wiring, stage: Stage, z: Tensor, gaps: Float[Tensor, "token head width"]):
        self.norm, self.senders = wiring.norm("ln1_post", stage.layer), stage.senders
        summed = wiring.written(stage.layer, z).sum(1) + wiring.written_bias(stage.layer)
        terms = self.norm.centred(torch.cat([gaps, summed[:, None]], dim=1))
        self.output = terms[:, -1] * self.norm.gain
        self.products = terms @ terms.mT / terms.shape[-1]

    def inverse_scales(self, cut: Float[Tensor, "*each receiver head"]) -> Float[Tensor, "token receiver"]:
        mix = torch.nn.functional.pad(cut, (0, 1), value=1.0)
        return (((mix @ self.products.to(mix)) * mix).sum(-1).clamp(min=0) + self.norm.eps).rsqrt()
