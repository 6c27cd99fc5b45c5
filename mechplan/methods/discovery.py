"""The smallest circuit that does what the whole model does on some pairs.

1. Check that the model can do the task.
2. On half of the pairs, score every edge, and keep the fewest of the strongest that are faithful enough.
3. On the other half, run that circuit beside random ones, and patch its strongest heads exactly.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float

from mechplan.core.edges import Circuit, EdgeGraph
from mechplan.core.edits import patch
from mechplan.core.errors import InputError, brief, warn
from mechplan.core.groups import groups_of, warn_if_few
from mechplan.core.intervals import Intervals
from mechplan.core.metrics import Metric, kl, takes_either_sign
from mechplan.core.pairs import Pairs
from mechplan.core.report import Report
from mechplan.core.result import SMALLEST_GAP, Result
from mechplan.core.runtime import Runtime
from mechplan.core.sites import Source, head
from mechplan.core.stats import Estimate
from mechplan.core.store.files import write_json
from mechplan.core.store.folder import Out
from mechplan.core.tokens import how_encoded
from mechplan.engine.run import Run
from mechplan.methods import discovery_report, edges
from mechplan.methods.analysis import analysis
from mechplan.methods.attribution import estimated
from mechplan.methods.estimates import Figures, Paired, checked_steps, picked
from mechplan.methods.patching import Head, head_names, split_pairs
from mechplan.methods.task import is_clear

THRESHOLD = 0.95
CHECKED_HEADS = 26
OTHER_HEADS = 8
RANDOM_DRAWS = 4
CONTROLS = ("random", "shuffled")
LEAST_LEAD = 0.15  # over each control, in faithfulness
RESOLUTION = 0.02  # of the circuit's size
FLAT_AT_BASE = "KL from the base has no gradient at the base, so one step scores every edge 0. Take 2 or more."


def discover_circuit(
    model: Any,
    pairs: Pairs,
    *,
    threshold: float = THRESHOLD,
    steps: int = edges.STEPS,
    metric: Metric | None = None,
    force: bool = False,
    out: Out = None,
    seed: int = 0,
    runtime: Runtime | None = None,
) -> Report:
    """Find the fewest edges whose faithfulness reaches `threshold`, and test them on held-out pairs.

    Faithfulness is (circuit - empty) / (full - empty), where an edge outside the circuit carries the donor's
    value. `steps` is as in `score_edges`. `out` also gets the circuit, as circuit.json. On a `metric` of
    your own, either the base or the donor may score higher.
    """
    if not isinstance(threshold, Real) or not 0 < threshold <= 1:
        raise InputError(f"The threshold is a faithfulness above 0 and at most 1: found {brief(threshold)}.")
    settings = {"threshold": float(threshold), "steps": checked_steps(steps), "seed": seed}
    paired, graph = edges.paired_with_edges(model, pairs, metric, seed, runtime)
    halves = checked_halves(paired.base, seed)
    if steps == 1 and _is_flat_at_base(paired):
        warn(FLAT_AT_BASE)
    settings |= {"metric": paired.metric.name, **how_encoded(paired.base.examples)}  # type: ignore[dict-item]
    with analysis("discover", model, [paired.base, paired.donor, paired.metric], settings, out, runtime) as work:
        paired = replace(paired, folder=work.folder)
        choosing, held_out = (paired.subset(half) for half in halves)
        found = Discovery(graph, paired, choosing, held_out, threshold, steps, _gap(paired))
        if found.can_do_task or force:
            _choose(found)
            _test(found)
            _check_heads(found)
        if work.folder.path is not None and work.owns_folder and found.results:
            write_json(work.folder.path / "circuit.json", discovery_report.circuit_record(found))
        work.session.executors |= paired.base.session.executors
        summary, parts = {**discovery_report.summary(found), "forced": force}, discovery_report.parts(found)
        title = f"A circuit in {work.model_name}"
        return work.report(title, discovery_report.finding(found), summary, parts, found.results)


@dataclass
class Discovery:
    """What has been found so far. `scores` are from the pairs in `choosing`, and `figures` from those held out."""

    graph: EdgeGraph
    everyone: Paired
    choosing: Paired
    held_out: Paired
    threshold: float
    steps: int
    gap: Estimate
    verdict: str = "cannot do task"
    scores: Float[np.ndarray, "edge"] = field(default_factory=lambda: np.zeros(0))
    ranking: Circuit = field(default_factory=lambda: np.arange(0))  # every edge, strongest first
    taken: int = 0  # how many of the strongest edges the circuit was pruned from
    circuit: Circuit = field(default_factory=lambda: np.arange(0))
    heads: list[Head] = field(default_factory=list)
    mlps: list[int] = field(default_factory=list)
    checked: int = 0  # of the heads; the rest of the exactly patched ones are controls
    chosen_faithfulness: float = np.nan
    figures: dict[str, Estimate] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)

    @property
    def either_sign(self) -> bool:
        return takes_either_sign(self.everyone.metric)

    @property
    def can_do_task(self) -> bool:
        return is_clear(self.gap, self.either_sign)

    def strongest(self, count: int) -> Circuit:
        return self.graph.pruned(self.ranking[:count])

    def ends(self, half: Paired) -> Figures:
        """The empty circuit's scores, and the full one's."""
        return edges.run_circuits(half, self.graph, [np.arange(0), np.arange(len(self.graph))])


def checked_halves(base: Run, seed: int) -> list[np.ndarray]:
    if (halves := split_pairs(base, seed)) is None:
        raise InputError(
            "Found one distinct pair or group. A circuit is chosen on some and tested on others: add more."
        )
    warn_if_few(groups_of(base.subset(halves[1]).examples), "held-out pairs")
    return halves


def _is_flat_at_base(paired: Paired) -> bool:
    if paired.metric.fn is not kl(paired.base).fn or not isinstance(reference := paired.metric.reads[-1], Source):
        return False
    tokens = [[example.tokens for example in run.examples] for run in (paired.base, reference.run)]
    return tokens[0] == tokens[1] and not reference.run.placed


def _gap(paired: Paired) -> Estimate:
    base, donor = (run.measure(paired.metric, out=paired.folder).values.values for run in (paired.base, paired.donor))
    return paired.intervals.mean(donor - base)


def _choose(found: Discovery) -> None:
    graph, half = found.graph, found.choosing
    pieces = edges.estimates(half, graph, found.steps)
    empty, full = found.ends(half)
    if not abs(gap := (empty - full).mean()) >= SMALLEST_GAP:
        raise InputError(
            f"On the half that chooses, the base scores {full.mean():.6g} and the donor {empty.mean():.6g}, "
            "so faithfulness is undefined. Check the answers and the metric."
        )
    found.scores = sum(piece[:, edges.ENDS :].sum(0, dtype=float) for piece in pieces) / len(empty) / gap
    found.ranking = np.argsort(-np.abs(found.scores), kind="stable")

    def faithfulness(counts: Sequence[int]) -> Float[np.ndarray, "count"]:
        scores = edges.run_circuits(half, graph, [found.strongest(count) for count in counts], "Choosing")
        return (empty - scores).mean(1) / gap

    found.taken, found.chosen_faithfulness = fewest(faithfulness, len(graph), found.threshold)
    found.circuit = found.strongest(found.taken)
    senders = _ranked_senders(graph, found.circuit, found.scores)
    found.heads = [(int(layer), int(one)) for layer, _, one in (name.partition(".") for name in senders) if one]
    found.mlps = [int(name.removeprefix("mlp ")) for name in senders if name.startswith("mlp ")]
    names = [" -> ".join(graph.names(edge)) for edge in found.circuit]
    title = f"The circuit's edges, estimated by {edges.method_name(found.steps)}"
    changes = picked(pieces, edges.ENDS + found.circuit)
    found.results["edges"] = half.result(changes, {"edge": names}, picked(pieces, slice(edges.ENDS)), title=title)


def fewest(
    value: Callable[[Sequence[int]], Sequence[float] | np.ndarray], total: int, threshold: float
) -> tuple[int, float]:
    """The first doubling whose value reaches the threshold, narrowed to `RESOLUTION`. `total` has the value 1."""
    low, high, best, doublings = 0, total, 1.0, _doublings(total)[:-1]
    while high - low > max(1, RESOLUTION * low):
        quarters = sorted({low + (high - low) * k // 4 for k in (1, 2, 3)} - {low})
        tried = [count for count in doublings if low < count < high][: edges.PIECE_CIRCUITS] or quarters
        for count, reached in zip(tried, value(tried), strict=True):
            if reached >= threshold:
                high, best = count, float(reached)
                break
            low = count
    return high, best


def _doublings(total: int) -> list[int]:
    return [*(2**power for power in range((total - 1).bit_length())), total]


def _ranked_senders(graph: EdgeGraph, circuit: Circuit, scores: Float[np.ndarray, "edge"]) -> list[str]:
    """The circuit's senders, by the total absolute score of the edges that they send along."""
    senders = graph.ends[0][circuit]
    strength = np.bincount(senders, np.abs(scores[circuit]), len(graph.senders))
    return [graph.senders[sender] for sender in sorted(set(senders.tolist()), key=lambda one: (-strength[one], one))]


