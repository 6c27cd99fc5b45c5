"""What the hidden states show at the cuts: kinds of sentence, attention at switches, and decisiveness."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.stats import false_discovery_control, rankdata
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

from mechplan import InputError, Probe
from mechplan.studies.reasoning.commitment import decile
from mechplan.studies.reasoning.traces import Trace
from mechplan.toolkit import Estimate, Intervals, nanmean, split

CLUSTERS, COMPONENTS = 12, 100
PERMUTATIONS, DRAWS = 2000, 500
FALSE_DISCOVERY_RATE = 0.05
FEWEST_TO_CLUSTER, FEWEST_TO_FIT = 3 * CLUSTERS, 20


class TooFew(InputError):
    """There is too little data for one part of the study. The other parts go on."""


def cut_table(traces: Sequence[Trace]) -> pd.DataFrame:
    """A row for each cut but the empty one, of the traces that kept their hidden states."""
    kept = [(trace, trace.hidden) for trace in traces if trace.hidden is not None]
    if not kept:
        raise TooFew("These traces hold no hidden states. Give trace_decisions a layer.")
    return pd.concat(
        pd.DataFrame(
            {
                "trace": number,
                "trajectory": trace.decision.trajectory,
                "text": trace.sentences,
                "cut": np.arange(1, len(trace.cuts)),
                "cuts": len(trace.cuts) - 1,
                "tokens": trace.tokens[1:],
                "length": trace.tokens[-1],
                "share": trace.shares[1:],
                "size": np.diff(trace.tokens),
                "switch": trace.switches,
                "commitment": np.arange(1, len(trace.cuts)) == trace.commitment,
                "decisiveness": trace.decisiveness[1:],
                **{name: list(values) for name, values in hidden._asdict().items()},
            }
        )
        for number, (trace, hidden) in enumerate(kept)
    ).reset_index(drop=True)


def cluster_sentences(traces: Sequence[Trace], seed: int = 0) -> list[dict[str, Any]]:
    """Each cluster of sentences, and whether commitments and switches fall in it more often than in two controls."""
    table = cut_table(traces)
    if len(table) < FEWEST_TO_CLUSTER:
        raise TooFew(f"Found {len(table)} sentences to cluster. Add {FEWEST_TO_CLUSTER - len(table)} more.")
    labels, typical = _clustered(np.stack(table["sentence"]), seed)
    events = {name: _enrichment(table, labels, table[name].to_numpy(), seed) for name in ("commitment", "switch")}
    return [
        {"sentences": int((labels == cluster).sum()), "typical": table["text"][row].strip()}
        | {name: found[cluster] for name, found in events.items()}
        for cluster, row in enumerate(typical)
    ]


def _clustered(means: Float[np.ndarray, "sentence width"], seed: int) -> tuple[np.ndarray, list[int]]:
    """Each sentence's cluster, and the sentence nearest to each cluster's centre."""
    with warnings.catch_warnings(), np.errstate(invalid="ignore"):
        warnings.simplefilter("ignore", ConvergenceWarning)  # with few distinct sentences, some clusters stay empty
        state = seed % 2**32  # scikit-learn's range
        points = normalize(PCA(min(COMPONENTS, *means.shape), random_state=state).fit_transform(means))
        distances = KMeans(CLUSTERS, n_init=4, random_state=state).fit_transform(points)
    used, labels = np.unique(distances.argmin(1), return_inverse=True)
    return labels, distances[:, used].argmin(0).tolist()


def _enrichment(table: pd.DataFrame, labels: np.ndarray, event: np.ndarray, seed: int) -> list[dict[str, Any]]:
    members = labels == np.arange(labels.max() + 1)[:, None]
    shares = Intervals(list(table["trajectory"]), seed).rate(np.where(event, members, np.nan))
    strata = {"matched": decile(table["share"].to_numpy()), "shuffled": table["trace"].to_numpy()}
    columns: dict[str, Any] = {}
    for name, stratum in strata.items():
        counts = _permuted_counts(members, event, stratum, np.random.default_rng(seed))
        p_values = (1 + (counts >= members[:, event].sum(1)).sum(0)) / (1 + PERMUTATIONS)
        columns[name], columns[f"{name}_q"] = (
            counts.mean(0) / (event.sum() or np.nan),
            false_discovery_control(p_values),
        )
    columns["enriched"] = np.maximum(columns["matched_q"], columns["shuffled_q"]) <= FALSE_DISCOVERY_RATE
    return [{"share": shares.at(i), **{name: x[i] for name, x in columns.items()}} for i in range(len(members))]


def _permuted_counts(
    members: Bool[np.ndarray, "cluster sentence"], event: np.ndarray, stratum: np.ndarray, random: np.random.Generator
) -> Int[np.ndarray, "permutation cluster"]:
    """The events in each cluster when they are dealt at random among the sentences of their own stratum."""
    counts = np.zeros((PERMUTATIONS, len(members)), dtype=int)
    for value in np.unique(stratum[event]):
        within = stratum == value
        counts += random.multivariate_hypergeometric(members[:, within].sum(1), event[within].sum(), PERMUTATIONS)
    return counts


def attention_at_switches(traces: Sequence[Trace], seed: int = 0) -> dict[str, Estimate]:
    """The answer's attention to the newest sentence at switches, and at other cuts of like place and length."""
    table = cut_table(traces)
    attention, switch = table["attention"].to_numpy(), table["switch"].to_numpy()
    third = np.searchsorted(np.quantile(table["size"], [1 / 3, 2 / 3]), table["size"])
    stratum = 3 * decile(table["share"].to_numpy()) + third

    def compare(rows: np.ndarray) -> np.ndarray:
        steady, switched = rows[~switch[rows]], rows[switch[rows]]
        counts = np.bincount(stratum[steady], minlength=30)
        usual = np.bincount(stratum[steady], attention[steady], 30) / np.maximum(counts, 1)
        switched = switched[counts[stratum[switched]] > 0]
        ours, theirs = attention[switched], usual[stratum[switched]]
        return nanmean([ours, theirs, ours - theirs])

    found = Intervals(list(table["trajectory"]), seed, DRAWS).statistic(compare)
    return {name: found.at(i) for i, name in enumerate(("switch", "matched", "difference"))}


