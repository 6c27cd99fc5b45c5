"""The handoff: swept with a cheap metric, confirmed on sampled lines, and set beside comma heads and MLPs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import mechplan as mp
from mechplan.studies.rhyme import paper
from mechplan.studies.rhyme.paper import Head, named
from mechplan.studies.rhyme.prompts import SPANS, fuses_comma
from mechplan.studies.rhyme.sections import Section, Study, rates
from mechplan.studies.rhyme.settings import Settings
from mechplan.toolkit import Handoff, HandoffReport, HandoffSearch, Sizes, heading, table

MOST_CONFIRMED_LAYERS = 5


def find_layer(swept: Handoff, sampled: Handoff, settings: Settings) -> None:
    """The sampled lines give the verdict, and the cheap metric says where they look. The two may be one."""
    swept.find_layer()
    if sampled is not swept:
        sampled.find_layer(_telling_layers(swept, chooses=settings.heads is None))


def find_heads(swept: Handoff, sampled: Handoff, settings: Settings) -> None:
    swept.find_heads(settings.heads, settings.head_layers, below=sampled.layer)
    if swept.heads and sampled is not swept:
        sampled.confirm_heads(swept)


def _telling_layers(swept: Handoff, chooses: bool) -> set[int]:
    """The source's peak, the target's (on the pairs that will choose the heads), and both sides of the crossing."""
    halves = swept.search.halves() if chooses else None
    peaks = {swept.peak_layer("source"), swept.peak_layer("target", halves[0] if halves else slice(None))}
    return peaks if swept.layer is None else peaks | {swept.layer - 1, swept.layer, swept.layer + 1}


def layers(study: Study) -> Section:
    """The sweep of the word and the newline, and the layers of it that were sampled."""
    swept = study.swept
    search = study.sampled.search
    rate = rates(study.sampled.results["residual"])
    rows = [(i, rate.at((0, i)), rate.at((1, i))) for i in study.layers if np.isfinite(rate.value[0, i])]
    shown = {}
    for name, span in SPANS.items():
        layer = swept.peak_layer(span)
        shown[f"{name}, layer {layer}"] = [mp.patch(mp.resid(layer, span), search.donor, align=search.align)]
    parts = [
        heading("Where the rhyme is"),
        f"The source is line one's last word and the target the newline after it. Metric: {swept.search.metric.name}.",
        *HandoffReport(swept).layer_parts(),
        table(["Donor's rhyme rate, patching layer", "at the word", "at the newline"], rows, console=True),
        study.lines(search, shown, "peaks", folded=False),
    ]
    if swept.layer != study.sampled.layer:
        cheap = "no handoff" if swept.layer is None else f"a handoff at layer {swept.layer}"
        parts.append(
            f"The cheap metric alone would give {cheap}. The verdict follows the sampled lines, which cover only "
            "the layers in this table: --sample-all samples every layer."
        )
    return Section(parts, {"sampled_rate": rate.named(SPANS.values())})


def tests(study: Study, head_layers: Sequence[int] | None) -> Section:
    """The heads' tests. The controls join the sampled handoff's figures."""
    found = study.sampled
    parts = list(HandoffReport(study.swept).choice_parts())
    if not found.heads:
        return Section(parts)
    search = found.search.subset(found.reported)
    chosen = _choose_controls(found, head_layers)
    controls = {
        "comma_heads": search.head_edits(chosen["comma_heads"]),
        "mlps": [mp.patch(mp.mlp_out(layer, "target"), search.donor) for layer in chosen["mlps"]],
    }
    controls = {name: edits for name, edits in controls.items() if edits}
    result = study.sample(search, controls, "Comma heads and MLPs")
    changes = result.values.reindex(edit=list(chosen)).values - np.asarray(result.base)  # NaN with no edit
    for name, change in zip(chosen, changes, strict=True):
        found.add_test(name, change)
    shown = {
        "simple": search.head_edits(found.heads),
        "two-stage": search.head_edits(found.heads, "two_stage"),
        "strict": search.head_edits(found.heads, "strict"),
        "random heads": search.head_edits(search.random_heads(found.heads)),
        **{"MLPs" if name == "mlps" else "comma heads": edits for name, edits in controls.items()},
    }
    parts += [
        *HandoffReport(found).test_parts(chosen_by=study.swept),
        _described(chosen),
        study.lines(search, shown, "heads"),
        *HandoffReport(found).attention_parts(),
    ]
    return Section(parts, facts={"controls": chosen}, results={"head_controls": result})


def _choose_controls(found: Handoff, head_layers: Sequence[int] | None) -> dict[str, Any]:
    """As many other heads that attend most to the comma, and MLPs whose output differs most, as there are heads."""
    halves = found.search.halves() if found.ranking else None
    search = found.search.subset(halves[0]) if halves else found.search
    highest = max((found.layer or 0) - 1, *(layer for layer, _ in found.heads))
    among = list(head_layers or range(highest + 1))
    comma = [] if fuses_comma(search.base) else _comma_heads(search, among, found.heads)
    sites = [mp.mlp_out(layer, "target") for layer in among]
    moved = np.linalg.norm(mp.read_features(search.base, sites) - mp.read_features(search.donor, sites), axis=-1)
    order = np.argsort(-moved.mean(0), kind="stable")
    return {"comma_heads": comma, "mlps": [among[i] for i in order[: len(found.heads)]]}


def _comma_heads(search: HandoffSearch, among: Sequence[int], tested: Sequence[Head]) -> list[Head]:
    with_heads = Sizes.of(search.base.model).attention_layers
    layers = [layer for layer in among if layer in with_heads] or [tested[0][0]]
    weights = search.attention(layers, to="comma").mean(-1)
    scores = {(layers[row], one): weight for (row, one), weight in np.ndenumerate(weights)}
    return sorted((head for head in scores if head not in tested), key=lambda head: -scores[head])[: len(tested)]


def _described(chosen: dict[str, Any]) -> str:
    comma = named(chosen["comma_heads"]) or "none here, where the comma is no token of its own"
    return (
        f"Both tables are from sampled lines. Comma heads are the others that attend most from the newline to the "
        f"comma ({comma}). The MLPs are those whose output at the newline differs most between base and donor "
        f"(layers {', '.join(map(str, chosen['mlps']))}); one that follows the heads may pass on what they wrote."
    )


def beside_paper(study: Study) -> Section:
    """On a model of the paper's shape, its five heads on all pairs, whatever this run has chosen."""
    if not paper.fits(Sizes.of(study.base.model)):
        return Section()
    found = study.sampled
    search = found.search
    edits = {
        "newline_best_layer": [mp.patch(mp.resid(study.swept.peak_layer("target"), "target"), search.donor)],
        "simple": search.head_edits(paper.HEADS),
        "two_stage": search.head_edits(paper.HEADS, "two_stage"),
        "random_heads": search.head_edits(search.random_heads(paper.HEADS)),
    }
    labelled = dict(zip(paper.RATES, edits.values(), strict=True))
    result = study.sample(search, labelled, "The paper's heads")
    shared = [head for head in found.heads if head in paper.HEADS]
    parts = [*_paper_parts(found, rates(result).named(labelled), shared), study.lines(search, labelled, "paper")]
    facts = {"paper_heads": {"heads": paper.HEADS, "also_chosen": shared if found.ranking else None}}
    return Section(parts, {"paper_heads": rates(result).named(edits)}, facts, {"paper_heads": result})


def _paper_parts(found: Handoff, ours: dict[str, Any], shared: list[Head]) -> Iterator[Any]:
    yield heading("The paper's five heads in this model")
    words = f"This model has the shape of {paper.MODEL}, whose heads are {named(paper.HEADS)}."
    if found.ranking:
        words += f" This run chose {named(found.heads)}, of which {len(shared)} are among them."
    yield words
    rows = [(name, ours[name], rate) for name, rate in paper.RATES.items()]
    yield table(["Donor's rhyme rate", "this run", f"the paper ({paper.MODEL})"], rows, console=True)
