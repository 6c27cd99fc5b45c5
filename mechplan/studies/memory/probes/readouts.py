"""One target's readouts on one split, and their figures over all the splits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from mechplan.studies.memory.probes.bundle import head_record
from mechplan.studies.memory.probes.contexts import Context
from mechplan.studies.memory.probes.features import POOLINGS
from mechplan.studies.memory.probes.fitting import Column, Head, Matrix, Split, distil, fit_head, has_both
from mechplan.studies.memory.probes.scores import MEASURES, Paired, Tested, agreement, estimate, sign_flip
from mechplan.toolkit import Estimate, Intervals

SHUFFLES = 10
VOCABULARY = 2000
CONTROLS = ("metadata", "length_and_turn", "tfidf", "bag_of_words", "shuffled")
SHORTER = ("recent", "retrieved", "bank", "distilled")


@dataclass(frozen=True)
class Inputs:
    full: Float[np.ndarray, "pooling layer point width"]
    contexts: Mapping[str, Context]
    metadata: Matrix
    bags: Sequence[Any]
    distillation: float


def fit_split(inputs: Inputs, labels: Column, part: Split, seed: int) -> dict[str, Any]:
    """Every readout's scores on the test points, and the heads for the bundle. Empty if nothing can be fitted."""
    if not has_both(labels[part.train]):
        return {"names": []}
    piece: dict[str, Any] = {"names": []}
    scores = []
    thresholds = []
    for name, head, features in _readouts(inputs, labels, part, seed, piece):
        piece["names"].append(name)
        scores.append(head.scores(features[part.test]))
        thresholds.append(head.threshold)
    return {**piece, "scores": np.array(scores), "thresholds": np.array(thresholds)}


def _readouts(
    inputs: Inputs, labels: Column, part: Split, seed: int, piece: dict[str, Any]
) -> Iterator[tuple[str, Head, Matrix]]:
    final = inputs.full[0, -1]
    teacher = fit_head(final, labels, part)
    piece |= head_record(teacher, "full.")
    yield "full", teacher, final
    yield "mlp", fit_head(final, labels, part, [1.0], "mlp", seed), final
    # From the last token's final state down, so that it wins any tie. Its penalty serves every layer.
    sites = [(pooling, layer) for pooling in range(len(POOLINGS)) for layer in range(inputs.full.shape[1])[::-1]]
    heads = {site: fit_head(inputs.full[site], labels, part, [teacher.penalty]) for site in sites}
    yield from ((f"{POOLINGS[site[0]]} {site[1]}", heads[site], inputs.full[site]) for site in sites)
    chosen = max(sites, key=lambda site: heads[site].validation)
    piece["chosen"] = {"pooling": POOLINGS[chosen[0]], "layer": chosen[1], "l2": teacher.penalty}
    yield "probe", heads[chosen], inputs.full[chosen]
    yield "metadata", fit_head(inputs.metadata, labels, part, [1.0, 10.0, 100.0]), inputs.metadata
    yield "bag_of_words", *_bag_of_words(inputs.bags, labels, part)
    for shuffled in _shuffles(labels, part, seed):
        yield "shuffled", fit_head(inputs.full[chosen], shuffled, part, [teacher.penalty]), inputs.full[chosen]
    yield from ((name, fit_head(one.states, labels, part), one.states) for name, one in inputs.contexts.items())
    if recent := inputs.contexts.get("recent"):
        student = distil(recent.states, labels, part, teacher.scores(final), inputs.distillation)
        piece |= head_record(student, "recent.")
        yield "distilled", student, recent.states


def _bag_of_words(bags: Sequence[Any], labels: Column, part: Split) -> tuple[Head, Matrix]:
    """The control gets its best chance: validation picks how much of the history it sees."""

    def fitted(bag: Any) -> tuple[Head, Matrix]:
        counts = np.asarray(bag[part.train].sum(0)).ravel()
        common = np.argsort(-counts, kind="stable")[: np.clip((counts > 1).sum(), 1, VOCABULARY)]
        features = bag[:, common].astype(np.uint8).toarray()
        return fit_head(features, labels, part), features

    return max(map(fitted, bags), key=lambda pair: pair[0].validation)


