"""The heads that write the goal's direction at the planning position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

import mechplan as mp
from mechplan.studies.plan.edits import Edits
from mechplan.studies.plan.states import unit
from mechplan.toolkit import Estimate, Sizes

MOST_HEADS = 8
RANDOM_DRAWS = 4

Head = tuple[int, int]


@dataclass(frozen=True)
class Writers:
    """`figures` holds the effect of patching them, on the "direction" and on the "lead"."""

    heads: list[Head]
    estimates: mp.Result
    figures: dict[str, dict[str, Estimate]]


def find_writers(choosing: Edits, held_out: Edits, layer: int) -> Writers | None:
    """Rank the heads by attribution on one half, and patch the strongest on the other, from an item of another lead."""
    task = choosing.goals.task
    layers = [below for below in Sizes.of(task.run.model).attention_layers if below < layer]
    if not layers:
        return None
    along = mp.Metric(_along, mp.resid(layer, "target"), mp.column("towards"), name="state along the goals' difference")
    sites = [mp.head(below, pos="target") for below in layers]
    out = choosing.work.folder
    estimates = mp.attribute(task.run.model, _runs(choosing, layer), sites, check=0, metric=along, out=out)
    ranked = estimates.effect.to_series().dropna().sort_values(ascending=False, kind="stable").index.tolist()
    heads = ranked[: max(1, min(MOST_HEADS, len(ranked) // 4))]
    sets = [heads, *_random_sets(heads, ranked[len(heads) :], task.seed)]
    base, donor = _runs(held_out, layer)

    def patched(number: int) -> list[mp.Edit]:
        return [mp.patch(mp.head(below, head, "target"), donor) for below, head in sets[number]]

    figures = {}
    for name, metric in {"direction": along, "lead": mp.logit_diff("their_lead", "lead")}.items():
        result = base.sweep(patched, {"set": range(len(sets))}, metric, title="Patching heads", out=out)
        changes = result.values.values - np.asarray(result.base)
        whole = donor.measure(metric, out=out).values.values - np.asarray(result.base)
        effects = task.intervals(held_out.rows).ratio([changes[0], changes[1:].mean(0)], whole)
        figures[name] = effects.named(["heads", "random_heads"])
    return Writers(heads, estimates, figures)


def _runs(edits: Edits, layer: int) -> tuple[mp.Run, mp.Run]:
    items = edits.goals.task.items
    others = edits.partners["other_lead"]
    columns: dict[str, Any] = {
        "towards": list(torch.tensor(unit(edits.towards("other_lead", layer)))),
        "lead": [items[row].lead for row in edits.rows],
        "their_lead": [items[row].lead for row in others],
    }
    return edits.run(**columns), edits.run(others, **columns)


def _along(states: Float[torch.Tensor, "pos width"], direction: Float[torch.Tensor, "width"]) -> torch.Tensor:
    return states[-1] @ direction


def _random_sets(heads: list[Head], others: list[Head], seed: int) -> list[list[Head]]:
    """From the chosen heads' layers, if those have enough."""
    near = [head for head in others if head[0] in dict(heads)]
    pool = sorted(near if len(near) >= len(heads) else others)
    random = np.random.default_rng(seed)
    return [[pool[i] for i in random.permutation(len(pool))[: len(heads)]] for _ in range(RANDOM_DRAWS)]
