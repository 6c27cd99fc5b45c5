"""What can be refused about prompts from their tokens alone, and so on an `Outline`, before any weights load."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from mechplan.core.edits import patch
from mechplan.core.metrics import Answers, Column, Readable, Sampling
from mechplan.core.sites import resid
from mechplan.core.tokens import Example
from mechplan.engine.planning.checks import check_lined_up
from mechplan.engine.run import Run
from mechplan.methods.patching import Align


def check_spans(base: Run, donor: Run, names: Iterable[str], align: Align) -> None:
    """Each span is in both prompts of a pair, and can be patched from one into the other."""
    for name in names:
        edit = patch(resid(0, name), donor, align=align)
        ours, theirs = (np.array([len(one.positions(edit.site.pos)) for one in run.examples]) for run in (base, donor))
        check_lined_up(edit, base.examples, donor.examples, ours, theirs)


def check_reads(run: Run, reads: Iterable[Readable]) -> None:
    """The columns are there, and the answers and the samples fit the model."""
    for read in reads:
        for example in run.examples:
            if isinstance(read, Answers):
                _check_answers(run, example, read)
            elif isinstance(read, Sampling):
                run.session.check_length(example, read.max_tokens - 1)
            elif isinstance(read, Column):
                example.column(read.name)


def _check_answers(run: Run, example: Example, read: Answers) -> None:
    answers = [answer for name in read.columns for answer in example.answers(name)]
    run.session.check_tokens([token for answer in answers for token in answer], example.where)
    run.session.check_length(example, max(map(len, answers)) - 1)
