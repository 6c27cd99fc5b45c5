"""The heads that carry a handoff: choosing them on some pairs, and testing them on others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float

from mechplan.core.edits import Edit, patch
from mechplan.core.errors import InputError, brief
from mechplan.core.positions import Position, as_span
from mechplan.core.sites import head, key, pattern, resid, value
from mechplan.engine.downloads import downloaded
from mechplan.engine.run import Run
from mechplan.methods.patching import Align, Head, by_layer, patch_all
from mechplan.results.result import Result

MOST_HEADS = 10
ENOUGH = 0.9
RANDOM_DRAWS = 8


@dataclass(frozen=True)
class Interventions:
    """Ways to carry the donor's information through a set of heads. Each returns edits for the base."""

    base: Run
    donor: Run
    align: Align = None

    def source(self) -> list[Edit]:
        """The donor's residual at the source, in every layer."""
        layers = range(self.base.session.adapter.layers)
        return [patch(resid(layer, "source"), self.donor, align=self.align) for layer in layers]

    def simple(self, heads: Iterable[Head]) -> list[Edit]:
        return patch_all(heads, self.donor, "target", self.align)

    def two_stage(self, heads: Iterable[Head]) -> list[Edit]:
        return patch_all(heads, self.base.edit(self.source()), "target")

    def strict(self, heads: Iterable[Head]) -> list[Edit]:
        """Only the direct path. Each layer has its own first stage, or lower heads would move higher ones' queries."""
        edits = []
        for layer, some in by_layer(heads).items():
            seen = [patch(site(layer, pos="source"), self.donor, align=self.align) for site in (key, value)]
            edits.append(patch(head(layer, some, "target"), self.base.edit(seen)))
        return edits

    def blocked(self, heads: Iterable[Head]) -> list[Edit]:
        """The source patched, with these heads held at their base values."""
        return self.source() + patch_all(heads, self.base, "target")


def attention_between(
    run: Run, layers: Sequence[int], reader: Position, read: Position
) -> Float[np.ndarray, "layer head example"]:
    """Each head's attention from one span (its mean) to another (its total)."""
    survey = run.session.survey
    if any(0 < survey.head_count(layer) != survey.most_heads for layer in layers):
        raise InputError("This model's layers differ in their numbers of heads. Use patch_heads, or name the heads.")
    patterns = run.stream(*(pattern(i, pos=reader) for i in layers))
    means = ([torch.stack(layer_patterns).mean(1)] for layer_patterns in patterns)
    rows = []
    for example, (weights,) in zip(run.examples, downloaded(means), strict=True):
        keys = list(example.positions(as_span(read)))
        rows.append(weights[..., keys].sum(-1).numpy())
    return np.moveaxis(np.array(rows, dtype=float), 0, -1)


def more_layers(done: Result | None, sweep: Callable[[Mapping[str, Any]], Result], axes: Mapping[str, Any]) -> Result:
    """A sweep over these axes, in which the lower layers that are `done` are not run again."""
    if done is None:
        return sweep(axes)
    higher = axes["layer"][done.values.sizes["layer"] :]
    if not higher:
        return done
    return replace(done, values=xr.concat([done.values, sweep({**axes, "layer": higher}).values], "layer"))


def ranked(scores: Float[np.ndarray, "layer head"], layers: Sequence[int]) -> list[Head]:
    """The highest-scoring heads, first to last."""
    order = np.argsort(-scores, axis=None, kind="stable")[:MOST_HEADS]
    return [(layers[flat // scores.shape[1]], int(flat % scores.shape[1])) for flat in order]


def smallest_enough(recovered: Float[np.ndarray, "ranking size"]) -> tuple[int, int]:
    """The ranking and number of heads: the fewest that recover enough, or else those that recover most."""
    recovered = np.nan_to_num(recovered, nan=-np.inf)
    reaches = (recovered >= ENOUGH).any(0)
    size = int(reaches.argmax() if reaches.any() else recovered.max(0).argmax())
    return int(recovered[:, size].argmax()), size + 1


def random_heads(run: Run, chosen: Sequence[Head], seed: int) -> list[list[Head]]:
    """Draws of other heads from the chosen ones' layers, which widen until there are enough."""
    available, count = run.session.survey.attention_layers, run.session.adapter.heads
    distance = {layer: min(abs(layer - own) for own, _ in chosen) for layer in available}
    for reach in sorted(set(distance.values())):
        pool = [(i, one) for i in available for one in range(count) if distance[i] <= reach and (i, one) not in chosen]
        if len(pool) >= len(chosen):
            break
    random, size = np.random.default_rng(seed), max(MOST_HEADS, len(chosen))
    return [[pool[i] for i in random.permutation(len(pool))[:size]] for _ in range(RANDOM_DRAWS)]


def checked_heads(run: Run, heads: Iterable[Sequence[int]]) -> list[Head]:
    try:
        found = [(layer, one) for layer, one in heads]
    except (TypeError, ValueError):
        found = []
    if not found or len(set(found)) < len(found):
        raise InputError(f"heads is a list of distinct (layer, head) pairs, such as [(8, 6)]: found {brief(heads)}.")
    run.check(*(head(layer, one, "target") for layer, one in found))
    return [(int(layer), int(one)) for layer, one in found]
