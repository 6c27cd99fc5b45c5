"""A handoff in words, figures and summary keys."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mechplan import views
from mechplan.core.stats import Estimate, with_intervals
from mechplan.methods.handoff.search import SPANS
from mechplan.methods.handoff.steps import SIZEABLE, Handoff
from mechplan.methods.patching import head_names
from mechplan.methods.prompt_parts import attention_parts, pairs_table
from mechplan.methods.task import MAY_BE_NOISE, first_pair_table, unclear_words
from mechplan.results.cells import noise_words

TESTS = {"simple": "simple", "two_stage": "two-stage", "strict": "strict", "random_heads": "random heads"}


@dataclass(frozen=True)
class HandoffReport:
    """What `find_handoff` says of the `Handoff` that was `found`, whole or in sections, for `Analysis.report`.

    >>> from mechplan.toolkit import Handoff, HandoffReport, HandoffSearch
    >>> told = HandoffReport(Handoff.begin(HandoffSearch.of(model, pairs)))
    >>> told.found.find_layer()
    >>> report = mp.Report("Handoff", told.layer_parts(), finding=told.finding(), summary=told.summary())
    """

    found: Handoff

    def summary(self) -> dict[str, Any]:
        """The dict for summary.json. A value that was not measured is NaN, and "intervals" has the bounds."""
        found = self.found
        curves = self._curves if "residual" in found.results else dict.fromkeys(SPANS, Estimate([], [], []))
        figures = {
            "gap": found.gap,
            "accuracy": found.accuracy,
            "source_effect": curves["source"],
            "target_effect": curves["target"],
            "recovered": dict.fromkeys(TESTS, Estimate()),
            "effects": dict.fromkeys(TESTS, Estimate()),
            "necessity": dict.fromkeys(("heads", "random_heads"), Estimate()),
            **found.figures,
        }
        return {
            "verdict": found.verdict,
            "handoff_layer": found.layer,
            "heads": found.heads,
            "ranking": found.ranking,
            "pairs": len(found.search.pairs),
            "reported_pairs": [found.search.base.examples[i].id for i in found.reported],
            **with_intervals(figures),
        }

    def finding(self) -> str:
        """The verdict and the heads, in a few sentences."""
        found = self.found
        if found.verdict == "cannot do task":
            why = unclear_words(found.gap, found.search.either_sign)
            return f"Cannot do task: {why} (accuracy {found.accuracy}), so nothing was patched."
        doubt = "" if found.can_do_task else MAY_BE_NOISE
        return f"{doubt} {self._layer_finding()} {self.heads_finding()}".strip()

    def _layer_finding(self) -> str:
        layer = self.found.layer
        source, target = self._curves.values()
        if not self.found.source_matters:
            return (
                "No handoff: the source has no clear and sizeable effect to hand off. "
                f"Patching it gives at most {source.at(source.value.argmax())} of the effect."
            )
        if layer is None:
            return (
                "No handoff: the target doesn't clearly take over from the source. "
                f"Patching the target reaches at most {target.at(target.value.argmax())} of the effect, "
                f"against {source.at(source.value.argmax())} at the source.{self._late_words()}"
            )
        return (
            f"Handoff at layer {layer}: the target token now carries information that came from the source. "
            f"Patching the target there gives {target.at(layer)} of the effect, and the source {source.at(layer)}."
        )

    def _late_words(self) -> str:
        """The curves end at the last layer's input, so they can't show a move that its own heads make."""
        source = self._curves["source"]
        if not source.low[-1] >= SIZEABLE:
            return ""
        return (
            f" The source still gives {source.at(-1)} on entering the last layer, whose heads may read it directly. "
            'To see which, patch the heads at the target: patch_heads(model, pairs, position="target").'
        )

    def heads_finding(self) -> str:
        """A sentence on the heads, or "" where there was no handoff and none was given."""
        found = self.found
        if not found.heads:
            none = "No heads were chosen: that takes two distinct pairs and a lower layer with heads."
            return "" if found.layer is None else none
        named = ("Heads " if len(found.heads) > 1 else "Head ") + ", ".join(head_names(found.heads))
        pairs = f"{len(found.reported)} {'held-out pairs' if found.ranking else 'pairs'}"
        recovered = found.figures["recovered"]
        effects = found.figures["effects"]
        if np.isnan(effects["simple"].value):
            return f"{named}: their effect is undefined, since base and donor score the same on these {pairs}."
        if np.isnan(recovered["simple"].low):
            ours, random = effects["simple"], effects["random_heads"]
            return f"{named}: an effect of {ours} on {pairs}, against {random} for random heads."
        ours, random = recovered["simple"], recovered["random_heads"]
        return f"{named}: {ours} recovered on {pairs}, against {random} for random heads."

    def parts(self) -> Iterator[Any]:
        """All the parts of the page, for a `Report`."""
        found = self.found
        search = found.search
        rows = [("donor minus base", found.gap), ("accuracy", found.accuracy)]
        yield views.table([f"The task, {len(search.pairs)} pairs", "value [95% interval]"], rows, console=True)
        if "residual" in found.results:
            yield views.heading("Where the information is")
            yield from self.layer_parts()
            yield from self._last_token_note()
        yield from self.choice_parts()
        if found.heads:
            yield from self.test_parts()
            yield from self.attention_parts()
        yield views.heading("The prompts")
        yield first_pair_table(search.base, search.donor, search.metric)
        yield pairs_table(search.base, search.donor)

    def layer_parts(self) -> Iterator[Any]:
        """The two spans' effects by layer, and how far rounding moves them."""
        residual = self.found.results["residual"]
        yield views.curves(
            residual.values.layer.values,
            self._curves,
            title="Patching the residual at the source and at the target",
            x_title="layer",
            y_title=residual.units,
            mark=None if self.found.layer is None else (self.found.layer, "handoff"),
        )
        if words := noise_words(residual.provenance):
            yield words

    def _last_token_note(self) -> Iterator[str]:
        if all(one.spans["target"][-1] == len(one.tokens) - 1 for one in self.found.search.base.examples):
            yield (
                "The target is the prompt's last token. Where that is also the position that is scored, the "
                "information must reach it somewhere, so what matters is the layer and the heads."
            )

    def choice_parts(self) -> Iterator[Any]:
        """The maps by which heads were chosen, if any were."""
        if "heads" in self.found.results:
            yield views.heading("Which heads")
            yield "These two maps are from the half of the pairs that was used to choose the heads."
            yield self.found.results["heads"]
            yield self.found.results["attention"]

    def test_parts(self, chosen_by: Handoff | None = None) -> Iterator[Any]:
        """The heads' tests. After `confirm_heads`, the curve is that of the search that they were `chosen_by`."""
        found = self.found
        how = f"chosen by {found.ranking} on the other pairs" if found.ranking else "given, not chosen"
        yield views.heading("Do the heads carry it?")
        yield (
            f"Heads {', '.join(head_names(found.heads))}, on {len(found.reported)} pairs. They were {how}. "
            '"Recovered" is their joint effect over that of the target\'s whole residual at layer '
            f"{found.best_layer}, where it is largest."
        )
        yield _recovery_curve(chosen_by or found, f" ({chosen_by.search.metric.name})" if chosen_by else "")
        effects = found.figures["effects"]
        rows = [(_label(name), share, effects[name]) for name, share in found.figures["recovered"].items()]
        yield views.table(["Patching the heads", "recovered", "effect"], rows, console=True)
        held = zip(("the heads", "random heads"), found.figures["necessity"].values(), strict=True)
        yield views.table(["Held at base, source patched", "share of the effect lost"], held, console=True)
        yield (
            "Simple patching takes the heads' outputs from the donor's run. Two-stage patching takes them from the "
            "base with the donor's source in every layer: where the prompts differ only at the source, the two are one "
            "intervention and must agree. Strict patching lets the heads see only the source's keys and values."
        )

    def attention_parts(self) -> Iterator[Any]:
        """The heads' attention on the first pair that they were tested on, in circuitsvis."""
        return attention_parts(self.found.search.base, self.found.heads, int(self.found.reported[0]))

    @property
    def _curves(self) -> dict[str, Estimate]:
        return self.found.results["residual"].estimate.named(SPANS)


def _label(test: str) -> str:
    """A test's name in a table. A study may add controls of its own."""
    return {**TESTS, "mlps": "MLPs"}.get(test, test.replace("_", " "))


def _recovery_curve(found: Handoff, note: str) -> Any:
    return views.curves(
        found.results["recovery"].values.heads.values,
        found.curves,
        title=f"Recovery as heads are added{note}",
        x_title="number of heads",
        y_title="recovered",
        controls=["random heads"],
        mark=(len(found.heads), "tested"),
    )