def _test(found: Discovery) -> None:
    graph, half, random = found.graph, found.held_out, np.random.default_rng(found.held_out.seed)
    ranked = {len(circuit): circuit for circuit in map(found.strongest, [*_doublings(len(graph)), found.taken])}
    sizes = sorted(size for size in ranked if size)
    orders = [random.permutation(len(graph)) for _ in range(RANDOM_DRAWS)]
    curves = [ranked[size] for size in sizes] + [orders[0][:size] for size in sizes]
    controls = [order[: len(found.circuit)] for order in orders] + [
        graph.shuffled(found.circuit, random) for _ in orders
    ]
    empty, full, *scores = edges.run_circuits(
        half, graph, [np.arange(0), ranked[len(graph)], *curves, *controls], "Testing"
    )
    gains, ends = np.array(scores) - empty, np.stack([empty, full])
    on_curves, drawn = gains[: len(curves)].reshape(2, len(sizes), -1), gains[len(curves) :].reshape(2, len(orders), -1)
    tested = {
        "circuit": on_curves[0, sizes.index(len(found.circuit))],
        "random": drawn[0].mean(0),
        "shuffled": drawn[1].mean(0),
    }
    note = "Here the base is the empty circuit and the donor the full one, so the effect is faithfulness."
    axes: dict[str, Sequence[Any]] = {"circuit": ["strongest edges", "random edges"], "edges": sizes}
    found.results["curve"] = half.result(on_curves, axes, ends, title="Faithfulness", note=note)
    found.figures = faithfulness_figures(tested, full - empty, half.intervals)
    found.verdict = "circuit" if beats_controls(found.figures) else "no circuit"


