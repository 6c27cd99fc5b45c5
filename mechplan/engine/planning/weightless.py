"""What can be refused about a run from its tokens alone, and so on an `Outline`, before any weights load."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from mechplan.core.edits import Edit
from mechplan.core.metrics import Answers, Column, Readable, Sampling
from mechplan.core.tokens import Example
from mechplan.engine.planning.checks import check_lined_up
from mechplan.engine.session import Session


def check_spans(edit: Edit, examples: Sequence[Example], donors: Sequence[Example]) -> None:
    """The edit's span is in both prompts of a pair, and can be patched from one into the other."""
    ours = np.array([len(one.positions(edit.site.pos)) for one in examples])
    theirs = np.array([len(one.positions(edit.site.pos)) for one in donors])
    check_lined_up(edit, examples, donors, ours, theirs)


def check_reads(session: Session, examples: Sequence[Example], reads: Iterable[Readable]) -> None:
    """The columns are there, and the answers and the samples fit the model."""
    for read in reads:
        for example in examples:
            if isinstance(read, Answers):
                _check_answers(session, example, read)
            elif isinstance(read, Sampling):
                session.check_length(example, read.max_tokens - 1)
            elif isinstance(read, Column):
                example.column(read.name)


def _check_answers(session: Session, example: Example, read: Answers) -> None:
    answers = [answer for name in read.columns for answer in example.answers(name)]
    session.check_tokens([token for answer in answers for token in answer], example.where)
    session.check_length(example, max(map(len, answers)) - 1)
