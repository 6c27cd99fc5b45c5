"""What depends on the examples alone: their tokens, spans and answers, resolved once for all the cells of a request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mechplan.core.metrics import Answers
from mechplan.core.positions import AbsentPosition, Span
from mechplan.core.tokens import Example, Tokens, common_prefix
from mechplan.engine.planning.jobs import NEVER, ByExample, Lines, Terms
from mechplan.engine.planning.ragged import Ragged
from mechplan.engine.session import Session


class Scoring(NamedTuple):
    """Where to read logits, so as to score each example's answers."""

    lines: Lines
    positions: Ragged
    line_of: Int[np.ndarray, "entry"]
    terms: Terms


class _Term(NamedTuple):
    lead: Tokens
    position: int
    token: int
    answer: int
    normalised: bool


class Resolver:
    """Remembers all that it has worked out."""

    def __init__(self, session: Session):
        self.session = session
        self.twins: dict[Tokens, int] = {}
        self._prompts: dict[int, Lines] = {}
        self._positions: dict[tuple[Lines, Span], Ragged] = {}
        self._starts: dict[tuple[Lines, Span], ByExample] = {}
        self._shared: dict[tuple[Lines, Lines], ByExample] = {}
        self._scorings: dict[tuple[Lines, Answers], Scoring] = {}

    def prompts(self, examples: tuple[Example, ...]) -> Lines:
        if id(examples) not in self._prompts:
            self._prompts[id(examples)] = self._lines(examples, [(index, ()) for index in range(len(examples))])
        return self._prompts[id(examples)]

    def _lines(self, examples: tuple[Example, ...], leads: Sequence[tuple[int, Tokens]]) -> Lines:
        owners = np.array([index for index, _ in leads])
        tokens = [examples[index].tokens + lead for index, lead in leads]
        twins = np.array([self.twins.setdefault(line, len(self.twins)) for line in tokens])
        return Lines(examples, owners, tokens, np.array([len(line) for line in tokens]), twins)

    def positions(self, prompts: Lines, span: Span) -> Ragged:
        """An example that lacks a span marked `if_present` has none."""
        if (prompts, span) not in self._positions:
            self._positions[prompts, span] = Ragged.of([_positions(example, span) for example in prompts.examples])
        return self._positions[prompts, span]

    def starts(self, prompts: Lines, span: Span) -> ByExample:
        """Where an open span begins, in the prompt or past it. NEVER, where it is marked `if_present` and absent."""
        if (prompts, span) not in self._starts:
            self._starts[prompts, span] = np.array([_start(example, span) for example in prompts.examples])
        return self._starts[prompts, span]

    def shared(self, ours: Lines, theirs: Lines) -> ByExample:
        """How many tokens each of our prompts shares with theirs. One of theirs may serve all."""
        if ours is theirs:
            return ours.lengths
        if (ours, theirs) not in self._shared:
            others = list(theirs.tokens) * (len(ours.tokens) // len(theirs.tokens))
            self._shared[ours, theirs] = np.array(list(map(common_prefix, ours.tokens, others)))
        return self._shared[ours, theirs]

    def scoring(self, prompts: Lines, what: Answers) -> Scoring:
        if (prompts, what) not in self._scorings:
            self._scorings[prompts, what] = self._scoring(prompts, what)
        return self._scorings[prompts, what]

    def _scoring(self, prompts: Lines, what: Answers) -> Scoring:
        rows = [list(self._terms(example, what)) for example in prompts.examples]
        leads: dict[tuple[int, Tokens], int] = {}
        line_of = [leads.setdefault((index, term.lead), len(leads)) for index, row in enumerate(rows) for term in row]
        lines = self._lines(prompts.examples, list(leads)) if any(lead for _, lead in leads) else prompts
        positions = Ragged.of([[term.position for term in row] for row in rows])
        columns = zip(*((term.token, term.answer, term.normalised) for row in rows for term in row), strict=True)
        return Scoring(lines, positions, np.array(line_of), Terms(*map(np.array, columns)))

    def _terms(self, example: Example, what: Answers) -> Iterator[_Term]:
        options = [answer for name in what.columns for answer in example.answers(name)]
        self.session.check_answers(options, example.where)
        leads = sorted({option[:-1] for option in options}, key=lambda lead: (-len(lead), lead))
        self.session.check_length(example, len(leads[0]))
        # Answers that part only at their last token have the same normaliser, and all before it cancels.
        cancels = what.relative and len(leads) == 1
        for number, option in enumerate(options):
            lead = next(lead for lead in leads if lead[: len(option) - 1] == option[:-1])
            for step in range(len(lead) if cancels else 0, len(option)):
                yield _Term(lead, len(example.tokens) - 1 + step, option[step], number, not cancels)


def _start(example: Example, span: Span) -> int:
    try:
        return span.start(len(example.tokens), example.spans, example.where)
    except AbsentPosition:
        if span.optional:
            return NEVER
        raise


def _positions(example: Example, span: Span) -> tuple[int, ...]:
    try:
        return example.positions(span)
    except AbsentPosition:
        if span.optional:
            return ()
        raise