def faithfulness_figures(
    gains: Mapping[str, Float[np.ndarray, "pair"]], whole: Float[np.ndarray, "pair"], intervals: Intervals
) -> dict[str, Estimate]:
    """From what the circuit and its controls add to the empty circuit's scores, and what all edges add."""
    leads = {f"over_{name}": gains["circuit"] - gains[name] for name in CONTROLS}
    return {name: intervals.ratio(gain, whole) for name, gain in {**gains, **leads}.items()}


def beats_controls(figures: Mapping[str, Estimate]) -> bool:
    leads = [figures[f"over_{name}"] for name in CONTROLS]
    return all(lead.low > 0 and lead.value >= LEAST_LEAD for lead in leads)


def _check_heads(found: Discovery) -> None:
    """Exact patching, beside the estimates for the same pairs, for the strongest heads and some outside the circuit."""
    half, strongest = found.held_out, found.heads[:CHECKED_HEADS]
    if not strongest:
        return
    others = [one for one in np.ndindex(found.graph.head_senders.shape) if one not in found.heads]
    drawn = np.random.default_rng(half.seed).permutation(len(others))[:OTHER_HEADS]
    heads = [*strongest, *(others[i] for i in drawn)]
    named = dict(zip(head_names(heads), heads, strict=True))
    exact = half.base.sweep(
        lambda name: patch(head(*named[name]), half.donor),
        {"head": named},
        half.metric,
        title="Patching heads",
        out=half.folder,
        seed=half.seed,
    )
    guess = estimated(half, "all", found.steps)
    found.checked = len(strongest)
    found.results["exact"] = replace(exact, donor=guess.donor)
    found.results["estimates"] = replace(guess, values=guess.values.sel(part=list(named)).rename(part="head"))
