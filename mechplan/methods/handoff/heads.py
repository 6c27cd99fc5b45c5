"""Ranking heads, choosing among them, and drawing random ones to set beside them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float

from mechplan.core.errors import InputError
from mechplan.core.positions import Position, as_span
from mechplan.core.sites import pattern
from mechplan.engine.run import Run
from mechplan.methods.patching import Head
from mechplan.results.result import Result

MOST_HEADS = 10
ENOUGH = 0.9
RANDOM_DRAWS = 8


def attention_between(
    run: Run, layers: Sequence[int], reader: Position, read: Position
) -> Float[np.ndarray, "layer head example"]:
    """Each head's attention from one span (its mean) to another (its total)."""
    survey = run.session.survey
    if any(0 < survey.head_count(layer) != survey.most_heads for layer in layers):
        raise InputError("This model's layers differ in their numbers of heads. Use patch_heads, or name the heads.")
    patterns = [pattern(layer, pos=reader) for layer in layers]
    means = run.download(*patterns, reduce=lambda *each: [torch.stack(each).mean(1)])
    rows = []
    for example, (weights,) in zip(run.examples, means, strict=True):
        keys = list(example.positions(as_span(read)))
        rows.append(weights[..., keys].sum(-1))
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
    available = run.session.survey.attention_layers
    count = run.session.adapter.heads
    distance = {layer: min(abs(layer - own) for own, _ in chosen) for layer in available}
    for reach in sorted(set(distance.values())):
        pool = [(i, one) for i in available for one in range(count) if distance[i] <= reach and (i, one) not in chosen]
        if len(pool) >= len(chosen):
            break
    random = np.random.default_rng(seed)
    size = max(MOST_HEADS, len(chosen))
    return [[pool[i] for i in random.permutation(len(pool))[:size]] for _ in range(RANDOM_DRAWS)]
