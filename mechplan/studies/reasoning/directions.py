"""Directions in the window's residual stream: towards each answer, and towards decisiveness."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float

import mechplan as mp
from mechplan.engine.downloads import downloaded
from mechplan.methods.analysis import Analysis
from mechplan.methods.probes.probe import Probe
from mechplan.studies.agents.agent import Agent
from mechplan.studies.reasoning.traces import WINDOW, Trace, window_span

EARLIER_CUTS = 3  # finished traces are nearly all decisive, so that direction needs unfinished ones too
PIECE = 32
ROUNDING = 1e-5


@dataclass(frozen=True, eq=False, repr=False)
class Directions:
    """One layer's directions. One that the traces don't define is zero.

    `actions` holds each answer's mean window minus the mean of those means, and `norm` is a window token's mean norm.
    """

    actions: Mapping[str, Float[np.ndarray, "width"]]
    decisiveness: Float[np.ndarray, "width"]
    norm: float

    def subspace(self, name: str) -> Float[np.ndarray, "rank width"]:
        """Rows that span "actions" or "decisiveness". Centred means sum to zero, so the last adds nothing."""
        rows = list(self.actions.values())[:-1] if name == "actions" else [self.decisiveness]
        return np.array([row for row in rows if row.any()]).reshape(-1, len(self.decisiveness))


def fit_directions(
    agent: Agent,
    traces: Sequence[Trace],
    layers: Sequence[int],
    *,
    window: int = WINDOW,
    seed: int = 0,
    _work: Analysis | None = None,
) -> dict[int, Directions]:
    """Each layer's directions. Fit them on other trajectories than those that you edit."""
    random = np.random.default_rng(seed)
    cuts = [
        (trace, cut)
        for trace in traces
        for cut in [*(1 + random.permutation(len(trace.cuts) - 2)[:EARLIER_CUTS]), len(trace.cuts) - 1]
    ]
    sites = [mp.resid(layer, window_span(window)) for layer in layers]
    tasks = {f"windows-{i}": partial(_read, agent, cuts[i : i + PIECE], sites) for i in range(0, len(cuts), PIECE)}
    pieces = _work.pieces(tasks, "Directions") if _work else [task() for task in tasks.values()]
    means, norms = (np.concatenate([piece[name] for piece in pieces]) for name in ("means", "norms"))
    last = np.array([cut == len(trace.cuts) - 1 for trace, cut in cuts])
    answers = np.array([trace.decision.answer for trace in traces])
    levels = np.array([trace.decisiveness[cut] for trace, cut in cuts])
    return {
        layer: Directions(_actions(means[last, i], answers), _rising(means[:, i], levels), float(norms[last, i].mean()))
        for i, layer in enumerate(layers)
    }


def _read(agent: Agent, cuts: Sequence[tuple[Trace, int]], sites: Sequence[mp.Site]) -> dict[str, np.ndarray]:
    run = agent.run([trace.decision.cut(trace.cuts[cut]) for trace, cut in cuts])
    means, norms = [], []
    for mean, norm in downloaded(map(_means_and_norms, run.stream(*sites))):
        means.append(mean.numpy())
        norms.append(norm.tolist())
    return {"means": np.stack(means), "norms": np.array(norms)}


def _means_and_norms(windows: list[Float[torch.Tensor, "pos width"]]) -> list[torch.Tensor]:
    states = torch.stack(windows)
    return [states.mean(1), states.norm(dim=-1).mean(1)]


def _actions(windows: Float[np.ndarray, "trace width"], answers: np.ndarray) -> dict[str, np.ndarray]:
    means = {str(answer): windows[answers == answer].mean(0, dtype=float) for answer in np.unique(answers)}
    centre = np.mean(list(means.values()), 0)
    floor = ROUNDING * np.linalg.norm(centre)
    return {answer: (mean - centre) * (np.linalg.norm(mean - centre) > floor) for answer, mean in means.items()}


def _rising(windows: Float[np.ndarray, "cut width"], levels: Float[np.ndarray, "cut"]) -> np.ndarray:
    if np.ptp(levels) == 0:
        return np.zeros(windows.shape[1])
    # There are often fewer cuts than dimensions, so the penalty grows with the width.
    return Probe.fit(windows, levels, l2=windows.shape[1]).direction().double().numpy()
