"""A handoff in words, figures and summary keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from mechplan import views
from mechplan.core.errors import brief
from mechplan.core.sites import pattern
from mechplan.core.stats import Estimate, with_intervals
from mechplan.engine.run import Run
from mechplan.methods.handoff.search import Handoff
from mechplan.methods.patching import Head, head_names
from mechplan.methods.task import MAY_BE_NOISE, first_pair_table, unclear_words
from mechplan.results.cells import noise_words

TESTS = {"simple": "simple", "two_stage": "two-stage", "strict": "strict", "random_heads": "random heads"}
LISTED_PAIRS = 40
DRAWN_TOKENS = 128
_UNMEASURED = Estimate(np.nan, np.nan, np.nan)


def summary(found: Handoff) -> dict[str, Any]:
    """Each figure is a number or null, and `intervals` has its bounds under the same keys."""
    residual = found.results.get("residual")
    curves = [residual.estimate.at(i) if residual else Estimate([], [], []) for i in (0, 1)]
    figures = {
        "gap": found.gap,
        "accuracy": found.accuracy,
        "source_effect": curves[0],
        "target_effect": curves[1],
        "recovered": dict.fromkeys(TESTS, _UNMEASURED),
        "effects": dict.fromkeys(TESTS, _UNMEASURED),
        "necessity": dict.fromkeys(("heads", "random_heads"), _UNMEASURED),
        **found.figures,
    }
    ids = [found.search.base.examples[i].id for i in found.reported]
    facts = {"verdict": found.verdict, "handoff_layer": found.layer, "heads": found.heads, "ranking": found.ranking}
    return {**facts, "pairs": len(found.search.pairs), "reported_pairs": ids, **with_intervals(figures)}


def finding(found: Handoff) -> str:
    if found.verdict == "cannot do task":
        return (
            f"Cannot do task: {unclear_words(found.gap, found.search.either_sign)} "
            f"(accuracy {found.accuracy}), so nothing was patched."
        )
    source, target = (found.results["residual"].estimate.at(i) for i in (0, 1))
    if not found.source_matters:
        words = (
            "No handoff: the source has no clear and sizeable effect to hand off. "
            f"Patching it gives at most {source.at(source.value.argmax())} of the effect."
        )
    elif found.layer is None:
        words = (
            f"No handoff: patching the target reaches at most {target.at(target.value.argmax())} of the effect, "
            f"against {source.at(source.value.argmax())} at the source."
        )
    else:
        words = (
            f"Handoff at layer {found.layer}: patching the target there gives {target.at(found.layer)} of the effect, "
            f"and the source {source.at(found.layer)}."
        )
    doubt = "" if found.can_do_task else MAY_BE_NOISE
    return f"{doubt} {words} {heads_finding(found)}".strip()


def heads_finding(found: Handoff) -> str:
    if not found.heads:
        return "No heads were chosen: that takes two distinct pairs and a lower layer with heads." * (
            found.layer is not None
        )
    named = ("Heads " if len(found.heads) > 1 else "Head ") + ", ".join(head_names(found.heads))
    pairs = f"{len(found.reported)} {'held-out ' * bool(found.ranking)}pairs"
    recovered, effects = found.figures["recovered"], found.figures["effects"]
    if np.isnan(effects["simple"].value):
        return f"{named}: their effect is undefined, since base and donor score the same on these {pairs}."
    if np.isnan(recovered["simple"].low):
        return (
            f"{named}: an effect of {effects['simple']} on {pairs}, against {effects['random_heads']} for random heads."
        )
    return f"{named}: {recovered['simple']} recovered on {pairs}, against {recovered['random_heads']} for random heads."


def parts(found: Handoff) -> Iterator[Any]:
    rows = [("donor minus base", found.gap), ("accuracy", found.accuracy)]
    yield views.table([f"The task, {len(found.search.pairs)} pairs", "value [95% interval]"], rows, console=True)
    if "residual" in found.results:
        yield from _layer_parts(found)
    yield from choice_parts(found)
    if found.heads:
        yield from tested_parts(found, recovery_curve(found))
        yield from attention_parts(found.search.base, found.heads, int(found.reported[0]))
    yield views.heading("The prompts")
    yield first_pair_table(found.search.base, found.search.donor, found.search.metric)
    yield pairs_table(found.search.base, found.search.donor)


def layer_curves(found: Handoff) -> Any:
    residual = found.results["residual"]
    return views.curves(
        residual.values.layer.values,
        {"source": residual.estimate.at(0), "target": residual.estimate.at(1)},
        title="Patching the residual at the source and at the target",
        x_title="layer",
        y_title=residual.units,
        mark=None if found.layer is None else (found.layer, "handoff"),
    )


def _layer_parts(found: Handoff) -> Iterator[Any]:
    yield views.heading("Where the information is")
    yield layer_curves(found)
    if all(one.spans["target"][-1] == len(one.tokens) - 1 for one in found.search.base.examples):
        yield (
            "The target is the prompt's last token. Where that is also the position that is scored, some handoff "
            "must happen: the finding is then its layer and its heads."
        )
    yield from noise_parts(found)


def noise_parts(found: Handoff) -> Iterator[str]:
    if words := noise_words(found.results["residual"].provenance):
        yield words


def label(test: str) -> str:
    """A test's name in a table. A study may add controls of its own."""
    return {**TESTS, "mlps": "MLPs"}.get(test, test.replace("_", " "))


