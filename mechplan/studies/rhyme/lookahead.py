"""The probes' control on ordinary text: how far ahead can a token be read where nothing calls for a plan?"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import mechplan as mp
from mechplan.studies.rhyme import verse
from mechplan.studies.rhyme.sections import Section, Study
from mechplan.toolkit import HeldOutProbe, Intervals, table

AHEAD = (1, 2, 3, 8)


def analyse(study: Study, layer: int) -> Section:
    run = study.base.on(verse.paragraphs())
    task = partial(read_ahead, run, layer, study.sampling.seed)
    (piece,) = study.work.pieces({"lookahead": task}, "Probes on ordinary text")
    figures = {}
    for ahead in map(str, AHEAD):
        paragraph, probe, unigram = piece[ahead]
        intervals = Intervals(paragraph.tolist())
        figures[ahead] = intervals.rate([probe, unigram]).named(["probe", "unigram"])
        figures[ahead]["gain"] = intervals.within(intervals.mean(probe - unigram), -1, 1)
    parts = [
        f"The control: on {len(run)} paragraphs of ordinary prose, a probe of layer {layer} guesses a later token, "
        "beside the commonest token. It is scored on held-out paragraphs. It should do no better 8 tokens ahead.",
        table(["Tokens ahead", "probe", "unigram", "difference"], [(k, *x.values()) for k, x in figures.items()]),
    ]
    return Section(parts, {"ordinary_text": figures}, {"ordinary_text": {"layer": layer}})


def read_ahead(run: mp.Run, layer: int, seed: int) -> dict[str, Any]:
    """For each distance, each held-out token's paragraph, and whether a probe and the commonest token guess it."""
    states = [state for (state,) in run.download(mp.resid(layer))]
    found = {}
    for ahead in AHEAD:
        x = np.concatenate([state[1:-ahead] for state in states])  # a first token's state is an outlier
        y = np.concatenate([example.tokens[1 + ahead :] for example in run.examples])
        paragraph = np.repeat(np.arange(len(run)), [len(state) - 1 - ahead for state in states])
        held_out = HeldOutProbe(x, y, paragraph.tolist(), seed=seed)
        rows = [paragraph[held_out.parts[-1]], held_out.scores("probe"), held_out.scores("baseline")]
        found[str(ahead)] = np.array(rows, dtype=int)
    return found
