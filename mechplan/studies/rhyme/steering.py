"""One rhyme family's mean residual minus another's, added once, beside a random vector of the same norm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float

import mechplan as mp
from mechplan.studies.rhyme import backward, verse
from mechplan.studies.rhyme.couplets import Couplet
from mechplan.studies.rhyme.prompts import POSITIONS, Lexicon, row
from mechplan.studies.rhyme.sections import Section, Study, rates
from mechplan.toolkit import curves, heading, table

STRENGTH = 1.5
PLACES = ("word", "newline")
WORDS = 6  # for each family's mean
FRAMES = 3

Vectors = Float[np.ndarray, "pair place layer width"]


def analyse(study: Study) -> Section:
    """Choose a layer for each place on half of the pairs, and sample the other half."""
    halves = study.swept.search.halves()
    if halves is None:
        return Section(["Steering takes two distinct pairs: one to choose the layer, and one to report on."])
    choosing, reported = halves
    vectors = _vectors(study)
    half = study.swept.search.subset(choosing)
    swept = study.swept.sweep(
        half,
        lambda layer, place: _steer(vectors[choosing], place, layer),
        {"layer": study.layers, "position": PLACES},
        "Steering",
    )
    best = np.nan_to_num(swept.effect.values, nan=-np.inf).argmax(0).tolist()
    sites = {place: (place, layer) for place, layer in zip(PLACES, best, strict=True)}
    if study.sampled.layer:  # the output of the layer below is the handoff layer's input
        sites["handoff"] = ("newline", study.sampled.layer - 1)
    section = _sampled(study, reported, vectors[reported], sites)
    effects = {place: swept.estimate.at((slice(None), i)) for i, place in enumerate(PLACES)}
    title = f"Steering after one layer, on {len(choosing)} pairs ({half.metric.name})"
    section.parts[:0] = [
        heading("Steering"),
        f"Each pair's vector is the mean residual of first lines that rhyme with its donor's word, minus that of lines "
        f"that rhyme with its base's. They share no frame or last word with the pair. {STRENGTH} times the vector is "
        f"added once. Layers are chosen on {len(choosing)} pairs, and the table is from the other {len(reported)}.",
        curves(study.layers, effects, title=title, x_title="layer", y_title=swept.units),
    ]
    section.results["steering_sweep"] = swept
    strongest = sites[PLACES[int(np.nan_to_num(swept.effect.values, nan=-np.inf).max(0).argmax())]]
    search = study.sampled.search.subset(reported)
    earlier = backward.analyse(study, search, _steer(vectors[reported], *strongest), _named(strongest))
    section.parts += earlier.parts
    section.figures |= earlier.figures
    return section


def _sampled(study: Study, pairs: np.ndarray, vectors: Vectors, sites: Mapping[str, tuple[str, int]]) -> Section:
    search = study.sampled.search.subset(pairs)
    distinct = list(dict.fromkeys(sites.values()))
    kinds = {"rhyme vector": vectors, "random vector": mp.random_like(vectors, search.seed).numpy()}
    edits = {f"{_named(site)}: {kind}": _steer(x, *site) for site in distinct for kind, x in kinds.items()}
    result = study.sample(search, edits, "Steering, with a control")
    rate = rates(result)
    values = result.values.values
    gains = search.intervals.within(search.intervals.mean(values[0::2] - values[1::2]), -1, 1)
    figures = {
        site: {"rate": rate.at(2 * i), "random": rate.at(2 * i + 1), "gain": gains.at(i)}
        for i, site in enumerate(distinct)
    }
    rows = [(_named(site), *found.values()) for site, found in figures.items()]
    shown = table(["Donor's rhyme rate, steering the", *kinds, "difference"], rows, console=True)
    return Section(
        [shown, study.lines(search, edits, "steering")],
        {"steering": {name: figures[site] for name, site in sites.items()}},
        {"steering": {name: {"position": place, "layer": layer} for name, (place, layer) in sites.items()}},
        {"steering": result},
    )


def _named(site: tuple[str, int]) -> str:
    return f"{site[0]}, after layer {site[1]}"


def _site(place: str, layer: int) -> mp.Site:
    return mp.Site("hook_resid_post", layer, pos=POSITIONS[place][-1])


def _steer(vectors: Vectors, place: str, layer: int) -> list[mp.Edit]:
    return [mp.steer(_site(place, layer), list(torch.tensor(vectors[:, PLACES.index(place), layer])), STRENGTH)]


def _vectors(study: Study) -> Vectors:
    sites = [_site(place, layer) for place in PLACES for layer in study.layers]
    tasks = {}
    for couplet in study.couplets:
        ours, theirs = (study.base.on(mp.Prompts(map(row, lines))) for lines in family_lines(couplet, study.lexicon))
        tasks[f"vector-{couplet.id}"] = partial(_difference, ours, theirs, sites)
    vectors = np.stack([piece["vector"] for piece in study.work.pieces(tasks, "Steering vectors")])
    return rearrange(vectors, "pair (place layer) width -> pair place layer width", place=len(PLACES))


def family_lines(couplet: Couplet, lexicon: Lexicon) -> list[list[Couplet]]:
    """Lines for the base's family and the donor's. Both have the same frames, which then cancel."""
    frames = [f"{frame} " for frame in verse.FRAMES if f"{frame} " != couplet.frame][:FRAMES]
    return [
        [Couplet(f"{frame}{word}", frame, word) for frame in frames for word in _commonest(family)]
        for family in lexicon.families(couplet)
    ]


def _commonest(family: Mapping[str, int]) -> list[str]:
    """Our own nouns, then other words by token id, which mostly follows frequency. Initials come last."""
    return sorted(family, key=lambda word: (word not in verse.WORDS, len(word) < 3, family[word]))[:WORDS]


def _difference(base: mp.Run, donor: mp.Run, sites: Sequence[Any]) -> dict[str, Any]:
    return {"vector": mp.mean_difference(mp.read_features(donor, sites), mp.read_features(base, sites)).numpy()}