def choice_parts(found: Handoff) -> Iterator[Any]:
    if "heads" in found.results:
        yield views.heading("Which heads")
        yield views.text("These two maps are from the half of the pairs that was used to choose the heads.")
        yield from (found.results["heads"], found.results["attention"])


def recovery_curve(found: Handoff, title: str = "Recovery as heads are added") -> Any:
    return views.curves(
        found.results["recovery"].values.heads.values,
        found.curves,
        title=title,
        x_title="number of heads",
        y_title="recovered",
        controls=["random heads"],
        mark=(len(found.heads), "tested"),
    )


def tested_parts(found: Handoff, curve: Any) -> Iterator[Any]:
    yield views.heading("Do the heads carry it?")
    chosen = (
        f"They were chosen by {found.ranking} on the other pairs." if found.ranking else "They were given, not chosen."
    )
    yield (
        f'Heads {", ".join(head_names(found.heads))}, on {len(found.reported)} pairs. {chosen} "Recovered" is their '
        f"joint effect over that of the target's whole residual at layer {found.best_layer}, where it is largest."
    )
    yield curve
    recovered, effects = found.figures["recovered"], found.figures["effects"]
    rows = [(label(name), recovered[name], effects[name]) for name in recovered]
    yield views.table(["Patching the heads", "recovered", "effect"], rows, console=True)
    held = zip(("the heads", "random heads"), found.figures["necessity"].values(), strict=True)
    yield views.table(["Held at base, source patched", "share of the effect lost"], held, console=True)
    yield (
        "Simple patching takes the heads' outputs from the donor's run. Two-stage patching takes them from the base "
        "with the donor's source in every layer: where the prompts differ only at the source, the two are one "
        "intervention and must agree. Strict patching lets the heads see only the source's keys and values."
    )


def attention_parts(run: Run, heads: Sequence[Head], index: int = 0) -> Iterator[Any]:
    """Some heads' attention on one prompt, in circuitsvis. A long prompt shows its last tokens."""
    example = run.examples[index]
    shown = slice(-DRAWN_TOKENS, None)
    (weights,) = run.on([example.tokens]).stream(*(pattern(layer, one, shown) for layer, one in heads))
    yield views.heading("What the heads attend to")
    yield f"The base prompt of pair {example.id}" + f", its last {DRAWN_TOKENS} tokens" * (
        len(example.tokens) > DRAWN_TOKENS
    )
    stacked = torch.stack([one[:, 0, shown].cpu() for one in weights]).numpy()
    yield views.attention(example.words[shown], stacked, head_names(heads))


def pairs_table(base: Run, donor: Run) -> Any:
    """The pairs that were used, or the first of them, with the tokens that each span covers."""
    rows = []
    for ours, theirs in list(zip(base.examples, donor.examples, strict=True))[:LISTED_PAIRS]:
        spans = [
            "".join(one.words[p] for p in one.spans[name])
            for one, name in ((ours, "source"), (theirs, "source"), (ours, "target"))
        ]
        entries = [ours.columns[name] for name in ("base_answer", "donor_answer") if name in ours.columns]
        answers = " / ".join(entry if isinstance(entry, str) else brief(entry) for entry in entries)
        texts = [one.text or "".join(one.words) for one in (ours, theirs)]
        rows.append((ours.id, *texts, f"{spans[0]!r} / {spans[1]!r}", repr(spans[2]), answers))
    header = ["pair", "base", "donor", "source", "target", "answers"]
    return views.table(header, rows, fold=f"{len(rows)} of {len(base)} pairs")
