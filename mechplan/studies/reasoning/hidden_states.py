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
from sklearn.preprocessing import MultiLabelBinarizer, normalize

from mechplan import InputError
from mechplan.studies.reasoning.commitment import decile
from mechplan.studies.reasoning.traces import Trace
from mechplan.toolkit import Estimate, HeldOutProbe, Intervals

CLUSTERS = 12
COMPONENTS = 100
PERMUTATIONS = 2000
DRAWS = 500
FALSE_DISCOVERY_RATE = 0.05
FEWEST_TO_CLUSTER = 3 * CLUSTERS
FEWEST_TO_FIT = 20
LEAST_ATTENTION = 1e-12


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
                "size": np.maximum(1, np.diff(trace.tokens)),
                "context": np.maximum(1, trace.other_tokens + trace.tokens[1:]),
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
        columns[name] = counts.mean(0) / (event.sum() or np.nan)
        columns[f"{name}_q"] = false_discovery_control(p_values)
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
    """The answer's attention to each token of the newest sentence at switches, and what other cuts lead one to expect.

    Both are geometric means. A long sentence draws more attention in all, and each token of a long context less.
    """
    table = cut_table(traces)
    attention = np.log(np.maximum(table["attention"] / table["size"], LEAST_ATTENTION).to_numpy())
    switch = table["switch"].to_numpy()
    size = np.log(table["size"])
    tenth = decile(table["share"].to_numpy())
    owner = table["trace"].to_numpy()
    known = np.column_stack([np.eye(10)[tenth], table["share"], size, size**2, size**3, np.log(table["context"])])

    def compare(rows: np.ndarray) -> list[float]:
        steady = rows[~switch[rows]]
        switched = rows[switch[rows] & np.isin(tenth[rows], tenth[steady]) & np.isin(owner[rows], owner[steady])]
        if len(steady) < FEWEST_TO_FIT or not len(switched) or np.isnan(attention).any():
            return [np.nan] * 4
        # From each trace's own level, since those that switch more may draw more attention everywhere.
        inputs = _from_own_level(known, owner, steady)
        excess = _from_own_level(attention[:, None], owner, steady)[:, 0]
        excess -= inputs @ np.linalg.lstsq(inputs[steady], excess[steady], rcond=None)[0]
        ours = np.exp(attention[switched].mean())
        ratio = np.exp(np.clip(excess[switched].mean(), -20, 20).round(4))  # finer than that is rounding
        return [ours, ours / ratio, ours - ours / ratio, ratio]

    found = Intervals(list(table["trajectory"]), seed, DRAWS).statistic(compare)
    return found.named(["switch", "matched", "difference", "ratio"])


def _from_own_level(
    values: Float[np.ndarray, "cut column"], owner: Int[np.ndarray, "cut"], rows: np.ndarray
) -> Float[np.ndarray, "cut column"]:
    """Each cut's values, less their mean over those of `rows` that belong to the same trace."""
    traces = owner.max() + 1
    sums = np.column_stack([np.bincount(owner[rows], column, traces) for column in values[rows].T])
    counts = np.maximum(1, np.bincount(owner[rows], minlength=traces))
    return values - (sums / counts[:, None])[owner]


