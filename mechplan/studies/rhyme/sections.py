"""What the analyses share: the study in progress, sampled cells, and a section of the report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import mechplan as mp
from mechplan.studies.rhyme import judge
from mechplan.studies.rhyme.couplets import Couplet
from mechplan.studies.rhyme.prompts import Lexicon
from mechplan.toolkit import Analysis, Estimate, Handoff, HandoffSearch, Intervals, Sizes, table

SHOWN_PAIRS = 2
SHOWN_SAMPLES = 2

Edits = Mapping[str, Sequence[mp.Edit]]


@dataclass
class Section:
    """One analysis: its estimates and other facts for the summary, and its parts of the report."""

    parts: list[Any] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    results: dict[str, mp.Result] = field(default_factory=dict)


@dataclass(frozen=True)
class Study:
    """`swept` is the handoff under the sweeps' metric, and `sampled` under sampled lines. They may be one.

    `unedited` gives each pair's lines, by its id, so that none is sampled twice.
    """

    work: Analysis
    couplets: Sequence[Couplet]
    lexicon: Lexicon
    sampling: mp.Sampling
    swept: Handoff
    sampled: Handoff
    unedited: Callable[[], Mapping[str, Sequence[str]]]

    @property
    def base(self) -> mp.Run:
        return self.sampled.search.base

    @property
    def layers(self) -> range:
        return range(Sizes.of(self.base.model).layers)

    def couplet(self, name: str) -> Couplet:
        return next(couplet for couplet in self.couplets if couplet.id == name)

    def sample(self, search: HandoffSearch, edits: Edits, title: str) -> mp.Result:
        """The donor's rhyme rate under each edit."""
        return self.sampled.sweep(search, edits.get, {"edit": list(edits)}, title)

    def lines(self, search: HandoffSearch, edits: Edits, name: str, folded: bool = True) -> Any:
        """The first samples of the first pairs, before and after each edit. None is picked by its outcome."""
        shown = search.base.examples[:SHOWN_PAIRS]
        runs = [search.base.edit(some).subset(range(len(shown))) for some in edits.values()]
        few = replace(self.sampling, samples=min(SHOWN_SAMPLES, self.sampling.samples))
        (piece,) = self.work.pieces({f"lines-{name}": partial(_judged_lines, runs, few)}, "Lines to show")
        edited = dict(zip(edits, piece["lines"][-len(edits) :], strict=True))  # version 0.1.0 put the unedited first
        rows = []
        for index, example in enumerate(shown):
            couplet = self.couplet(example.id)
            rows.append((f"Pair {couplet.id}", f"{couplet.line}, (donor: {couplet.donor})", ""))
            unedited = _judged_each(self.unedited()[example.id][: few.samples], example)
            for label, lines in {"unedited": unedited, **{name: own[index] for name, own in edited.items()}}.items():
                rows += [("" if i else label, couplet.opening + text, by) for i, (text, by) in enumerate(lines)]
        fold = "Sampled lines, before and after each edit" if folded else ""
        return table(["Edit", "Line two", "Rhymes with"], rows, fold=fold)


def figures_of(sections: Iterable[Section]) -> dict[str, Any]:
    return {name: figure for section in sections for name, figure in section.figures.items()}


def rates(result: mp.Result) -> Estimate:
    """A sampled result's own values, not their change from the base."""
    return Intervals(result.groups).rate(result.values.values)


def _judged_lines(runs: Sequence[mp.Run], sampling: mp.Sampling) -> dict[str, Any]:
    written = mp.Run.generate_each(runs, sampling)
    return {"lines": [list(map(_judged_each, texts, runs[0].examples)) for texts in written]}


def _judged_each(lines: Sequence[str], example: Any) -> list[tuple[str, str]]:
    return [(str(line), _judged(line, example.columns)) for line in lines]


def _judged(line: str, words: Mapping[str, Any]) -> str:
    found = {role: judge.outcome(line, words[f"{role}_word"]) for role in ("donor", "base")}
    named = {"rhyme": "the {}", "repeat": "repeats the {}", "unknown_word": "unknown word", "unfinished": "unfinished"}
    return next((named[kind].format(role) for role, kind in found.items() if kind in named), "neither")