def _shuffles(labels: Column, part: Split, seed: int) -> Iterator[Column]:
    rng = np.random.default_rng([seed, *part.test])  # splits of one size must not share their shuffles
    for _ in range(SHUFFLES):
        shuffled = labels.copy()
        for rows in (part.train, part.validation):
            shuffled[rows] = rng.permutation(labels[rows])
        yield shuffled


@dataclass(frozen=True)
class Measured:
    """`figures[readout][measure]`, and for each pair of readouts the difference in AUROC with its test."""

    figures: Mapping[str, Mapping[str, Estimate]]
    differences: Mapping[tuple[str, str], tuple[Estimate, Paired]]
    splits: int
    agreement: Mapping[str, Mapping[str, Estimate]] = field(default_factory=dict)

    def beaten(self) -> list[str]:
        """The controls that the probe is clearly above."""
        gaps = {control: self.differences.get(("probe", control)) for control in CONTROLS}
        return [control for control, gap in gaps.items() if gap and gap[0].low > 0]

    def auroc(self, name: str) -> Estimate:
        return self.figures[name]["auroc"] if name in self.figures else Estimate()


def measure(
    pieces: Sequence[dict[str, Any]], labels: Column, parts: Sequence[Split], tasks: Sequence[str], seed: int
) -> Measured:
    """A split counts only if both its training and its test points have both classes."""
    usable = [(p, part) for p, part in zip(pieces, parts, strict=True) if p["names"] and has_both(labels[part.test])]
    if not usable:
        return Measured({}, {}, 0)
    tested = [Tested(part.test, labels, p["scores"], p["scores"] >= p["thresholds"][:, None]) for p, part in usable]
    fitted = np.array(usable[0][0]["names"])
    mixes = {name: (fitted == name) / (fitted == name).sum() for name in fitted.tolist()}
    pairs = list(_pairs(list(mixes)))
    contrasts = [mixes[first] - mixes[second] for first, second in pairs]
    weights = np.array([*mixes.values(), *contrasts]).T
    found = estimate(tested, tasks, lambda measures: measures @ weights, seed)
    by_split = np.array([one.measures(np.ones(len(tasks)))[0] for one in tested]) @ weights
    # Where every resample agrees, as for a perfect probe, these allow for a task unlike those that were tested.
    shares, gaps = (Intervals(_tested_tasks(usable, tasks)).within(found, least, 1) for least in (0, -1))
    figures = {name: {what: shares.at((m, i)) for m, what in enumerate(MEASURES)} for i, name in enumerate(mixes)}
    differences = {pair: (gaps.at((0, i)), sign_flip(by_split[:, i])) for i, pair in enumerate(pairs, len(mixes))}
    shorter = [name for name in mixes if name.split()[0] in SHORTER]
    return Measured(
        figures, differences, len(usable), {name: _agreement(usable, name, tasks, seed) for name in shorter}
    )


def _tested_tasks(usable: Sequence[tuple[dict[str, Any], Split]], tasks: Sequence[str]) -> list[str]:
    return [tasks[row] for _, part in usable for row in part.test]


def _agreement(
    usable: Sequence[tuple[dict[str, Any], Split]], name: str, tasks: Sequence[str], seed: int
) -> dict[str, Estimate]:
    """How often a readout decides as Full's does, and how often two with their rates would by chance."""

    def said(piece: dict[str, Any], readout: str) -> np.ndarray:
        index = piece["names"].index(readout)
        return piece["scores"][index] >= piece["thresholds"][index]

    decisions = [(part.test, said(piece, name), said(piece, "full")) for piece, part in usable]
    return agreement(decisions, tasks, seed)


def _pairs(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    yield from (("probe", control) for control in CONTROLS if control in names)
    yield from ((name, "full") for name in names if name.split()[0] in ("mlp", "recent", "retrieved", "bank"))
    if "distilled" in names:
        yield "distilled", "recent"