def read_decisiveness(traces: Sequence[Trace], seed: int = 0) -> dict[str, Estimate]:
    """Test whether a probe on the reasoning's last activations can tell how sure the forced answer is.

    That decisiveness is 0 where the options are equally likely, and 1 where one is certain. `traces` come from
    `trace_decisions` with a `layer`, and `seed` splits their trajectories in halves, each of which needs 20 sentences.

    Returns estimates of Spearman's correlation on held-out trajectories. "window" is the probe's. "position" is that of
    a baseline which knows only how far the cut is from the start, and "length" of one that knows the reasoning's length
    as well. "window_minus_length" is the probe's gain over that.

    >>> longer = [one.cut(len(one.text), " Then Sam left. Then Kate left.") for one in decisions]
    >>> list(reasoning.read_decisiveness(reasoning.trace_decisions(agent, longer, layer=1)))
    ['window', 'length', 'position', 'window_minus_length']
    """
    table = cut_table(traces)
    inputs = {
        "window": ["window"],
        "length": ["cut", "tokens", "cuts", "length", "share"],
        "position": ["cut", "tokens"],
    }
    features = {name: np.column_stack([np.stack(table[x]) for x in columns]) for name, columns in inputs.items()}
    truth = table["decisiveness"].to_numpy()
    groups = list(table["trajectory"])
    probes = {name: _held_out(values, truth, groups, seed, "mlp") for name, values in features.items()}
    fitted, held = probes["window"].parts
    if np.ptp(truth[fitted]) == 0:
        raise TooFew("Decisiveness is the same at every cut, so there is nothing to predict.")
    guesses = [probes[name].probe.predict(features[name][held]) for name in inputs]

    def scores(rows: np.ndarray) -> list[float]:
        found = [spearman(guess[rows], truth[held][rows]) for guess in guesses]
        return [*found, found[0] - found[1]]

    estimates = Intervals([groups[row] for row in held], seed, DRAWS).statistic(scores)
    return estimates.named([*inputs, "window_minus_length"])


def read_action(traces: Sequence[Trace], tokens: Sequence[Sequence[int]], seed: int = 0) -> dict[str, Estimate]:
    """A linear probe's accuracy on the answer, from the last window.

    One control is fitted to shuffled answers. The other knows only the `tokens` in each window, which may well say it.
    """
    kept = [
        (x.hidden.window[-1], own, x.decision) for x, own in zip(traces, tokens, strict=True) if x.hidden is not None
    ]
    answers = np.array([decision.answer for _, _, decision in kept])
    groups = [decision.trajectory for _, _, decision in kept]
    probe = _held_out(np.array([window for window, _, _ in kept]), answers, groups, seed, "linear")
    fitted, held = probe.parts
    if not 2 <= len(set(answers[fitted])) <= len(fitted) / 2:
        raise TooFew(
            "The answers to fit are all the same, or nearly all differ. Add decisions that share a few answers."
        )
    bags = MultiLabelBinarizer().fit_transform([own for _, own, _ in kept]).astype(float)
    plain = _held_out(bags, answers, groups, seed, "linear").scores()
    intervals = Intervals([groups[row] for row in held], seed)
    figures = probe.figures()
    return {
        "window": figures["probe"],
        "shuffled": figures["shuffled"],
        "tokens": intervals.rate(plain),
        "window_minus_tokens": intervals.within(intervals.mean(probe.scores() - plain), -1, 1),
    }


def spearman(first: np.ndarray, second: np.ndarray, given: np.ndarray | None = None) -> float:
    """The rank correlation, perhaps with a third variable partialled out. NaN where either is constant."""
    ranks = rankdata([first, second], axis=1).T
    known = np.column_stack([np.ones(len(first)), *([] if given is None else [rankdata(given)])])
    left = ranks - known @ np.linalg.lstsq(known, ranks, rcond=None)[0]
    sizes = np.linalg.norm(left, axis=0)
    return float(left[:, 0] @ left[:, 1] / sizes.prod()) if sizes.min() > 1e-6 else np.nan


def _held_out(features: np.ndarray, labels: np.ndarray, groups: list[str], seed: int, kind: Any) -> HeldOutProbe:
    if len(set(groups)) < 2:
        raise TooFew("A probe is fitted on some trajectories and scored on others. Add a second trajectory.")
    probe = HeldOutProbe(features, labels, groups, shares=(1, 1), kind=kind, seed=seed)
    if (fewest := min(map(len, probe.parts))) < FEWEST_TO_FIT:
        raise TooFew(f"Found {fewest} example(s) in one half of the trajectories, and a probe needs {FEWEST_TO_FIT}.")
    return probe
