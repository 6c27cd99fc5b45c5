"""How far rounding moves a metric, in half precision and in TF32.

Nudging the last bit of the residual stream, at a few layers, makes every later rounding fall anew. The metric
then moves by about as much as it is wrong.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.edits import Edit
from mechplan.core.errors import warn
from mechplan.core.metrics import Metric, Sampling
from mechplan.core.sites import FINAL, final, resid
from mechplan.core.stats import nanmean
from mechplan.engine.planning.binding import bind
from mechplan.engine.scoring import all_scores
from mechplan.results.result import Result

if TYPE_CHECKING:
    from mechplan.engine.run import Run

# The most examples, and nudges times examples. A later round runs only while nothing has moved, as for a step function.
ROUNDS = ((16, 32), (64, 128))
SAMPLED_ROUNDS = ((4, 4), (16, 32), (64, 128))  # text costs far more
MOST_NUDGES = 8
NUDGED_LAYERS = 4
UNSURE_SHARE = 0.1


def facts(run: Run, metric: Metric) -> dict[str, Any]:
    """For a result's provenance. Empty at full precision."""
    precision = run.session.survey.precision
    return {"precision": precision.name, "noise_floor": floor(run, metric)} if precision.is_coarse else {}


def floor(run: Run, metric: Metric) -> float | None:
    """The root-mean-square change in one example's value. None if no nudge moved it, which doesn't make it 0."""
    sampled = any(isinstance(read, Sampling) for read in metric.reads)
    moves: list[float] = []
    seed = 0
    for examples, trials in SAMPLED_ROUNDS if sampled else ROUNDS:
        count = min(len(run), examples)
        seeds = range(seed, seed + min(MOST_NUDGES, math.ceil(trials / count)))
        moves += _moves(run, metric, count, seeds).tolist()
        if any(moves):
            return float(np.sqrt(np.mean(np.square(moves))))
        seed = seeds.stop
    return None


def _moves(run: Run, metric: Metric, count: int, seeds: range) -> Float[np.ndarray, "trial"]:
    rounding = run.session.survey.precision.rounding
    request = bind([run, *(run.edit(nudges(run, seed, rounding)) for seed in seeds)], metric.reads)
    cells = np.zeros_like(request.absent)
    measured = np.flatnonzero(~request.absent[0])
    spread = np.linspace(0, len(measured), min(count, len(measured)), endpoint=False).astype(int)
    cells[:, measured if request.has_hooks else measured[spread]] = True
    values = all_scores(run, request, cells, metric, "Measuring rounding")
    moves = values[1:] - values[0]
    return moves[np.isfinite(moves)]


def nudges(run: Run, seed: int, rounding: float) -> Iterator[Edit]:
    random = np.random.default_rng(seed)
    survey = run.session.survey
    nudged = partial(_nudged, rounding=rounding)
    sites = [resid(layer) for layer in range(0, survey.layers, math.ceil(survey.layers / NUDGED_LAYERS))]
    has_final = FINAL in survey.points and survey.final.name not in survey.repeated
    if has_final and run.placed:  # a patch may overwrite the others
        sites.append(final(None))
    for site in sites:
        signs = random.choice([-1.0, 0.0, 1.0], size=survey.point(site).shape)
        yield Edit(site, nudged, torch.tensor(signs, dtype=torch.float32), pointwise=True, batched=True)


def _nudged(x: Float[Tensor, "... width"], signs: Float[Tensor, "width"], rounding: float) -> Tensor:
    return x.float() * (1 + rounding * signs.float())


def warn_if_it_rivals(result: Result) -> None:
    """Where rounding alone could have given many of the effects their sign."""
    size = result.provenance.get("noise_floor")
    if not size or result.base is None:
        return
    changes = result.values.values - result.base.values
    moved = np.nan_to_num(changes).any(-1)  # a cell that is known to be zero has no error
    errors = size / np.sqrt(np.isfinite(changes[moved]).sum(-1))
    unsure = int((np.abs(nanmean(changes[moved])) < 2 * errors).sum())
    if unsure and unsure >= UNSURE_SHARE * moved.sum():
        name = result.provenance["precision"]
        fix = "Turn TF32 off" if result.provenance["dtype"] == "float32" else 'Load the model with dtype="float32"'
        warn(
            f'Rounding in {name} moves "{result.provenance["metric"]}" by about {size:.2g} for one example, which '
            f"rivals {unsure} of the {moved.sum()} effects that aren't zero: even their signs may be wrong. "
            f"{fix}, or use more examples."
        )
