"""The steps of the search for a handoff, and what they find."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from mechplan.core.edits import patch
from mechplan.core.errors import warn
from mechplan.core.faults import counted
from mechplan.core.groups import groups_of, warn_if_few
from mechplan.core.intervals import Intervals
from mechplan.core.metrics import Metric, logit_diff, prob_diff
from mechplan.core.pairs import Pairs
from mechplan.core.runtime import Runtime
from mechplan.core.sites import resid
from mechplan.core.stats import Estimate
from mechplan.core.store.folder import Folder
from mechplan.engine.run import Run
from mechplan.methods.handoff.heads import (
    ENOUGH,
    Interventions,
    attention_between,
    more_layers,
    random_heads,
    ranked,
    smallest_enough,
)
from mechplan.methods.patching import Align, Head, chosen_layers, split_pairs
from mechplan.methods.task import is_clear
from mechplan.results.result import Result, check_contrast

SPANS = ("source", "target")
SIZEABLE = 0.2  # of the gap, for the source's effect


@dataclass
class Handoff:
    """What a search has found. `figures` holds the heads' tests, on the pairs in `reported`."""

    search: HandoffSearch
    gap: Estimate
    accuracy: Estimate
    verdict: str = "cannot do task"
    source_matters: bool = False
    layer: int | None = None
    heads: list[Head] = field(default_factory=list)
    ranking: str | None = None
    ranked: list[Head] = field(default_factory=list)
    reported: Int[np.ndarray, "pair"] = field(default_factory=lambda: np.zeros(0, dtype=int))
    best_layer: int = 0  # where patching the target does most
    figures: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    curves: dict[str, Estimate] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)

    @property
    def can_do_task(self) -> bool:
        return is_clear(self.gap, self.search.either_sign)

    def peak_layer(self, span: str, pairs: Int[np.ndarray, "pair"] | slice = slice(None)) -> int:
        """Where patching the source, or the target, does most on these pairs."""
        effects = changes(self.results["residual"])[SPANS.index(span)][:, pairs].mean(-1) * np.sign(self.gap.value)
        return int(np.nan_to_num(effects, nan=-np.inf).argmax())

    def shares(self, change: Float[np.ndarray, "*cell pair"]) -> dict[str, Estimate]:
        """A change on the reported pairs, over the target's best ("recovered") and over donor minus base."""
        intervals = Intervals(groups_of([self.search.base.examples[i] for i in self.reported]))
        gap = (self.results["donor"].values - self.results["base"].values).values[self.reported]
        peak = changes(self.results["residual"])[1, self.best_layer, self.reported]
        return {"recovered": intervals.ratio(change, peak), "effects": intervals.ratio(change, gap)}


