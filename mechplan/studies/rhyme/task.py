"""Whether the model rhymes at all. This comes before any sweep."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import mechplan as mp
from mechplan.studies.rhyme import judge
from mechplan.studies.rhyme.couplets import Couplet
from mechplan.studies.rhyme.sections import Section
from mechplan.toolkit import Analysis, Intervals, heading, table

PIECE_PAIRS = 16
LISTED_PAIRS = 60
LABELS = ("rhymes with line one", "doesn't rhyme", "repeats the word", "ends in an unknown word", "is unfinished")


def measure(work: Analysis, base: mp.Run, couplets: Sequence[Couplet], sampling: mp.Sampling) -> Section:
    write = partial(_sampled, sampling)
    check = partial(_first_lines_again, sampling)
    found = work.map("unedited", write, base, size=PIECE_PAIRS, label="Sampling line two", check=check)
    shares = Intervals(base.groups).rate(found["shares"].T)
    outcomes = shares.named(judge.OUTCOMES)
    donor = shares.at(-1)
    rows = [*zip(LABELS, outcomes.values(), strict=True), ("rhymes with the donor's word", donor)]
    listed = [(c.id, c.line, c.donor, c.opening + x, c.lead) for c, x in zip(couplets, found["first"], strict=True)]
    header = ["Pair", "Line one", "Donor", "Line two, first sample", "Lead for the cheap metric"]
    parts = [
        heading("Does the model rhyme?"),
        f"{sampling.samples} samples of line two for each of {len(base)} pairs, at temperature {sampling.temperature}.",
        table(["Unedited, line two", "share [95% interval]"], rows, console=True),
        table(header, listed[:LISTED_PAIRS], fold=f"The couplets: {min(LISTED_PAIRS, len(base))} of {len(base)}"),
    ]
    return Section(parts, {"rhyme_rate": outcomes["rhyme"], "donor_rhyme_rate": donor, "outcomes": outcomes})


def _first_lines_again(sampling: mp.Sampling, run: mp.Run, saved: Mapping[str, Any]) -> Iterator[Any]:
    for pair, first in enumerate(saved["first"]):
        ((line,),) = run.subset([pair]).generate(replace(sampling, samples=1))
        yield {"line": first}, {"line": str(line)}


def _sampled(sampling: mp.Sampling, run: mp.Run) -> dict[str, Any]:
    """For each pair, the share of each outcome and then of the donor's rhyme."""
    written = run.generate(sampling)
    counts = []
    for example, lines in zip(run.examples, written, strict=True):
        own = [judge.outcome(line, example.columns["base_word"]) for line in lines]
        donor = [judge.outcome(line, example.columns["donor_word"]) for line in lines]
        counts.append([*map(own.count, judge.OUTCOMES), donor.count("rhyme")])
    return {"shares": np.array(counts) / sampling.samples, "first": [str(lines[0]) for lines in written]}
