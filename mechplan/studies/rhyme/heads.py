"""The handoff on sampled lines, with this study's own controls: comma heads, MLPs and the paper's heads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import mechplan as mp
from mechplan import views
from mechplan.engine.downloads import downloaded
from mechplan.methods.handoff import report as handoff_report
from mechplan.methods.handoff.heads import attention_between, random_heads
from mechplan.methods.handoff.search import Handoff, HandoffSearch, changes
from mechplan.methods.patching import Head, head_names
from mechplan.studies.rhyme import paper
from mechplan.studies.rhyme.prompts import fuses_comma
from mechplan.studies.rhyme.sections import UNMEASURED, Section, Study, by_name, rates
from mechplan.toolkit import Sizes


def layers(study: Study) -> Section:
    """The sweep of the word and the newline, and the layers of it that were sampled."""
    swept, sampled = study.swept, study.sampled
    rate = rates(sampled.results["residual"])
    rows = [(i, rate.at((0, i)), rate.at((1, i))) for i in study.layers if np.isfinite(rate.value[0, i])]
    shown = {
        f"{name}, layer {layer}": [mp.patch(mp.resid(layer, span), sampled.search.donor, align=sampled.search.align)]
        for name, span in (("word", "source"), ("newline", "target"))
        for layer in [swept.peak_layer(span)]
    }
    parts = [
        views.heading("Where the rhyme is"),
        f"The source is line one's last word and the target the newline after it. Metric: {swept.search.metric.name}.",
        handoff_report.layer_curves(swept),
        views.table(["Donor's rhyme rate, patching layer", "at the word", "at the newline"], rows, console=True),
        study.lines(sampled.search, shown, "peaks", folded=False),
        *handoff_report.noise_parts(swept),
    ]
    if swept.layer != sampled.layer:
        cheap = "no handoff" if swept.layer is None else f"a handoff at layer {swept.layer}"
        parts.append(
            f"The cheap metric alone would give {cheap}. The verdict follows the sampled lines, which cover only "
            "the layers in this table: --sample-all samples every layer."
        )
    return Section(parts, {"sampled_rate": by_name(("source", "target"), rate)})


def tests(study: Study, head_layers: Sequence[int] | None) -> Section:
    """The heads' tests. The controls join the sampled handoff's figures."""
    found, parts = study.sampled, list(handoff_report.choice_parts(study.swept))
    if not found.heads:
        return Section(parts)
    search, facts = found.search.subset(found.reported), _choose_controls(study, head_layers)
    controls = {
        "comma_heads": search.edits.simple(facts["comma_heads"]),
        "mlps": [mp.patch(mp.mlp_out(layer, "target"), search.donor) for layer in facts["mlps"]],
    }
    controls = {name: edits for name, edits in controls.items() if edits}
    result = study.sample(search, controls, "Comma heads and MLPs")
    moved = dict(zip(controls, changes(result), strict=True))
    for kind in ("recovered", "effects"):
        found.figures[kind] |= {
            name: found.shares(moved[name])[kind] if name in moved else UNMEASURED for name in facts
        }
    title = f"Recovery as heads are added ({study.swept.search.metric.name})"
    shown = {label: getattr(search.edits, name)(found.heads) for name, label in list(handoff_report.TESTS.items())[:3]}
    shown["random heads"] = search.edits.simple(
        random_heads(search.base, found.heads, search.seed)[0][: len(found.heads)]
    )
    shown |= {handoff_report.label(name): edits for name, edits in controls.items()}
    parts += [
        *handoff_report.tested_parts(found, handoff_report.recovery_curve(study.swept, title)),
        _described(facts),
        study.lines(search, shown, "heads"),
        *handoff_report.attention_parts(found.search.base, found.heads, int(found.reported[0])),
    ]
    return Section(parts, facts={"controls": facts}, results={"head_controls": result})


def _choose_controls(study: Study, head_layers: Sequence[int] | None) -> dict[str, Any]:
    """As many other heads that attend most to the comma, and MLPs whose output differs most, as there are heads."""
    found, search = study.sampled, study.sampled.search
    halves = search.halves() if found.ranking else None
    search = search.subset(halves[0]) if halves else search
    highest = max((found.layer or 0) - 1, *(layer for layer, _ in found.heads))
    among = list(head_layers or range(highest + 1))
    comma = [] if fuses_comma(search.base.examples[0]) else _comma_heads(search, among, found.heads)
    sites = [mp.mlp_out(layer, "target") for layer in among]
    pairs = zip(search.base.stream(*sites), search.donor.stream(*sites), strict=True)
    distances = ([(a - b).norm() for a, b in zip(*pair, strict=True)] for pair in pairs)
    moved = np.array([*downloaded(distances)], dtype=float).mean(0)
    return {"comma_heads": comma, "mlps": [among[i] for i in np.argsort(-moved, kind="stable")[: len(found.heads)]]}


def _comma_heads(search: HandoffSearch, among: Sequence[int], tested: Sequence[Head]) -> list[Head]:
    with_heads = Sizes.of(search.base.model).attention_layers
    layers = [layer for layer in among if layer in with_heads] or [layer for layer, _ in tested[:1]]
    weights = attention_between(search.base, layers, "target", "comma").mean(-1)
    scores = {(layers[row], one): weight for (row, one), weight in np.ndenumerate(weights)}
    return sorted((head for head in scores if head not in tested), key=lambda head: -scores[head])[: len(tested)]


def _described(facts: dict[str, Any]) -> str:
    comma = ", ".join(head_names(facts["comma_heads"])) or "none here, where the comma is no token of its own"
    return (
        f"Both tables are from sampled lines. Comma heads are the others that attend most from the newline to the "
        f"comma ({comma}). The MLPs are those whose output at the newline differs most between base and donor "
        f"(layers {', '.join(map(str, facts['mlps']))}); one that follows the heads may pass on what they wrote."
    )


def beside_paper(study: Study) -> Section:
    """On a model of the paper's shape, its five heads on all pairs, whatever this run has chosen."""
    found, shape = study.sampled, Sizes.of(study.sampled.search.base.model)
    if not paper.fits(shape.layers, shape.heads):
        return Section()
    search, others = (
        found.search,
        random_heads(found.search.base, paper.HEADS, found.search.seed)[0][: len(paper.HEADS)],
    )
    edits = [
        [mp.patch(mp.resid(study.swept.peak_layer("target"), "target"), search.donor)],
        search.edits.simple(paper.HEADS),
        search.edits.two_stage(paper.HEADS),
        search.edits.simple(others),
    ]
    named = dict(zip(paper.RATES, edits, strict=True))
    result = study.sample(search, named, "The paper's heads")
    ours, shared = by_name(paper.RATES, rates(result)), [head for head in found.heads if head in paper.HEADS]
    keys = ("newline_best_layer", "simple", "two_stage", "random_heads")
    parts = [*_paper_parts(found, ours, shared), study.lines(search, named, "paper")]
    facts = {"paper_heads": {"heads": paper.HEADS, "also_chosen": shared if found.ranking else None}}
    return Section(parts, {"paper_heads": dict(zip(keys, ours.values(), strict=True))}, facts, {"paper_heads": result})


def _paper_parts(found: Handoff, ours: dict[str, Any], shared: list[Head]) -> Iterator[Any]:
    yield views.heading("The paper's five heads in this model")
    words = f"This model has the shape of {paper.MODEL}, whose heads are {', '.join(head_names(paper.HEADS))}."
    if found.ranking:
        words += f" This run chose {', '.join(head_names(found.heads))}, of which {len(shared)} are among them."
    yield words
    rows = [(name, ours[name], rate) for name, rate in paper.RATES.items()]
    yield views.table(["Donor's rhyme rate", "this run", f"the paper ({paper.MODEL})"], rows, console=True)
