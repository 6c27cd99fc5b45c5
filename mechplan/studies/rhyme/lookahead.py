"""The probes' control on ordinary text: how far ahead can a token be read where nothing calls for a plan?"""

from __future__ import annotations

from functools import partial

import numpy as np

import mechplan as mp
from mechplan import views
from mechplan.core.folder import Piece
from mechplan.core.stats import Bootstrap, split
from mechplan.methods.probes import Probe
from mechplan.studies.rhyme import verse
from mechplan.studies.rhyme.sections import Section, Study, by_name

AHEAD = (1, 2, 3, 8)
SHARES = (3, 1)


def analyse(study: Study, layer: int) -> Section:
    run, seed = study.sampled.search.base.on(verse.paragraphs()), study.sampling.seed
    tasks = {f"lookahead-{ahead}": partial(read_ahead, run, layer, ahead, seed) for ahead in AHEAD}
    figures = {}
    for ahead, piece in zip(AHEAD, study.work.pieces(tasks, "Probes on ordinary text"), strict=True):
        scores = [piece["probe"], piece["unigram"], piece["probe"] - piece["unigram"]]
        found = Bootstrap(piece["paragraph"].tolist(), seed).mean(scores)
        figures[str(ahead)] = by_name(("probe", "unigram", "gain"), found)
    parts = [
        f"The control: on {len(run)} paragraphs of ordinary prose, a probe of layer {layer} guesses a later token, "
        "beside the commonest token. It is scored on held-out paragraphs. It should do no better 8 tokens ahead.",
        views.table(["Tokens ahead", "probe", "unigram", "difference"], [(k, *x.values()) for k, x in figures.items()]),
    ]
    return Section(parts, {"ordinary_text": figures}, {"ordinary_text": {"layer": layer}})


def read_ahead(run: mp.Run, layer: int, ahead: int, seed: int) -> Piece:
    """Whether a probe, and the commonest token, guess each held-out token. A first token's state is left out."""
    states = [state[1:-ahead].cpu().numpy() for state in run.read(mp.resid(layer))]
    x, y = np.concatenate(states), np.concatenate([example.tokens[1 + ahead :] for example in run.examples])
    paragraph = np.repeat(np.arange(len(run)), [len(state) for state in states])
    train, test = split(paragraph.tolist(), SHARES, seed)
    guesses = {"probe": Probe.fit(x[train], y[train]).predict(x[test]), "unigram": np.bincount(y[train]).argmax()}
    return {"paragraph": paragraph[test], **{name: (guess == y[test]) * 1.0 for name, guess in guesses.items()}}
