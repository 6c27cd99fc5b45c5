"""When traces commit, and how their forced answers move on the way. Intervals count each trajectory once."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from einops import rearrange
from jaxtyping import Float
from numpy.typing import ArrayLike

from mechplan.studies.agents.paired import anchored
from mechplan.studies.agents.sentences import commitment_index
from mechplan.studies.reasoning.conclusions import first_mention, textual_commitment
from mechplan.studies.reasoning.traces import Trace
from mechplan.toolkit import Estimate, Intervals

PLACES = np.linspace(0, 1, 11)
AROUND = range(-3, 4)
QUANTILES = (np.arange(20) + 0.5) / 20  # of a trace's shuffles, so that every trace counts alike
MOST_GROUPS = 30  # of answers or kinds, the commonest


def by_trajectory(traces: Sequence[Trace], seed: int, **how: int) -> Intervals:
    return Intervals([trace.decision.trajectory for trace in traces], seed, **how)


def decile(shares: Float[np.ndarray, "cut"]) -> np.ndarray:
    """0 for a share up to 0.1, and 9 for one above 0.9."""
    return np.clip(np.ceil(shares * 10 - 1e-9).astype(int) - 1, 0, 9)


def settling(preferred: np.ndarray, shares: Float[np.ndarray, "cut"]) -> tuple[float, list[float]]:
    """Where the last switch falls, and where it would if each run of one preference in turn were the last.

    That keeps the switches and the gaps between them. The empty cut is no run: any text at all may move the answer.
    """
    own = float(shares[commitment_index(preferred)])
    lengths = np.diff([0, *(np.flatnonzero(np.diff(preferred[1:])) + 1), len(preferred) - 1])
    return own, shares[-lengths].tolist() if len(lengths) > 1 else [own]


def agreement_figures(traces: Sequence[Trace], seed: int = 0) -> dict[str, Estimate]:
    """How often the last forced answer is the given one, beside the best answer that never changes."""
    intervals = by_trajectory(traces, seed)
    agrees = np.array([trace.final == trace.decision.answer for trace in traces], dtype=float)
    texts = np.array([trace.decision.answer for trace in traces])
    places = np.array([trace.code(str(trace.decision.answer)) for trace in traces])
    constant = max((x == Counter(x).most_common(1)[0][0] for x in (texts, places)), key=np.sum)
    return {
        "agreement": intervals.rate(agrees),
        "constant_agreement": intervals.rate(constant),
        "agreement_minus_constant": intervals.within(intervals.mean(agrees - constant), -1, 1),
    }


def settling_figures(traces: Sequence[Trace], seed: int = 0) -> dict[str, Estimate]:
    intervals = by_trajectory(traces, seed)
    own, shuffled = zip(*(settling(trace.preferred, trace.shares) for trace in traces), strict=True)
    lead = np.array(own) - [np.mean(shares) for shares in shuffled]
    return {
        "median": median(intervals, np.array(own)),
        "shuffled_median": median(
            intervals, np.array([np.quantile(x, QUANTILES, method="inverted_cdf") for x in shuffled])
        ),
        "minus_shuffled": intervals.within(intervals.mean(lead), -1, 1),
        "before_reasoning": intervals.rate([trace.commitment == 0 for trace in traces]),
    }


def commitment_figures(traces: Sequence[Trace], seed: int = 0) -> dict[str, Any]:
    """Single figures, and under "along" and "around", curves over `PLACES` (or their tenths) and `AROUND`."""
    intervals = by_trajectory(traces, seed)

    def each(of: Callable[[Trace], ArrayLike]) -> np.ndarray:
        return np.array([of(trace) for trace in traces], dtype=float).T

    def curve(of: Callable[[Trace], np.ndarray]) -> np.ndarray:
        return each(lambda trace: along(trace.shares, of(trace)))

    def around(of: Callable[[Trace], np.ndarray]) -> Estimate:
        return anchored(intervals.mean, each(lambda trace: _around(trace, of(trace))), AROUND.index(0))

    forced = each(lambda trace: trace.shares[trace.commitment])
    textual = each(_textual_share)
    rise = each(_rise_before_mention)
    switches = rearrange(each(_switches_by_decile), "decile count trace -> count decile trace")
    return {
        **settling_figures(traces, seed),
        **agreement_figures(traces, seed),
        "switches": intervals.mean(each(lambda trace: trace.switches.sum())),
        "switches_to_runner_up": _share(intervals, each(_to_runner_up)),
        "chance_runner_up": _share(
            intervals, each(lambda trace: trace.switches.sum() * np.array([_one_other(trace), 1]))
        ),
        "outside": intervals.mean(each(lambda trace: trace.outside.mean())),
        "prefers_best": _share(intervals, each(lambda trace: (_best(trace).sum(), len(trace.cuts)))),
        "chance_best": intervals.mean(each(lambda trace: len(trace.decision.best) * _chance(trace) or np.nan)),
        "textual_found": intervals.rate(np.isfinite(textual)),
        "textual_median": median(intervals, textual),
        "textual_lag": intervals.mean(textual - forced),
        "rise_before_mention": intervals.within(intervals.mean(rise), -1, 1, rise),
        "by_answer": _grouped(traces, [str(trace.decision.answer) for trace in traces], seed),
        "by_kind": _grouped(traces, [trace.decision.kind for trace in traces], seed),
        "along": {
            "eventual": intervals.mean(curve(lambda trace: trace.eventual)),
            "before_mention": anchored(intervals.mean, curve(_before_mention), 0),
            "chance": intervals.mean(each(lambda trace: np.full(len(PLACES), _chance(trace)))),
            "decisiveness": intervals.mean(curve(lambda trace: trace.decisiveness)),
            "committed": intervals.rate(curve(lambda trace: np.arange(len(trace.cuts)) >= trace.commitment)),
            "prefers_best": intervals.rate(curve(_best)),
            "switch": _share(intervals, switches),
        },
        "around": {
            "eventual": around(lambda trace: trace.eventual),
            "decisiveness": around(lambda trace: trace.decisiveness),
        },
    }


def median(intervals: Intervals, values: Float[np.ndarray, "trace ..."]) -> Estimate:
    """Of shares, from 0 to 1."""

    def of(rows: np.ndarray) -> float:
        known = values[rows][np.isfinite(values[rows])]
        return float(np.median(known)) if len(known) else np.nan

    return intervals.within(intervals.statistic(of), 0, 1, values.reshape(len(values), -1).max(1))


def along(shares: Float[np.ndarray, "cut"], values: np.ndarray) -> np.ndarray:
    """The value at the latest cut up to each of `PLACES`."""
    return values[np.searchsorted(shares, PLACES + 1e-9) - 1]


def _share(intervals: Intervals, counts: Float[np.ndarray, "2 *cell trace"]) -> Estimate:
    some, out_of = counts
    return intervals.within(intervals.ratio(some, out_of), 0, 1, np.where(out_of > 0, some, np.nan))


def _grouped(traces: Sequence[Trace], labels: Sequence[str], seed: int) -> dict[str, dict[str, Estimate]]:
    commonest = sorted(label for label, _ in Counter(filter(None, labels)).most_common(MOST_GROUPS))
    members = {label: [x for x, own in zip(traces, labels, strict=True) if own == label] for label in commonest}
    return {label: settling_figures(some, seed) for label, some in members.items()}


def _chance(trace: Trace) -> float:
    return np.nan if trace.is_free_form else 1 / len(trace.options)


def _one_other(trace: Trace) -> float:
    return np.nan if trace.is_free_form else 1 / (len(trace.options) - 1)


def _to_runner_up(trace: Trace) -> tuple[float, float]:
    """Free-form answers are scored only once they have been said, so their runner-up would know the future."""
    went = np.nan if trace.is_free_form else (trace.preferred[1:] == trace.runner_up[:-1]).sum()
    return went, trace.switches.sum()


def _textual_share(trace: Trace) -> float:
    end = textual_commitment(trace.decision.text, trace.options, str(trace.decision.answer))
    return np.nan if end is None else float(trace.shares[bisect_left(trace.cuts, end)])


def _before_mention(trace: Trace) -> Float[np.ndarray, "cut"]:
    return np.where(np.array(trace.cuts) <= first_mention(trace.decision.text, trace.options), trace.eventual, np.nan)


def _rise_before_mention(trace: Trace) -> float:
    unnamed = _before_mention(trace)
    unnamed = unnamed[np.isfinite(unnamed)]
    return float(unnamed[-1] - unnamed[0]) if len(unnamed) > 1 else np.nan


def _best(trace: Trace) -> Float[np.ndarray, "cut"]:
    best = {trace.code(answer) for answer in trace.decision.best}
    return np.array([trace.code(trace.options[i]) in best if best else np.nan for i in trace.preferred], dtype=float)


def _switches_by_decile(trace: Trace) -> list[np.ndarray]:
    tenths = decile(trace.shares[1:])
    return [np.bincount(tenths, trace.switches, 10), np.bincount(tenths, minlength=10)]


def _around(trace: Trace, values: np.ndarray) -> list[float]:
    """Traces that were committed from the start have no before, and would flatten the step."""
    cuts = [trace.commitment + offset for offset in AROUND]
    return [values[cut] if trace.commitment and 0 <= cut < len(values) else np.nan for cut in cuts]
