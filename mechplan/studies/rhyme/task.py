"""Whether the model rhymes at all. This comes before any sweep."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import mechplan as mp
from mechplan import views
from mechplan.core.groups import groups_of
from mechplan.core.intervals import Intervals
from mechplan.core.store.folder import Piece
from mechplan.engine.spot_check import Trials
from mechplan.methods.analysis import Analysis
from mechplan.studies.rhyme import judge
from mechplan.studies.rhyme.couplets import Couplet
from mechplan.studies.rhyme.sections import Section, by_name

PIECE_PAIRS = 16
LISTED_PAIRS = 60
LABELS = ("rhymes with line one", "doesn't rhyme", "repeats the word", "ends in an unknown word", "is unfinished")


def measure(work: Analysis, base: mp.Run, couplets: Sequence[Couplet], sampling: mp.Sampling) -> Section:
    blocks = {first: base.subset(slice(first, first + PIECE_PAIRS)) for first in range(0, len(base), PIECE_PAIRS)}
    tasks = {f"unedited-{first}": partial(_sampled, run, sampling) for first, run in blocks.items()}
    pieces = work.pieces(tasks, "Sampling line two", _again)
    shares = Intervals(groups_of(base.examples)).rate(np.concatenate([piece["shares"] for piece in pieces]).T)
    outcomes, donor = by_name(judge.OUTCOMES, shares), shares.at(-1)
    rows = [*zip(LABELS, outcomes.values(), strict=True), ("rhymes with the donor's word", donor)]
    firsts = [line for piece in pieces for line in piece["first"]]
    listed = [(c.id, c.line, c.donor, c.opening + line, c.lead) for c, line in zip(couplets, firsts, strict=True)]
    header = ["Pair", "Line one", "Donor", "Line two, first sample", "Lead for the cheap metric"]
    parts = [
        views.heading("Does the model rhyme?"),
        f"{sampling.samples} samples of line two for each of {len(base)} pairs, at temperature {sampling.temperature}.",
        views.table(["Unedited, line two", "share [95% interval]"], rows, console=True),
        views.table(header, listed[:LISTED_PAIRS], fold=f"The couplets: {min(LISTED_PAIRS, len(base))} of {len(base)}"),
    ]
    return Section(parts, {"rhyme_rate": outcomes["rhyme"], "donor_rhyme_rate": donor, "outcomes": outcomes})


def _again(task: Any, piece: Piece) -> Trials:
    run, sampling = task.args
    for pair, saved in enumerate(piece["first"]):
        ((line,),) = run.subset([pair]).generate(replace(sampling, samples=1))
        yield {"line": saved}, {"line": str(line)}


def _sampled(run: mp.Run, sampling: mp.Sampling) -> Piece:
    """For each pair, the share of each outcome and then of the donor's rhyme."""
    written, shares = run.generate(sampling), []
    for example, lines in zip(run.examples, written, strict=True):
        own, donor = ([judge.outcome(x, example.columns[name]) for x in lines] for name in ("base_word", "donor_word"))
        shares.append([*map(own.count, judge.OUTCOMES), donor.count("rhyme")])
    return {"shares": np.array(shares) / sampling.samples, "first": [str(lines[0]) for lines in written]}
