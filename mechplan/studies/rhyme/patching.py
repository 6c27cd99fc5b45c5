"""The residual patched at each position, by layer and in all layers, beside a zero vector and unrelated text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import mechplan as mp
from mechplan.studies.rhyme import verse
from mechplan.studies.rhyme.prompts import OFFSETS, POSITIONS, SPANS, as_pairs, fuses_comma
from mechplan.studies.rhyme.sections import Section, Study, rates
from mechplan.toolkit import Chat, Handoff, HandoffSearch, curves, heading, table

FILLS = {"donor": "the donor", "zero": "zero vector", "unrelated": "unrelated text"}
PLACES = {"word": "source", "comma": "comma", "newline": "target"}


def analyse(study: Study) -> Section:
    fused = fuses_comma(study.base)
    positions = [name for name in POSITIONS if not (fused and name == "comma")]
    swept = _every_position(study, positions)
    sampled = _with_controls(study, [name for name in positions if name in PLACES])
    note = "This tokenizer writes the comma and the newline as one token, which is called the newline here."
    return Section(
        [heading("Patching each position"), *([note] if fused else []), *swept.parts, *sampled.parts],
        {"patching": {**swept.figures, **sampled.figures}},
        {"patching": {"comma_fused": fused, **sampled.facts}},
        swept.results | sampled.results,
    )


def _patched(search: HandoffSearch, position: str, layers: Iterable[int], source: Any) -> list[mp.Edit]:
    return [mp.patch(mp.resid(layer, POSITIONS[position]), source, align=search.align) for layer in layers]


def _every_position(study: Study, positions: list[str]) -> Section:
    """The word's and the newline's layers were swept for the handoff, so only the others' are here."""
    found = _with_offsets(study)
    search = found.search
    others = [name for name in positions if name not in SPANS]
    by_layer = found.sweep(
        search,
        lambda position, layer: _patched(search, position, [layer], search.donor),
        {"position": others, "layer": study.layers},
        "Patching the other positions",
    )
    at_once = found.sweep(
        search,
        lambda position: _patched(search, position, study.layers, search.donor),
        {"position": positions},
        "Patching all layers at once",
    )
    effects = study.swept.results["residual"].estimate.named(SPANS) | by_layer.estimate.named(others)
    title = f"Patching one layer at one position ({search.metric.name})"
    plot = curves(study.layers, effects, title=title, x_title="layer", y_title=by_layer.units)
    figures = {"by_layer": effects, "all_layers": at_once.estimate.named(positions)}
    return Section([plot, at_once], figures, results={"positions": by_layer, "all_layers": at_once})


def _with_offsets(study: Study) -> Handoff:
    """The sweeps' search, on prompts that hold line two's first tokens."""
    if study.swept is not study.sampled:
        return study.swept
    pairs = as_pairs(study.couplets, study.lexicon, lambda one: " ".join(one.lead.split()[: len(OFFSETS)]))
    return Handoff.begin(study.sampled.search.on(pairs))


def _with_controls(study: Study, places: list[str]) -> Section:
    """Always sampled: an edit that only destroys the base's rhyme moves the cheap metric half way to the donor."""
    search = study.sampled.search
    best = {name: study.swept.peak_layer(span) for name, span in SPANS.items()}
    cells: dict[str, tuple[str, str, Iterable[int]]] = {
        **{f"{place}_all_layers": (f"{place}, all layers", place, study.layers) for place in places},
        **{f"{place}_best_layer": (f"{place}, layer {layer}", place, [layer]) for place, layer in best.items()},
    }
    sources = {"donor": search.donor, "zero": 0, "unrelated": _unrelated(study)}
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
        table(["Donor's rhyme rate, patching in", *FILLS.values()], rows, console=True),
        study.lines(search, edits, "patching"),
    ]
    effect = result.estimate.at(len(FILLS) * list(cells).index("newline_all_layers"))
    found = {"donor_rhyme_rate": figures, "newline_effect": effect}
    return Section(parts, found, {"best_layer": best}, {"controls": result})


def _unrelated(study: Study) -> mp.Run:
    """For each prompt, prose of as many tokens, with its spans at the same positions."""
    base = study.base
    chat = Chat(base.model)
    prose = verse.paragraphs()
    rows = []
    for number, example in enumerate(base.examples):
        first = number % len(prose)
        rows.append(chat.encode(" ".join(prose[first:] + prose[:first]))[0][: len(example.tokens)])
    spans = {name: [(x.spans[name][0], x.spans[name][-1] + 1) for x in base.examples] for name in PLACES.values()}
    return base.on(mp.Prompts(rows, spans=spans))
