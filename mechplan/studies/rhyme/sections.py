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
from mechplan.toolkit import Analysis, Estimate, Handoff, HandoffSearch, Intervals, table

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
    """`swept` is the handoff under the sweeps' metric, and `sampled` under sampled lines. They may be one."""

    work: Analysis
    couplets: Sequence[Couplet]
    lexicon: Lexicon
    sampling: mp.Sampling
    swept: Handoff
    sampled: Handoff

    @property
    def base(self) -> mp.Run:
        return self.sampled.search.base

    @property
    def layers(self) -> range:
        return range(self.swept.results["residual"].values.sizes["layer"])

    def sample(self, search: HandoffSearch, edits: Edits, title: str) -> mp.Result:
        """The donor's rhyme rate under each edit."""
        variant: Callable[..., Any] = edits.get
        return search.sweep(variant, {"edit": list(edits)}, title, self.sampled.results["donor"])

    def lines(self, search: HandoffSearch, edits: Edits, name: str, folded: bool = True) -> Any:
        """The first samples of the first pairs, before and after each edit. None is picked by its outcome."""
        shown = search.base.examples[:SHOWN_PAIRS]
        edits = {"unedited": [], **edits}
        runs = [search.base.edit(some).subset(range(len(shown))) for some in edits.values()]
        few = replace(self.sampling, samples=min(SHOWN_SAMPLES, self.sampling.samples))
        (piece,) = self.work.pieces({f"lines-{name}": partial(_judged_lines, runs, few)}, "Lines to show")
        couplets = {couplet.id: couplet for couplet in self.couplets}
        rows = []
        for index, example in enumerate(shown):
            couplet = couplets[example.id]
            rows.append((f"Pair {couplet.id}", f"{couplet.line}, (donor: {couplet.donor})", ""))
            for label, lines in zip(edits, piece["lines"], strict=True):
                rows += [("" if i else label, couplet.opening + text, by) for i, (text, by) in enumerate(lines[index])]
        fold = "Sampled lines, before and after each edit" if folded else ""
        return table(["Edit", "Line two", "Rhymes with"], rows, fold=fold)


def figures_of(sections: Iterable[Section]) -> dict[str, Any]:
    return {name: figure for section in sections for name, figure in section.figures.items()}


def rates(result: mp.Result) -> Estimate:
    """A sampled result's own values, not their change from the base."""
    return Intervals(result.groups).rate(result.values.values)


def _judged_lines(runs: Sequence[mp.Run], sampling: mp.Sampling) -> dict[str, Any]:
    def judged(lines: Sequence[str], example: Any) -> list[tuple[str, str]]:
        return [(str(line), _judged(line, example.columns)) for line in lines]

    return {"lines": [list(map(judged, texts, runs[0].examples)) for texts in mp.Run.generate_each(runs, sampling)]}


def _judged(line: str, words: Mapping[str, Any]) -> str:
    found = {role: judge.outcome(line, words[f"{role}_word"]) for role in ("donor", "base")}
    named = {"rhyme": "the {}", "repeat": "repeats the {}", "unknown_word": "unknown word", "unfinished": "unfinished"}
    return next((named[kind].format(role) for role, kind in found.items() if kind in named), "neither")
