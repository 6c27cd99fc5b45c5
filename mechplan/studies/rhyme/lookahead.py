"""The probes' control on ordinary text: how far ahead can a token be read where nothing calls for a plan?"""

from __future__ import annotations

from functools import partial

import numpy as np

import mechplan as mp
from mechplan import views
from mechplan.core.groups import split
from mechplan.core.intervals import Intervals
from mechplan.core.store.folder import Piece
from mechplan.engine.downloads import downloaded
from mechplan.methods.probes.probe import Probe
from mechplan.studies.rhyme import verse
from mechplan.studies.rhyme.sections import Section, Study, by_name

AHEAD = (1, 2, 3, 8)
SHARES = (3, 1)


def analyse(study: Study, layer: int) -> Section:
    run, seed = study.sampled.search.base.on(verse.paragraphs()), study.sampling.seed
    (piece,) = study.work.pieces({"lookahead": partial(read_ahead, run, layer, seed)}, "Probes on ordinary text")
    figures = {}
    for ahead in map(str, AHEAD):
        paragraph, probe, unigram = piece[ahead]
        intervals = Intervals(paragraph.tolist())
        figures[ahead] = by_name(("probe", "unigram"), intervals.rate([probe, unigram]))
        figures[ahead]["gain"] = intervals.mean(probe - unigram)
    parts = [
        f"The control: on {len(run)} paragraphs of ordinary prose, a probe of layer {layer} guesses a later token, "
        "beside the commonest token. It is scored on held-out paragraphs. It should do no better 8 tokens ahead.",
        views.table(["Tokens ahead", "probe", "unigram", "difference"], [(k, *x.values()) for k, x in figures.items()]),
    ]
    return Section(parts, {"ordinary_text": figures}, {"ordinary_text": {"layer": layer}})


def read_ahead(run: mp.Run, layer: int, seed: int) -> Piece:
    """For each distance, each held-out token's paragraph, and whether a probe and the commonest token guess it."""
    states = [state.numpy().copy() for (state,) in downloaded(run.stream(mp.resid(layer)))]
    found = {}
    for ahead in AHEAD:
        x = np.concatenate([state[1:-ahead] for state in states])  # a first token's state is an outlier
        y = np.concatenate([example.tokens[1 + ahead :] for example in run.examples])
        paragraph = np.repeat(np.arange(len(run)), [len(state) - 1 - ahead for state in states])
        train, test = split(paragraph.tolist(), SHARES, seed)
        guesses = Probe.fit(x[train], y[train]).predict(x[test]), np.bincount(y[train]).argmax()
        found[str(ahead)] = np.stack([paragraph[test], *(guess == y[test] for guess in guesses)])
    return found
