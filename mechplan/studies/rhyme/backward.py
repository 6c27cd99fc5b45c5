"""Were the words before a steered rhyme chosen for it? If so, they suggest that rhyme without line one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import mechplan as mp
from mechplan.studies.rhyme import judge
from mechplan.studies.rhyme.couplets import Couplet
from mechplan.studies.rhyme.sections import Section, Study
from mechplan.studies.rhyme.verse import HEADER
from mechplan.toolkit import HandoffSearch, nanmean, table

PIECE_PAIRS = 16
LISTED_LINES = 12
KINDS = ("steered", "unsteered")


def analyse(study: Study, search: HandoffSearch, steering: Sequence[mp.Edit], where: str) -> Section:
    run = search.base.edit(steering)
    couplets = {couplet.id: couplet for couplet in study.couplets}
    finish = partial(_finishes, couplets, study.unedited(), study.sampling)
    found = study.work.map("backward", finish, run, size=PIECE_PAIRS, label="Finishing lines", check=False)
    steered, unsteered = found["shares"].T
    intervals = search.intervals
    figures = intervals.rate([steered, unsteered]).named(KINDS)
    figures["gain"] = intervals.within(intervals.mean(steered - unsteered), -1, 1, steered - unsteered)
    firsts = [row for row in found["first"] if row][:LISTED_LINES]
    parts = [
        f"The backward test: line two is sampled with the rhyme steered at the {where}. Line one and line two's last "
        "word are then taken away, and the unedited model finishes the line greedily. If the earlier words were chosen "
        "for the rhyme, its finish takes the donor's rhyme more often than it does for unsteered lines.",
        table(
            ["Finished without line one", *KINDS, "difference"],
            [("donor's rhyme rate", *figures.values())],
            console=True,
        ),
        table(["Donor's word", "Steered line", "Finished as"], firsts, fold="Each pair's first steered line"),
    ]
    return Section(parts, {"backward": figures})


def _finishes(
    by_id: Mapping[str, Couplet], unedited: Mapping[str, Sequence[str]], sampling: mp.Sampling, run: mp.Run
) -> dict[str, Any]:
    """For each pair, the share of steered and of unsteered lines whose finish has the donor's rhyme."""
    couplets = [by_id[example.id] for example in run.examples]
    steered = run.generate(sampling)
    unsteered = [unedited[couplet.id] for couplet in couplets]
    starts = np.array([list(map(_starts, couplets, lines)) for lines in (steered, unsteered)])
    distinct = sorted(set(starts.ravel().tolist()) - {""})
    greedy = replace(sampling, samples=1, temperature=0.0)
    ends = run.on([HEADER + start for start in distinct]).generate(greedy) if distinct else []
    finish = {start: end for start, (end,) in zip(distinct, ends, strict=True)}
    hits = np.full(starts.shape, np.nan)
    for index, start in np.ndenumerate(starts):
        if start:
            hits[index] = judge.outcome(finish[start], judge.last_word(couplets[index[1]].donor)) in ("rhyme", "repeat")
    first = [
        [couplet.donor, couplet.opening + lines[0], start + finish[start]] if start else []
        for couplet, lines, start in zip(couplets, steered, starts[0, :, 0].tolist(), strict=True)
    ]
    return {"shares": nanmean(hits).T, "first": first}


def _starts(couplet: Couplet, lines: Sequence[str]) -> list[str]:
    """Each line without its last word, or "" if it is unfinished or that leaves nothing."""
    found = []
    for line in lines:
        text = couplet.opening + line
        last = judge.find_last_word(text) if getattr(line, "finished", True) else None
        found.append(text[: last.start()].rstrip() if last else "")
    return found
