"""What the analyses share: the study in progress, sampled cells, and a section of the report."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import mechplan as mp
from mechplan import views
from mechplan.core.stats import Estimate
from mechplan.core.store.folder import Piece
from mechplan.methods.analysis import Analysis
from mechplan.methods.handoff.search import Handoff, HandoffSearch
from mechplan.results.cells import intervals_of
from mechplan.studies.rhyme import judge
from mechplan.studies.rhyme.couplets import Couplet
from mechplan.studies.rhyme.prompts import Lexicon

SHOWN_PAIRS, SHOWN_SAMPLES = 2, 2
UNMEASURED = Estimate(float("nan"), float("nan"), float("nan"))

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
    def layers(self) -> range:
        return range(self.swept.results["residual"].values.sizes["layer"])

    def sample(self, search: HandoffSearch, edits: Edits, title: str) -> mp.Result:
        """The donor's rhyme rate under each edit."""
        return search.sweep(edits.get, {"edit": list(edits)}, title, self.sampled)

    def lines(self, search: HandoffSearch, edits: Edits, name: str, folded: bool = True) -> Any:
        """The first samples of the first pairs, before and after each edit. None is picked by its outcome."""
        shown, edits = range(min(SHOWN_PAIRS, len(search.base))), {"unedited": [], **edits}
        runs = [search.base.edit(some).subset(shown) for some in edits.values()]
        few = replace(self.sampling, samples=min(SHOWN_SAMPLES, self.sampling.samples))
        (piece,) = self.work.pieces({f"lines-{name}": partial(_judged_lines, runs, few)}, "Lines to show")
        couplets, rows = {couplet.id: couplet for couplet in self.couplets}, []
        for index in shown:
            couplet = couplets[search.base.examples[index].id]
            rows.append((f"Pair {couplet.id}", f"{couplet.line}, (donor: {couplet.donor})", ""))
            for label, lines in zip(edits, piece["lines"], strict=True):
                rows += [(label * (i == 0), couplet.opening + text, by) for i, (text, by) in enumerate(lines[index])]
        fold = "Sampled lines, before and after each edit" * folded
        return views.table(["Edit", "Line two", "Rhymes with"], rows, fold=fold)


def figures_of(sections: Iterable[Section]) -> dict[str, Any]:
    return {name: figure for section in sections for name, figure in section.figures.items()}


def rates(result: mp.Result) -> Estimate:
    """A sampled result's own values, not their change from the base."""
    return intervals_of(result).rate(result.values.values)


def by_name(names: Iterable[str], estimate: Estimate) -> dict[str, Estimate]:
    return {name: estimate.at(i) for i, name in enumerate(names)}


def _judged_lines(runs: Sequence[mp.Run], sampling: mp.Sampling) -> Piece:
    words = [example.columns for example in runs[0].examples]
    return {
        "lines": [
            [[(str(line), _judged(line, pair)) for line in lines] for lines, pair in zip(texts, words, strict=True)]
            for texts in mp.Run.generate_each(runs, sampling)
        ]
    }


def _judged(line: str, words: Mapping[str, Any]) -> str:
    found = {role: judge.outcome(line, words[f"{role}_word"]) for role in ("donor", "base")}
    named = {"rhyme": "the {}", "repeat": "repeats the {}", "unknown_word": "unknown word", "unfinished": "unfinished"}
    return next((named[kind].format(role) for role, kind in found.items() if kind in named), "neither")
