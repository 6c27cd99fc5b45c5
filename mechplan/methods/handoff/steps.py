"""The steps of the search for a handoff, and what they find."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Float, Int

from mechplan.core.edits import patch
from mechplan.core.intervals import Intervals
from mechplan.core.metrics import Sampling, logit_diff, prob_diff
from mechplan.core.sites import resid
from mechplan.core.stats import Estimate, divide, nanmean
from mechplan.engine import sweep as sweeps
from mechplan.methods.handoff import heads as choosing
from mechplan.methods.handoff.search import SPANS, WAYS, HandoffSearch
from mechplan.methods.patching import Head, chosen_layers
from mechplan.methods.task import is_clear
from mechplan.results import cells
from mechplan.results.result import Result

SIZEABLE = 0.2  # of the gap, for the source's effect


@dataclass
class Handoff:
    """The steps of `find_handoff`, and what they have found so far. Each step adds to it.

    `begin` takes the `search`, and sets `gap`, the donor's score minus the base's, and the model's `accuracy` on the
    pairs. `find_layer` sets the `verdict`, the handoff's `layer`, and `source_matters`: whether patching the source has
    a clear and sizeable effect in some layer.

    `find_heads` sets `heads`, which are the first of those `ranked` by the `ranking` "effect" or "attention", and
    `best_layer`, where patching the target does most. `reported` has the indices of the pairs that test the heads,
    `figures` those tests, and `curves` the share recovered as heads are added. `results` holds every sweep.

    >>> from mechplan.toolkit import Handoff, HandoffSearch
    >>> found = Handoff.begin(HandoffSearch.of(model, pairs))
    >>> found.find_layer()
    >>> found.find_heads(given=[(2, 0)])
    >>> list(found.figures)
    ['recovered', 'effects', 'necessity']
    """

    MOST_HEADS: ClassVar[int] = choosing.MOST_HEADS
    RANDOM_DRAWS: ClassVar[int] = choosing.RANDOM_DRAWS

    search: HandoffSearch
    gap: Estimate = Estimate()
    accuracy: Estimate = Estimate()
    verdict: str = "cannot do task"
    source_matters: bool = False
    layer: int | None = None
    heads: list[Head] = field(default_factory=list)
    ranking: str | None = None
    ranked: list[Head] = field(default_factory=list)
    reported: Int[np.ndarray, "pair"] = field(default_factory=lambda: np.zeros(0, dtype=int))
    best_layer: int = 0
    figures: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    curves: dict[str, Estimate] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)

    @classmethod
    def begin(cls, search: HandoffSearch, known: Float[np.ndarray, "pair"] | None = None) -> Handoff:
        """A new `Handoff`, with the unedited scores of a `search`. Give the base's scores if they are `known`."""
        results = {
            "base": sweeps.measure(search.base, search.metric, search.out, search.seed, known),
            "donor": search.donor.measure(search.metric, out=search.out, seed=search.seed),
        }
        base = results["base"].values.values
        donor = results["donor"].values.values
        gap = search.intervals.mean(donor - base)
        if search.metric.name in (logit_diff().name, prob_diff().name):
            right: np.ndarray = (base < 0) / 2 + (donor > 0) / 2
        else:
            right = donor < base if search.either_sign and gap.value < 0 else donor > base
        return cls(search, gap, search.intervals.rate(right), results=results)

    @property
    def can_do_task(self) -> bool:
        """Whether the metric clearly tells the donor from the base."""
        return is_clear(self.gap, self.search.either_sign)

    def sweep(
        self, search: HandoffSearch, variant: Callable[..., Any], over: Mapping[str, Iterable[Any]], title: str
    ) -> Result:
        """`Run.sweep`, with its `variant`, `over` and `title`, on this `search` or a subset of it.

        The donor is not scored again, nor is the base where that would mean sampling.
        """
        ids = [example.id for example in search.base.examples]
        base, donor = (self.results[name].values.sel(example=ids) for name in ("base", "donor"))
        known = base.values if any(isinstance(read, Sampling) for read in search.metric.reads) else None
        result = sweeps.sweep(search.base, variant, over, search.metric, None, title, search.out, search.seed, known)
        return replace(result, donor=donor)

    def find_layer(self, only: Container[int] | None = None) -> None:
        """Patch the residual at the source and at the target, in every layer or `only` some, and give the verdict."""
        search = self.search

        def variant(name: str, layer: int) -> Any:
            is_wanted = only is None or layer in only
            return patch(resid(layer, name), search.donor, align=search.align) if is_wanted else None

        over = {"position": SPANS, "layer": chosen_layers(search.base, None)}
        self.results["residual"] = self.sweep(search, variant, over, "Patching the residual")
        source, target = self.results["residual"].estimate.named(SPANS).values()
        self.source_matters = bool(source_holds(source, search.intervals).any())
        self.layer = handoff_layer(source, target, search.intervals)
        self.verdict = "no handoff" if self.layer is None else "handoff"

    def find_heads(
        self,
        given: list[Head] | None = None,
        layers: list[int] | None = None,
        below: int | None = None,
        most: int = choosing.MOST_HEADS,
    ) -> None:
        """Test the `given` heads on all pairs, or else choose at `most` so many on half, and test those on the rest.

        They are chosen among `layers`, or else `below` a handoff's layer. Where `below` is None, none is chosen. What
        they recover is a share of the target's effect at `best_layer`, or without `find_layer`, of the `gap`.
        """
        if given is not None:
            self.heads = self.ranked = given
            self.reported = np.arange(len(self.search.pairs))
            self._find_best_layer(self.reported)
        elif below is not None:
            recovered = self._choose_heads(layers or range(below), most)
            if not layers and recovered < choosing.ENOUGH and self.best_layer > below:
                # They are measured against the best layer, whose state the layers between have written to as well.
                self._choose_heads(range(self.best_layer), most)
        if self.ranking:
            self.search.subset(self.reported).intervals.warn_if_few("held-out pairs")
        if self.heads:
            self._test_heads(range(1, len(self.ranked) + 1))

    def confirm_heads(self, other: Handoff) -> None:
        """Test the heads that an `other` search of the same pairs has found, under this one's metric."""
        self.heads = other.heads
        self.ranked = other.ranked
        self.ranking = other.ranking
        self.reported = other.reported
        self.best_layer = other.best_layer
        if self.heads:
            self._test_heads([len(self.heads)])

    def peak_layer(self, span: str, pairs: Int[np.ndarray, "pair"] | slice = slice(None)) -> int:
        """After `find_layer`: the layer where patching a `span`, "source" or "target", does most on some `pairs`."""
        moves = changes(self.results["residual"])[SPANS.index(span)]
        effects = moves[:, pairs].mean(-1) * np.sign(self.gap.value)
        return int(np.nan_to_num(effects, nan=-np.inf).argmax())

    def add_test(self, name: str, change: Float[np.ndarray, "pair"]) -> None:
        """Add a test of your own to `figures`, under `name`. `change` has the metric's change on each reported pair.

        It goes in "recovered" as a share of the target's effect, and in "effects" as a share of the `gap`.
        """
        for kind, share in self._shares(change).items():
            self.figures.setdefault(kind, {})[name] = share

    def _shares(self, change: Float[np.ndarray, "*cell pair"]) -> dict[str, Estimate]:
        intervals = Intervals(self.search.base.subset(self.reported).groups)
        gap = self._gaps[self.reported]
        return {
            "recovered": self._ratio(intervals, change, self._peak(self.reported)),
            "effects": self._ratio(intervals, change, gap),
        }

    def _ratio(
        self, intervals: Intervals, change: Float[np.ndarray, "*cell pair"], whole: Float[np.ndarray, "pair"]
    ) -> Estimate:
        plain = intervals.ratio(change, whole)
        if not all(cells.holds_shares(self.results[name]) for name in ("base", "donor")):
            return plain
        reach = divide(1, abs(nanmean(whole)))  # a share changes by at most 1
        return cells.where_unanimous(intervals.with_unseen(plain, -reach, reach, change), plain)

    def _peak(self, pairs: Int[np.ndarray, "pair"]) -> Float[np.ndarray, "pair"]:
        if "residual" not in self.results:
            return self._gaps[pairs]
        return changes(self.results["residual"])[SPANS.index("target"), self.best_layer, pairs]

    def _find_best_layer(self, pairs: Int[np.ndarray, "pair"]) -> None:
        if "residual" in self.results:
            self.best_layer = self.peak_layer("target", pairs)

    @property
    def _gaps(self) -> Float[np.ndarray, "pair"]:
        return self.results["donor"].values.values - self.results["base"].values.values

    def _choose_heads(self, among: Iterable[int], most: int) -> float:
        """The share that the chosen heads recover, on the pairs that chose them."""
        layers = [layer for layer in among if layer in self.search.base.session.survey.attention_layers]
        halves = self.search.halves()
        if halves is None:
            return 0
        self._find_best_layer(halves[0])
        if not layers:
            return 0
        self.reported = halves[1]
        half = self.search.subset(halves[0])
        rankings = {name: heads[:most] for name, heads in self._rank(half, layers).items()}
        over = {"ranking": list(rankings), "heads": range(1, len(rankings["effect"]) + 1)}
        choice = self.sweep(half, lambda name, size: half.head_edits(rankings[name][:size]), over, "Choosing heads")
        self.results["choice"] = choice
        recovered = changes(choice).mean(-1) / (self._peak(halves[0]).mean() or np.nan)
        which, size = choosing.smallest_enough(recovered)
        self.ranking = list(rankings)[which]
        self.ranked = rankings[self.ranking]
        self.heads = self.ranked[:size]
        return float(recovered[which, size - 1])

    def _rank(self, half: HandoffSearch, layers: list[int]) -> dict[str, list[Head]]:
        axes = {"layer": layers, "head": range(half.base.session.adapter.heads)}
        sweep = partial(self.sweep, half, lambda *one: half.head_edits([one]), title="Patching each head at the target")
        effects = choosing.more_layers(self.results.get("heads"), sweep, axes)
        of_the_metric = ("noise_floor", "precision")
        facts = {name: fact for name, fact in effects.provenance.items() if name not in of_the_metric}
        facts |= {"metric": "attention", "title": "Attention from the target to the source"}
        labels = {**axes, "example": effects.values.example.values}
        attention = Result.from_arrays(half.attention(layers), labels, provenance=facts)
        self.results |= {"heads": effects, "attention": attention}
        return {
            "effect": choosing.ranked(effects.effect.values, layers),
            "attention": choosing.ranked(attention.effect.values, layers),
        }

    def _test_heads(self, sizes: Sequence[int]) -> None:
        """The heads' tests, and the recovery by each number of heads in `sizes`."""
        search = self.search.subset(self.reported)
        count = len(self.heads)
        draws = choosing.random_heads(search.base, self.heads, search.seed)
        sets = [self.ranked, *draws]

        def first(draw: int, size: int) -> Any:
            return search.head_edits(sets[draw][:size]) if size <= len(sets[draw]) else None

        def held(draw: int) -> Any:
            return search.head_edits(draws[draw][:count], "blocked") if count <= len(draws[draw]) else None

        tests: dict[str, Any] = {way: search.head_edits(self.heads, way) for way in WAYS}
        tests["source"] = search.source_edits()
        by_size = {"draw": range(len(sets)), "heads": sizes}
        self.results["tests"] = self.sweep(search, tests.get, {"test": list(tests)}, "Testing the heads")
        self.results["recovery"] = self.sweep(search, first, by_size, "Ranked heads (draw 0) and random heads")
        self.results["blocked"] = self.sweep(search, held, {"draw": range(len(draws))}, "Holding random heads")
        self._estimate(dict(zip(tests, changes(self.results["tests"]), strict=True)), sizes, search.intervals)

    def _estimate(self, moved: Mapping[str, np.ndarray], sizes: Sequence[int], intervals: Intervals) -> None:
        recovery = changes(self.results["recovery"])
        curves = {"ranked heads": recovery[0], "random heads": recovery[1:].mean(0)}
        self.curves = {name: self._shares(curve)["recovered"] for name, curve in curves.items()}
        for way in ("simple", "two_stage", "strict"):
            self.add_test(way, moved[way])
        self.add_test("random_heads", curves["random heads"][sizes.index(len(self.heads))])
        held = {"heads": moved["blocked"], "random_heads": changes(self.results["blocked"]).mean(0)}
        whole = moved["source"]
        self.figures["necessity"] = {name: self._ratio(intervals, whole - left, whole) for name, left in held.items()}


def source_holds(source: Estimate, intervals: Intervals) -> Bool[np.ndarray, "layer"]:
    """Where the source's effect is sizeable, and clear even though every layer was looked at."""
    return (source.value >= SIZEABLE) & (intervals.among(source).low > 0)


def handoff_layer(source: Estimate, target: Estimate, intervals: Intervals) -> int | None:
    """The first layer at which the target has taken over what the source held in an earlier one."""
    holds = source_holds(source, intervals)
    held_earlier = holds.cumsum() > holds
    taken_over = (target.value > source.value) & (target.value >= np.fmax.reduce(source.value) / 2)
    layers = np.flatnonzero(held_earlier & taken_over & (intervals.among(target).low > 0))
    return int(layers[0]) if len(layers) else None


def changes(result: Result) -> Float[np.ndarray, "*cell pair"]:
    """Each pair's value minus its unedited one."""
    return result.values.values - np.asarray(result.base)
