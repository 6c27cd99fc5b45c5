"""Whether the model rhymes at all. This comes before any sweep."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

import mechplan as mp
from mechplan.studies.rhyme import judge
from mechplan.studies.rhyme.couplets import Couplet
from mechplan.studies.rhyme.sections import Section
from mechplan.toolkit import Analysis, Intervals, heading, table

PIECE_PAIRS = 16
LISTED_PAIRS = 60
LABELS = ("rhymes with line one", "doesn't rhyme", "repeats the word", "ends in an unknown word", "is unfinished")


class Unedited(NamedTuple):
    section: Section
    lines: Callable[[], dict[str, list[str]]]  # by the pair's id
    donor_rhyme: Float[np.ndarray, "pair"]


class _Unfinished(str):
    finished = False


def measure(work: Analysis, base: mp.Run, couplets: Sequence[Couplet], sampling: mp.Sampling) -> Unedited:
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
    section = Section(parts, {"rhyme_rate": outcomes["rhyme"], "donor_rhyme_rate": donor, "outcomes": outcomes})

    @cache
    def lines() -> dict[str, list[str]]:
        # Version 0.1.0 kept only the first of each pair's.
        held = found if "lines" in found else work.map("unedited-lines", write, base, size=PIECE_PAIRS, check=False)
        each = [[text if ended else _Unfinished(text) for text, ended in own] for own in held["lines"]]
        return {couplet.id: own for couplet, own in zip(couplets, each, strict=True)}

    return Unedited(section, lines, found["shares"][:, -1])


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
    return {
        "shares": np.array(counts) / sampling.samples,
        "first": [str(lines[0]) for lines in written],
        "lines": [[(str(line), line.finished) for line in lines] for lines in written],
    }
