"""When traces commit, and how their forced answers move on the way. Intervals count each trajectory once."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from einops import rearrange
from jaxtyping import Float
from numpy.typing import ArrayLike

from mechplan.studies.agents.sentences import commitment_index
from mechplan.studies.reasoning.conclusions import textual_commitment
from mechplan.studies.reasoning.traces import Trace
from mechplan.toolkit import Estimate, Intervals

PLACES = np.linspace(0, 1, 11)
AROUND = range(-3, 4)
SHUFFLES = 20


def by_trajectory(traces: Sequence[Trace], seed: int, **how: int) -> Intervals:
    return Intervals([trace.decision.trajectory for trace in traces], seed, **how)


def decile(shares: Float[np.ndarray, "cut"]) -> np.ndarray:
    """0 for a share up to 0.1, and 9 for one above 0.9."""
    return np.clip(np.ceil(shares * 10 - 1e-9).astype(int) - 1, 0, 9)


def commitment_figures(traces: Sequence[Trace], seed: int = 0) -> dict[str, Any]:
    """Single figures, and under "along" and "around", curves over `PLACES` (or their tenths) and `AROUND`."""
    intervals = by_trajectory(traces, seed)
    random = np.random.default_rng(seed)

    def mean(of: Callable[[Trace], ArrayLike]) -> Estimate:
        return intervals.mean(np.array([of(trace) for trace in traces], dtype=float).T)

    def rate(of: Callable[[Trace], ArrayLike]) -> Estimate:
        return intervals.rate(np.array([of(trace) for trace in traces], dtype=float).T)

    forced = np.array([trace.shares[trace.commitment] for trace in traces])
    textual = np.array([_textual_share(trace) for trace in traces])
    by_decile = np.array([_switches_by_decile(trace) for trace in traces])
    switched, sentences = rearrange(by_decile, "trace count decile -> count decile trace")
    return {
        "median": _median(intervals, forced),
        "shuffled_median": _median(intervals, np.array([_shuffled_shares(trace, random) for trace in traces])),
        "before_reasoning": rate(lambda trace: trace.commitment == 0),
        "switches": mean(lambda trace: trace.switches.sum()),
        "agreement": rate(lambda trace: trace.final == trace.decision.answer),
        "outside": mean(lambda trace: trace.outside.mean()),
        "prefers_best": intervals.ratio(*np.array([(_best(x).sum(), len(x.cuts)) for x in traces]).T),
        "chance_best": mean(lambda trace: len(trace.decision.best) / len(trace.decision.options) or np.nan),
        "textual_found": intervals.rate(np.isfinite(textual)),
        "textual_median": _median(intervals, textual),
        "textual_lag": intervals.mean(textual - forced),
        "along": {
            "eventual": mean(lambda trace: _along(trace, trace.eventual)),
            "chance": mean(lambda trace: np.full(len(PLACES), 1 / len(trace.decision.options))),
            "decisiveness": mean(lambda trace: _along(trace, trace.decisiveness)),
            "committed": rate(lambda trace: _along(trace, np.arange(len(trace.cuts)) >= trace.commitment)),
            "prefers_best": rate(lambda trace: _along(trace, _best(trace))),
            "switch": intervals.ratio(switched, sentences),
        },
        "around": {
            "eventual": mean(lambda trace: _around(trace, trace.eventual)),
            "decisiveness": mean(lambda trace: _around(trace, trace.decisiveness)),
        },
    }


def _median(intervals: Intervals, values: Float[np.ndarray, "trace ..."]) -> Estimate:
    def median(rows: np.ndarray) -> float:
        known = values[rows][np.isfinite(values[rows])]
        return float(np.median(known)) if len(known) else np.nan

    return intervals.statistic(median)


def _shuffled_shares(trace: Trace, random: np.random.Generator) -> list[float]:
    """Where commitment would fall if the same preferences came in any order."""
    return [trace.shares[commitment_index(random.permutation(trace.preferred))] for _ in range(SHUFFLES)]


def _textual_share(trace: Trace) -> float:
    decision = trace.decision
    end = textual_commitment(decision.text, decision.options, str(decision.answer))
    return np.nan if end is None else float(trace.shares[bisect_left(trace.cuts, end)])


def _best(trace: Trace) -> Float[np.ndarray, "cut"]:
    decision = trace.decision
    return np.array([decision.options[i] in decision.best if decision.best else np.nan for i in trace.preferred], float)


def _switches_by_decile(trace: Trace) -> list[np.ndarray]:
    tenths = decile(trace.shares[1:])
    return [np.bincount(tenths, trace.switches, 10), np.bincount(tenths, minlength=10)]


def _along(trace: Trace, values: np.ndarray) -> np.ndarray:
    """The value at the latest cut up to each place."""
    return values[np.searchsorted(trace.shares, PLACES + 1e-9) - 1]


def _around(trace: Trace, values: np.ndarray) -> list[float]:
    """Traces that were committed from the start have no before, and would flatten the step."""
    cuts = [trace.commitment + offset for offset in AROUND]
    return [values[cut] if trace.commitment and 0 <= cut < len(values) else np.nan for cut in cuts]
