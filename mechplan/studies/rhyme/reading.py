"""With no handoff, line two takes its rhyme from the word itself. These are the heads that read it there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import mechplan as mp
from mechplan.studies.rhyme.paper import Head, named
from mechplan.studies.rhyme.prompts import as_pairs, family_odds
from mechplan.studies.rhyme.sections import Section, Study, rates
from mechplan.toolkit import Estimate, Handoff, HandoffReport, HandoffSearch, Sizes, curves, heading, nanmean, table

MOST_HEADS = 4
MOST_LAYERS = 4
KEYS = ("heads", "random_heads")


def analyse(study: Study, head_layers: list[int] | None) -> Section:
    """A search for handoff heads, whose target is the token before line two's last word."""
    pairs = as_pairs(study.couplets, study.lexicon, lambda one: one.lead, to_the_end=True)
    found = Handoff.begin(replace(study.swept.search.on(pairs), metric=family_odds()))
    layers = head_layers or _where_the_word_fades(study)
    found.find_heads(layers=layers, below=max(layers) + 1, most=MOST_HEADS)
    if not found.heads:
        return Section([], {"reading": dict.fromkeys(KEYS, Estimate())}, {"reading_heads": []})
    search = study.sampled.search.subset(found.reported)
    edits = _shown_the_donor(search, found.heads)
    result = study.sample(search, edits, "The reading heads, on sampled lines")
    moved = result.values.values
    gain = search.intervals.within(search.intervals.mean(moved[0] - moved[1]), -1, 1)
    figures = {
        "heads": found.figures["effects"]["simple"],
        "random_heads": found.figures["effects"]["random_heads"],
        "necessity": found.figures["necessity"],
        "sampled": {**rates(result).named(KEYS), "gain": gain},
    }
    parts = [*_parts(found, figures), study.lines(search, edits, "reading"), *HandoffReport(found).attention_parts()]
    results = {f"reading_{name}": found.results[name] for name in ("heads", "attention", "tests", "recovery")}
    return Section(parts, {"reading": figures}, {"reading_heads": found.heads}, {**results, "reading_sampled": result})


def _where_the_word_fades(study: Study) -> list[int]:
    """On the pairs that choose. A layer that reads the word leaves less for a patch of the word to do after it."""
    choosing, _ = study.swept.search.halves() or (slice(None), None)
    swept = study.swept.results["residual"]
    changes = swept.values.sel(position="source").values - np.asarray(swept.base)
    falls = -np.diff(np.nan_to_num(nanmean(changes[:, choosing])), append=0)
    with_heads = Sizes.of(study.base.model).attention_layers
    return sorted(sorted(with_heads, key=lambda layer: -falls[layer])[:MOST_LAYERS])


def _shown_the_donor(search: HandoffSearch, heads: Sequence[Head]) -> dict[str, list[mp.Edit]]:
    """The donor has no outputs for text that is yet to be written, so the heads get its word's keys and values."""
    sizes = Sizes.of(search.base.model)
    chosen = sorted({(layer, head * sizes.kv_heads // sizes.heads) for layer, head in heads})
    others = [(i, one) for i in sizes.attention_layers for one in range(sizes.kv_heads) if (i, one) not in chosen]
    near = [group for group in others if group[0] in dict(chosen)]
    pool = near if len(near) >= len(chosen) else others
    drawn = [pool[i] for i in np.random.default_rng(search.seed).permutation(len(pool))[: len(chosen)]]

    def shown(groups: Sequence[Head]) -> list[mp.Edit]:
        sites = [site(layer, one, "source") for layer, one in groups for site in (mp.key, mp.value)]
        return [mp.patch(site, search.donor, align=search.align) for site in sites]

    return {"the reading heads": shown(chosen), "random heads": shown(drawn)}


def _parts(found: Handoff, figures: dict[str, Any]) -> Iterator[Any]:
    yield heading("Which heads read the rhyme from the word")
    yield (
        f"Heads {named(found.heads)} were chosen by {found.ranking} on half of the pairs, and are tested on the other "
        f"{len(found.reported)}. They are patched at the token before line two's last word, which is the target here."
    )
    yield found.results["heads"]
    yield curves(
        found.results["recovery"].values.heads.values,
        found.curves,
        title=f"Effect as heads are added ({found.search.metric.name})",
        x_title="number of heads",
        y_title="effect",
        controls=["random heads"],
        mark=(len(found.heads), "tested"),
    )
    rows = [
        ("effect on the cheap metric", *map(figures.get, KEYS)),
        ("share of the word's effect lost without them", *map(figures["necessity"].get, KEYS)),
        ("donor's rhyme rate in sampled lines", *map(figures["sampled"].get, KEYS)),
    ]
    yield table(["Reading the rhyme", "these heads", "random heads"], rows, console=True)
    yield (
        "While lines are sampled, the heads see the donor's keys and values at line one's last word. Heads that share "
        "keys and values with them see those too."
    )
