"""Reports along the reasoning, beside the action that is forced at each cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.stats import entropy
from sklearn.metrics import average_precision_score

from mechplan import Probe
from mechplan.studies.agents.decisions import Decision
from mechplan.studies.agents.sentences import commitment_index, sentence_ends
from mechplan.toolkit import Estimate, Intervals, split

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
    intervals = Intervals(list(cuts["trajectory"]), seed)
    near = cuts["offset"].to_numpy() == np.array(OFFSETS)[:, None]
    changed, switch = cuts["changed"].to_numpy(), cuts["switch"].to_numpy()
    changes = {"any_report": np.ceil(changed), "share_of_reports": changed}
    return {
        "around_commitment": {
            "accuracy": intervals.rate(np.where(near, cuts["accuracy"], np.nan)),
            "entropy": intervals.mean(np.where(near, cuts["entropy"], np.nan)),
        },
        "changed": {
            name: {
                "at_a_switch": intervals.rate(np.where(switch, values, np.nan)),
                "elsewhere": intervals.rate(np.where(switch, np.nan, values)),
            }
            for name, values in changes.items()
        },
        "loss_of_optimality": _predict_loss(cuts.dropna(subset="loses"), seed),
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
