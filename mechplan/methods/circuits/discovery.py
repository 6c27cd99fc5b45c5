"""The steps of a discovery, and what they find."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from einops import rearrange
from jaxtyping import Float

from mechplan.core.edges import EdgeGraph, Edges
from mechplan.core.edits import patch
from mechplan.core.errors import InputError
from mechplan.core.groups import groups_of, warn_if_few
from mechplan.core.intervals import Intervals
from mechplan.core.metrics import takes_either_sign
from mechplan.core.sites import head
from mechplan.core.stats import Estimate
from mechplan.engine.run import Run
from mechplan.methods.circuits import edges
from mechplan.methods.circuits.attribution import estimated
from mechplan.methods.circuits.paired import Figures, Paired, picked
from mechplan.methods.patching import Head, head_names, split_pairs
from mechplan.methods.task import is_clear
from mechplan.results.result import SMALLEST_GAP, Result

CHECKED_HEADS = 26
OTHER_HEADS = 8
RANDOM_DRAWS = 4
CONTROLS = ("random", "shuffled")
LEAST_LEAD = 0.15  # over each control, in faithfulness
RESOLUTION = 0.02  # of the circuit's size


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
    ranking: Edges = field(default_factory=lambda: np.arange(0))  # every edge, strongest first
    taken: int = 0  # how many of the strongest edges the circuit was pruned from
    circuit: Edges = field(default_factory=lambda: np.arange(0))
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

    def strongest(self, count: int) -> Edges:
        return self.graph.pruned(self.ranking[:count])

    def ends(self, half: Paired) -> Figures:
        """The empty circuit's scores, and the full one's."""
        return edges.run_circuits(half, self.graph, [np.arange(0), np.arange(len(self.graph))])


def checked_halves(base: Run, seed: int, what: str = "A circuit") -> list[np.ndarray]:
    if (halves := split_pairs(base, seed)) is None:
        raise InputError(f"Found one distinct pair or group. {what} is chosen on some and tested on others: add more.")
    warn_if_few(groups_of(base.subset(halves[1]).examples), "held-out pairs")
    return halves


def choose_edges(found: Discovery) -> None:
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


def _ranked_senders(graph: EdgeGraph, circuit: Edges, scores: Float[np.ndarray, "edge"]) -> list[str]:
    """The circuit's senders, by the total absolute score of the edges that they send along."""
    senders = graph.ends[0][circuit]
    strength = np.bincount(senders, np.abs(scores[circuit]), len(graph.senders))
    return [graph.senders[sender] for sender in sorted(set(senders.tolist()), key=lambda one: (-strength[one], one))]


def measure_faithfulness(found: Discovery) -> None:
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
    on_curves = rearrange(gains[: len(curves)], "(kind size) pair -> kind size pair", kind=2)
    drawn = rearrange(gains[len(curves) :], "(control draw) pair -> control draw pair", control=2)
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


def check_heads(found: Discovery) -> None:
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