def read_decisiveness(traces: Sequence[Trace], seed: int = 0) -> dict[str, Estimate]:
    """How well the window predicts decisiveness on other trajectories, as Spearman's correlation.

    One baseline knows only how far the cut is from the start, and one the trace's length as well.
    """
    table = cut_table(traces)
    fit, held = _halves(table, seed)
    if np.ptp(fit["decisiveness"]) == 0:
        raise TooFew("Decisiveness is the same at every cut, so there is nothing to predict.")
    inputs = {
        "window": ["window"],
        "length": ["cut", "tokens", "cuts", "length", "share"],
        "position": ["cut", "tokens"],
    }
    truth, guesses = held["decisiveness"].to_numpy(), []
    for columns in inputs.values():
        probe = Probe.fit(_matrix(fit, columns), fit["decisiveness"], kind="mlp", seed=seed)
        guesses.append(probe.predict(_matrix(held, columns)))

    def scores(rows: np.ndarray) -> list[float]:
        found = [spearman(guess[rows], truth[rows]) for guess in guesses]
        return [*found, found[0] - found[1]]

    estimates = Intervals(list(held["trajectory"]), seed, DRAWS).statistic(scores)
    return {name: estimates.at(i) for i, name in enumerate([*inputs, "window_minus_length"])}


def read_action(traces: Sequence[Trace], seed: int = 0) -> dict[str, Estimate]:
    """A linear probe's accuracy on the answer, from the last window, beside one fitted to shuffled answers."""
    rows = [(x.decision.trajectory, x.decision.answer, x.hidden.window[-1]) for x in traces if x.hidden is not None]
    fit, held = _halves(pd.DataFrame(rows, columns=["trajectory", "answer", "window"]), seed)
    answers, intervals = np.array(list(fit["answer"])), Intervals(list(held["trajectory"]), seed)
    if len(set(answers)) < 2:
        raise TooFew("The answers to fit are all the same. Add decisions with other answers.")
    probes = {"window": answers, "shuffled": np.random.default_rng(seed).permutation(answers)}
    guesses = {
        name: Probe.fit(_matrix(fit, ["window"]), y).predict(_matrix(held, ["window"])) for name, y in probes.items()
    }
    return {name: intervals.rate(guess == np.array(list(held["answer"]))) for name, guess in guesses.items()}


def spearman(first: np.ndarray, second: np.ndarray, given: np.ndarray | None = None) -> float:
    """The rank correlation, perhaps with a third variable partialled out. NaN where either is constant."""
    ranks = rankdata([first, second], axis=1).T
    known = np.column_stack([np.ones(len(first)), *([] if given is None else [rankdata(given)])])
    left = ranks - known @ np.linalg.lstsq(known, ranks, rcond=None)[0]
    sizes = np.linalg.norm(left, axis=0)
    return float(left[:, 0] @ left[:, 1] / sizes.prod()) if sizes.min() > 1e-6 else np.nan


def _halves(table: pd.DataFrame, seed: int) -> list[pd.DataFrame]:
    if table["trajectory"].nunique() < 2:
        raise TooFew("A readout is fitted on some trajectories and scored on others. Add a second trajectory.")
    halves = [table.iloc[rows] for rows in split(list(table["trajectory"]), (1, 1), seed)]
    if (fewest := min(map(len, halves))) < FEWEST_TO_FIT:
        raise TooFew(f"Found {fewest} example(s) in one half of the trajectories, and a readout needs {FEWEST_TO_FIT}.")
    return halves


def _matrix(table: pd.DataFrame, columns: Sequence[str]) -> Float[np.ndarray, "example feature"]:
    return np.column_stack([np.stack(table[name]) for name in columns])
