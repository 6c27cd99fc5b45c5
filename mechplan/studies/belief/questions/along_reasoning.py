"""Reports along the reasoning, beside the action that is forced at each cut."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.stats import entropy
from sklearn.metrics import average_precision_score

from mechplan import Probe
from mechplan.studies.agents.decisions import Decision
from mechplan.studies.agents.paired import anchored
from mechplan.studies.agents.sentences import commitment_index, sentence_ends
from mechplan.toolkit import Estimate, Intervals, nanmean, split

OFFSETS = tuple(range(-3, 4))
HORIZON = 3
FOLDS = 5
DRAWS = 500
OWN_FEATURES = ["sentence", "top", "doubt"]


def cut_table(
    decision: Decision, cuts: Sequence[int], forced: Float[np.ndarray, "cut option"], reports: pd.DataFrame
) -> pd.DataFrame:
    """A row for each of a decision's cuts. `reports` holds every question at each cut, in order."""
    said, correct, spread = (reports[name].to_numpy().reshape(len(cuts), -1) for name in ("said", "correct", "entropy"))
    preferred, kinds = forced.argmax(-1), reports["kind"].to_numpy()[: said.shape[1]]
    switch = np.r_[False, preferred[1:] != preferred[:-1]]
    sentence = np.searchsorted(sentence_ends(decision.text), cuts, side="right")
    optimal = np.isin(np.array(decision.options)[preferred], decision.best)
    ahead = sentence - sentence[:, None]
    soon = (ahead > 0) & (ahead <= HORIZON)
    columns = {
        "trajectory": decision.trajectory,
        "sentence": sentence,
        "offset": np.arange(len(cuts)) - commitment_index(preferred),
        "switch": switch,
        "top": forced.max(-1),
        "doubt": entropy(forced, axis=-1),
        "loses": np.where(optimal & soon.any(1), (soon & ~optimal).any(1), np.nan),
        "changed": np.r_[np.nan, (said[1:] != said[:-1]).mean(1)],
        "accuracy": correct.mean(1),
        "entropy": spread.mean(1),
    }
    for kind in dict.fromkeys(kinds):
        columns[f"report accuracy {kind}"] = correct[:, kinds == kind].mean(1)
        columns[f"report entropy {kind}"] = spread[:, kinds == kind].mean(1)
    return pd.DataFrame(columns)


def analyse(cuts: pd.DataFrame, seed: int) -> dict[str, Any]:
    """From the rows of `cut_table` for some decisions."""
    starts = np.flatnonzero(cuts["changed"].isna())  # only a decision's first cut has none before it
    decisions = [cuts.iloc[start:stop] for start, stop in pairwise([*starts, len(cuts)])]
    intervals = Intervals([rows["trajectory"].iloc[0] for rows in decisions], seed)
    estimates = {"accuracy": intervals.rate, "entropy": intervals.mean}
    return {
        "around_commitment": {
            name: anchored(estimate, np.array([_around(rows, name) for rows in decisions]).T, OFFSETS.index(0))
            for name, estimate in estimates.items()
        },
        "across_commitment": {name: _across(decisions, name, intervals) for name in estimates},
        "changed": {
            "any_report": _changed(cuts, decisions, np.ceil, intervals, seed),
            "share_of_reports": _changed(cuts, decisions, np.asarray, intervals, seed),
        },
        "loss_of_optimality": _predict_loss(cuts.dropna(subset="loses"), seed),
    }


def _around(rows: pd.DataFrame, name: str) -> np.ndarray:
    return rows.set_index("offset")[name].reindex(OFFSETS).to_numpy(float)


def _within(values: Any, event: Any) -> tuple[float, float]:
    """One decision's mean at an event and elsewhere, if it has both."""
    at, elsewhere = (float(nanmean(np.asarray(values)[np.asarray(event) == side])) for side in (True, False))
    return at + 0 * elsewhere, elsewhere + 0 * at


def _across(decisions: Sequence[pd.DataFrame], name: str, intervals: Intervals) -> dict[str, Estimate]:
    """The change across the committing sentence, beside the mean change across the same decision's others."""
    steps = [_within(rows[name].diff().round(6), rows["offset"] == 0) for rows in decisions]
    at, elsewhere = np.array(steps).T
    return intervals.mean([at, elsewhere, at - elsewhere]).named(["commitment", "elsewhere", "difference"])


def _changed(
    cuts: pd.DataFrame, decisions: Sequence[pd.DataFrame], of: Callable[[Any], Any], intervals: Intervals, seed: int
) -> dict[str, Estimate]:
    """Unsteady decisions may have more of both kinds of change, so the difference is taken within each."""
    by_cut = Intervals(list(cuts["trajectory"]), seed)
    changed = of(cuts["changed"])
    at, elsewhere = np.array([_within(of(rows["changed"]), rows["switch"]) for rows in decisions]).T
    return {
        "at_a_switch": by_cut.rate(np.where(cuts["switch"], changed, np.nan)),
        "elsewhere": by_cut.rate(np.where(cuts["switch"], np.nan, changed)),
        "difference": intervals.within(intervals.mean(at - elsewhere), -1, 1, at - elsewhere),
    }


def trajectories_short(cuts: pd.DataFrame) -> int:
    """How many more trajectories with the rarer outcome it takes to predict a loss of optimality."""
    return max(0, FOLDS - min(cuts["trajectory"][cuts["loses"] == outcome].nunique() for outcome in (0, 1)))


def _predict_loss(cuts: pd.DataFrame, seed: int) -> dict[str, Estimate]:
    """The AUPRC on held-out trajectories, from the forced action alone and with the reports too."""
    names = ("chance", "without_reports", "with_reports", "gain")
    loses, groups = cuts["loses"].to_numpy() == 1, list(cuts["trajectory"])
    if trajectories_short(cuts):
        return dict.fromkeys(names, Estimate())
    tests = split(groups, [1] * FOLDS, seed)
    reports = [name for name in cuts if name.startswith("report ")]
    without = _held_out(cuts[OWN_FEATURES].to_numpy(float), loses, tests)
    both = _held_out(cuts[[*OWN_FEATURES, "changed", *reports]].fillna(0).to_numpy(float), loses, tests)

    def scores(rows: np.ndarray) -> list[float]:
        if not loses[rows].any():
            return [np.nan] * len(names)
        first, second = (average_precision_score(loses[rows], score[rows]) for score in (without, both))
        return [loses[rows].mean(), first, second, second - first]

    found = Intervals(groups, seed, DRAWS).statistic(scores)
    return {name: found.at(i) for i, name in enumerate(names)}


def _held_out(
    features: Float[np.ndarray, "cut feature"], loses: Bool[np.ndarray, "cut"], tests: list[np.ndarray]
) -> Float[np.ndarray, "cut"]:
    scores = np.zeros(len(loses))
    for test in tests:
        x, y = np.delete(features, test, 0), np.delete(loses, test)
        scores[test] = Probe.fit(x, y).probabilities(features[test])[:, 1] if 0 < y.mean() < 1 else y.mean()
    return scores