@dataclass(frozen=True)
class HandoffSearch:
    pairs: Pairs
    base: Run
    donor: Run
    metric: Metric
    align: Align
    seed: int
    folder: Folder = Folder()
    either_sign: bool = False

    @classmethod
    def of(
        cls, model: Any, pairs: Pairs, metric: Metric | None, align: Align, seed: int, runtime: Runtime | None
    ) -> HandoffSearch:
        base, donor = Run.paired(model, pairs, runtime=runtime)
        metric = metric or logit_diff()
        base.edit(patch(resid(0, name), donor, align=align) for name in SPANS).check(*metric.reads)
        if both := [one.where for one in base.examples if set(one.spans["source"]) & set(one.spans["target"])]:
            words = "the source and the target share a token, so patching one patches the other."
            warn(f"{both[0]}: {words}{counted(len(both), len(base))}")
        return cls(pairs, base, donor, metric, align, seed)

    @property
    def edits(self) -> Interventions:
        return Interventions(self.base, self.donor, self.align)

    @property
    def intervals(self) -> Intervals:
        return Intervals(groups_of(self.base.examples), self.seed)

    def on(self, pairs: Pairs) -> HandoffSearch:
        return replace(self, pairs=pairs, base=self.base.on(pairs.base), donor=self.base.on(pairs.donor))

    def subset(self, which: Iterable[int]) -> HandoffSearch:
        which = list(which)
        return replace(self.on(self.pairs[which]), metric=self.metric.subset(which))

    def sweep(
        self, variant: Callable[..., Any], over: Mapping[str, Iterable[Any]], title: str, found: Handoff
    ) -> Result:
        result = self.base.sweep(variant, over, self.metric, title=title, out=self.folder, seed=self.seed)
        return replace(result, donor=found.results["donor"].values.sel(example=result.values.example))

    def run(self, heads: list[Head] | None, head_layers: list[int] | None, force: bool) -> Handoff:
        found = self.try_task()
        if found.can_do_task or force:
            base, donor = (found.results[name].values.values for name in ("base", "donor"))
            check_contrast(base, donor, groups_of(self.base.examples))
            self.find_layer(found)
            self.find_heads(found, heads, head_layers, found.layer)
        return found

    def halves(self) -> list[Int[np.ndarray, "pair"]] | None:
        """The pairs to choose on and those to report on, where there are two distinct ones."""
        return split_pairs(self.base, self.seed)

    def try_task(self) -> Handoff:
        runs = {"base": self.base, "donor": self.donor}
        results = {name: run.measure(self.metric, out=self.folder, seed=self.seed) for name, run in runs.items()}
        base, donor = (result.values.values for result in results.values())
        gap = self.intervals.mean(donor - base)
        own_answers = self.metric.name in (logit_diff().name, prob_diff().name)
        sign = -1 if self.either_sign and gap.value < 0 else 1
        right = ((base < 0) / 2 + (donor > 0) / 2) if own_answers else sign * (donor - base) > 0
        return Handoff(self, gap, self.intervals.rate(right), results=results)

    def find_layer(self, found: Handoff, only: Container[int] | None = None) -> None:
        def variant(name: str, layer: int) -> Any:
            return patch(resid(layer, name), self.donor, align=self.align) if only is None or layer in only else None

        over = {"position": SPANS, "layer": chosen_layers(self.base, None)}
        found.results["residual"] = residual = self.sweep(variant, over, "Patching the residual", found)
        source, target = residual.estimate.at(0), residual.estimate.at(1)
        found.source_matters = bool(source_holds(source, self.intervals).any())
        found.layer = handoff_layer(source, target, self.intervals)
        found.verdict = "no handoff" if found.layer is None else "handoff"

    def find_heads(self, found: Handoff, given: list[Head] | None, layers: list[int] | None, below: int | None) -> None:
        """Test the given heads. With none, and a handoff to look `below`, choose some and test those."""
        if given is not None:
            found.heads, found.ranked, found.reported = given, given, np.arange(len(self.pairs))
            found.best_layer = found.peak_layer("target")
        elif below is not None:
            recovered = self._choose_heads(found, layers or range(below))
            if not layers and recovered < ENOUGH and found.best_layer > below:
                # They are measured against the best layer, whose state the layers between have written to as well.
                self._choose_heads(found, range(found.best_layer))
        if found.ranking:
            warn_if_few(groups_of(self.base.subset(found.reported).examples), "held-out pairs")
        if found.heads:
            self.subset(found.reported).test_heads(found, range(1, len(found.ranked) + 1))

    def _choose_heads(self, found: Handoff, among: Iterable[int]) -> float:
        """The share that the chosen heads recover, on the pairs that chose them."""
        layers = [layer for layer in among if layer in self.base.session.survey.attention_layers]
        if (halves := self.halves()) is None:
            return 0
        choosing = halves[0]
        found.best_layer = found.peak_layer("target", choosing)
        if not layers:
            return 0
        found.reported = halves[1]
        half = self.subset(choosing)
        rankings = half._rank(found, layers)
        sizes = range(1, len(rankings["effect"]) + 1)
        found.results["choice"] = choice = half.sweep(
            lambda name, size: half.edits.simple(rankings[name][:size]),
            {"ranking": list(rankings), "heads": sizes},
            "Choosing heads",
            found,
        )
        peak = changes(found.results["residual"])[1, found.best_layer, choosing].mean()
        recovered = changes(choice).mean(-1) / (peak or np.nan)
        which, size = smallest_enough(recovered)
        found.ranking = list(rankings)[which]
        found.ranked = rankings[found.ranking]
        found.heads = found.ranked[:size]
        return float(recovered[which, size - 1])

    def _rank(self, found: Handoff, layers: list[int]) -> dict[str, list[Head]]:
        axes = {"layer": layers, "head": range(self.base.session.adapter.heads)}
        title = "Patching each head at the target"
        sweep = partial(self.sweep, lambda *one: self.edits.simple([one]), title=title, found=found)
        effects = more_layers(found.results.get("heads"), sweep, axes)
        facts = {**effects.provenance, "metric": "attention", "title": "Attention from the target to the source"}
        facts = {name: fact for name, fact in facts.items() if name not in ("noise_floor", "precision")}  # the metric's
        weights = attention_between(self.base, layers, "target", "source")
        attention = Result.from_arrays(weights, {**axes, "example": effects.values.example.values}, provenance=facts)
        found.results |= {"heads": effects, "attention": attention}
        return {"effect": ranked(effects.effect.values, layers), "attention": ranked(attention.effect.values, layers)}

    def test_heads(self, found: Handoff, sizes: Sequence[int]) -> None:
        """The heads' tests, and the recovery by each number of heads in `sizes`, on this search's pairs."""
        edits, heads, draws = self.edits, found.heads, random_heads(self.base, found.heads, self.seed)
        tests = {name: getattr(edits, name)(heads) for name in ("simple", "two_stage", "strict", "blocked")}
        tests["source"] = edits.source()
        sets = [found.ranked, *draws]
        found.results |= {
            "tests": self.sweep(tests.get, {"test": list(tests)}, "Testing the heads", found),
            "recovery": self.sweep(
                lambda draw, size: edits.simple(sets[draw][:size]) if size <= len(sets[draw]) else None,
                {"draw": range(len(sets)), "heads": sizes},
                "Ranked heads (draw 0) and random heads",
                found,
            ),
            "blocked": self.sweep(
                lambda draw: edits.blocked(draws[draw][: len(heads)]) if len(draws[draw]) >= len(heads) else None,
                {"draw": range(len(draws))},
                "Holding random heads",
                found,
            ),
        }
        _estimate(found, self.intervals)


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


def _estimate(found: Handoff, intervals: Intervals) -> None:
    results = found.results
    tests = dict(zip(results["tests"].values.test.values, changes(results["tests"]), strict=True))
    recovery = changes(results["recovery"])
    curves = {"ranked heads": recovery[0], "random heads": recovery[1:].mean(0)}
    moved = {name: tests[name] for name in ("simple", "two_stage", "strict")}
    moved["random_heads"] = curves["random heads"][list(results["recovery"].values.heads).index(len(found.heads))]
    shares = {name: found.shares(change) for name, change in moved.items()}
    held = {"heads": tests["blocked"], "random_heads": changes(results["blocked"]).mean(0)}
    found.curves = {name: found.shares(curve)["recovered"] for name, curve in curves.items()}
    found.figures = {
        **{kind: {name: share[kind] for name, share in shares.items()} for kind in ("recovered", "effects")},
        "necessity": {name: intervals.ratio(tests["source"] - left, tests["source"]) for name, left in held.items()},
    }
