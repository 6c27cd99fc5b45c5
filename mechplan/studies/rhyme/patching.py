"""The residual patched at each position, by layer and in all layers, beside a zero vector and unrelated text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import mechplan as mp
from mechplan import views
from mechplan.methods.handoff.search import SPANS, Handoff, HandoffSearch
from mechplan.studies.rhyme import verse
from mechplan.studies.rhyme.prompts import OFFSETS, POSITIONS, as_pairs, fuses_comma
from mechplan.studies.rhyme.sections import Section, Study, rates

FILLS = {"donor": "the donor", "zero": "zero vector", "unrelated": "unrelated text"}
PLACES = {"word": "source", "comma": "comma", "newline": "target"}


def analyse(study: Study) -> Section:
    fused = fuses_comma(study.sampled.search.base.examples[0])
    positions = [name for name in POSITIONS if not (fused and name == "comma")]
    swept, sampled = _every_position(study, positions), _with_controls(study, [x for x in positions if x in PLACES])
    note = ["This tokenizer writes the comma and the newline as one token, which is called the newline here."] * fused
    return Section(
        [views.heading("Patching each position"), *note, *swept.parts, *sampled.parts],
        {"patching": {**swept.figures, **sampled.figures}},
        {"patching": {"comma_fused": fused, **sampled.facts}},
        swept.results | sampled.results,
    )


def _patched(search: HandoffSearch, position: str, layers: Iterable[int], source: Any) -> list[mp.Edit]:
    return [mp.patch(mp.resid(layer, POSITIONS[position]), source, align=search.align) for layer in layers]


def _every_position(study: Study, positions: list[str]) -> Section:
    """The word's and the newline's layers were swept for the handoff, so only the others' are here."""
    found, others = _with_offsets(study), [name for name in positions if name not in ("word", "newline")]
    search, handoff = found.search, study.swept.results["residual"]
    by_layer = search.sweep(
        lambda position, layer: _patched(search, position, [layer], search.donor),
        {"position": others, "layer": study.layers},
        "Patching the other positions",
        found,
    )
    at_once = search.sweep(
        lambda position: _patched(search, position, study.layers, search.donor),
        {"position": positions},
        "Patching all layers at once",
        found,
    )
    curves = {"word": handoff.estimate.at(0), "newline": handoff.estimate.at(1)}
    curves |= {name: by_layer.estimate.at(i) for i, name in enumerate(others)}
    title = f"Patching one layer at one position ({search.metric.name})"
    plot = views.curves(study.layers, curves, title=title, x_title="layer", y_title=by_layer.units)
    figures = {"by_layer": curves, "all_layers": {name: at_once.estimate.at(i) for i, name in enumerate(positions)}}
    return Section([plot, at_once], figures, results={"positions": by_layer, "all_layers": at_once})


def _with_offsets(study: Study) -> Handoff:
    """The sweeps' search, on prompts that hold line two's first tokens."""
    if study.swept is not study.sampled:
        return study.swept
    pairs = as_pairs(study.couplets, study.lexicon, lambda one: " ".join(one.lead.split()[: len(OFFSETS)]))
    return study.sampled.search.on(pairs).try_task()


def _with_controls(study: Study, places: list[str]) -> Section:
    """Always sampled: an edit that only destroys the base's rhyme moves the cheap metric half way to the donor."""
    search = study.sampled.search
    best = {name: study.swept.peak_layer(span) for name, span in zip(("word", "newline"), SPANS, strict=True)}
    cells: dict[str, tuple[str, str, Iterable[int]]] = {
        **{f"{place}_all_layers": (f"{place}, all layers", place, study.layers) for place in places},
        **{f"{place}_best_layer": (f"{place}, layer {layer}", place, [layer]) for place, layer in best.items()},
    }
    sources = {"donor": search.donor, "zero": 0, "unrelated": _unrelated(search.base)}
    edits = {
        f"{label}: {FILLS[fill]}": _patched(search, place, layers, source)
        for label, place, layers in cells.values()
        for fill, source in sources.items()
    }
    result = study.sample(search, edits, "Patching, with controls")
    rate = rates(result)
    figures = {cell: {x: rate.at(len(FILLS) * i + j) for j, x in enumerate(FILLS)} for i, cell in enumerate(cells)}
    rows = [(cells[cell][0], *row.values()) for cell, row in figures.items()]
    parts = [
        "The share of sampled lines that take the donor's rhyme, by what is patched in. The unrelated text is "
        "ordinary prose, read at the same token position. A single layer is the one where the sweep peaks.",
        views.table(["Donor's rhyme rate, patching in", *FILLS.values()], rows, console=True),
        study.lines(search, edits, "patching"),
    ]
    effect = result.estimate.at(len(FILLS) * list(cells).index("newline_all_layers"))
    found = {"donor_rhyme_rate": figures, "newline_effect": effect}
    return Section(parts, found, {"best_layer": best}, {"controls": result})


def _unrelated(base: mp.Run) -> mp.Run:
    """For each prompt, prose of as many tokens, with its spans at the same positions."""
    prose, encoder, rows = verse.paragraphs(), base.examples[0].encoder, []
    for number, example in enumerate(base.examples):
        first = number % len(prose)
        rows.append(encoder.encode(" ".join(prose[first:] + prose[:first]))[0][: len(example.tokens)])
    spans = {name: [(x.spans[name][0], x.spans[name][-1] + 1) for x in base.examples] for name in PLACES.values()}
    return base.on(mp.Prompts(rows, spans=spans))
