"""Requests turned into jobs and reads, with each job made once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.metrics import Answers, Column, Readable, Sample, Sampling
from mechplan.core.sites import Site, Source, logits
from mechplan.core.tokens import Example, Tokens, common_prefix
from mechplan.engine.planning.binding import bind, partner, positions_of
from mechplan.engine.planning.jobs import ENDLESS, Change, Feed, Job, Read

if TYPE_CHECKING:
    from mechplan.engine.run import Run
    from mechplan.engine.session import Session


@dataclass(eq=False)
class Generation:
    """Text wanted from a job. The executor fills in `samples`."""

    job: Job
    example: Example
    sampling: Sampling
    first_logits: Read
    samples: list[Sample] = field(default_factory=list)


class Graph:
    """The jobs behind some requests. `bytes` estimates what they hold once run.

    With `reuse`, a job whose edits are known to change nothing is its unedited twin.
    """

    def __init__(self, session: Session, reuse: bool):
        self.session, self.reuse = session, reuse
        self.unedited: dict[Tokens, Job] = {}
        self.edited: list[Job] = []  # each after its sources
        self.generations: list[Generation] = []
        self.bytes = 0
        self.needs_plain = False
        self._jobs: dict[tuple[Run, int, Tokens], Job] = {}
        self._counted: set[Any] = set()
        self._logits = session.point(logits())

    def want(self, run: Run, index: int, what: Readable) -> Callable[[], Any]:
        """Ask for something of one example. The function returned gives it once the jobs have run."""
        example = run.examples[index]
        if isinstance(what, Source):
            return self.want(what.run, partner(what.run, run, index), what.site)
        if isinstance(what, Column):
            entry = example.column(what.name)
            return lambda: entry
        if isinstance(what, Answers):
            return self._answers(run, index, what)
        if isinstance(what, Sampling):
            return self._generation(run, index, what)
        read = self._site(run, index, what)
        return lambda: read.value

    def is_unedited(self, run: Run, index: int) -> bool:
        job = self.job(run, index)
        return job.first_position == ENDLESS and not job.hooks

    def root(self, tokens: Tokens, where: str) -> Job:
        if tokens not in self.unedited:
            recent = islice(reversed(self.unedited), 4)
            shared = max((common_prefix(tokens, other) for other in recent), default=0)
            self.bytes += (len(tokens) - shared) * self.session.state_bytes
            self.unedited[tokens] = Job(tokens, where)
        return self.unedited[tokens]

    def job(self, run: Run, index: int, extra: Tokens = ()) -> Job:
        """The job for one example, followed by `extra` tokens."""
        key = (run, index, extra)
        if key not in self._jobs:
            example = run.examples[index]
            self.session.check_length(example, len(extra))
            changes = [change for placed in run.placed for change in bind(self, run, placed, index)]
            job = Job(example.tokens + extra, example.where, changes, run.hooks, run)
            _find_corner(job)
            root = self.root(job.tokens, job.where)
            same = not job.hooks and (job.first_position == ENDLESS if self.reuse else not changes)
            self._jobs[key] = root if same else self._add(job)
        return self._jobs[key]

    def _add(self, job: Job) -> Job:
        self.edited.append(job)
        self._count((job.tokens, job.first_layer), len(job.tokens) * self.session.adapter.cfg.d_model)
        for change in job.changes:
            feeds = [given for given in change.inputs if isinstance(given, Feed)]
            self.needs_plain |= (
                max([change.point.order, *(x.point.order for x in feeds)]) > self.session.survey.final.order
            )
            for feed in feeds:
                self._count(feed, len(feed.positions) * feed.point.size(feed.heads, feed.keys))
        return job

    def _count(self, key: Any, numbers: int) -> None:
        if key not in self._counted:
            self._counted.add(key)
            self.bytes += 4 * numbers

    def _read(self, job: Job, *arguments: Any) -> Read:
        read = job.read(*arguments)
        width = read.point.size(read.heads, read.keys)
        if read.point is self._logits:
            width = len(read.tokens or range(width)) + self.session.adapter.cfg.d_model
        else:
            self.needs_plain |= read.point.order > self.session.survey.final.order
        self._count(read, len(read.positions) * width)
        return read

    def _site(self, run: Run, index: int, site: Site) -> Read:
        example = run.examples[index]
        point, positions = self.session.point(site), positions_of(example, site.pos)
        return self._read(self.job(run, index), point, site.heads, positions, len(example.tokens))

    def _answers(self, run: Run, index: int, what: Answers) -> Callable[[], Float[Tensor, "answer"]]:
        example = run.examples[index]
        options = [answer for name in what.columns for answer in example.answers(name)]
        self.session.check_tokens([token for option in options for token in option], example.where)
        # Answers that part only at their last token have the same normaliser, and all before it cancels.
        cancels = what.relative and len({option[:-1] for option in options}) == 1
        leads = sorted({option[:-1] for option in options}, key=lambda lead: (-len(lead), lead))
        lead_of = {option: next(x for x in leads if x[: len(option) - 1] == option[:-1]) for option in options}
        reads, last = {}, len(example.tokens) - 1
        for lead in dict.fromkeys(lead_of.values()):
            tokens = tuple(sorted({token for option in options if lead_of[option] == lead for token in option}))
            positions = range(last + cancels * len(lead), last + len(lead) + 1)
            reads[lead] = self._read(self.job(run, index, lead), self._logits, None, positions, 0, tokens, not cancels)
        return lambda: torch.tensor([_score(reads[lead_of[x]], x[-1:] if cancels else x) for x in options])

    def _generation(self, run: Run, index: int, sampling: Sampling) -> Callable[[], list[Sample]]:
        example, job = run.examples[index], self.job(run, index)
        self.session.check_length(example, sampling.max_tokens - 1)
        job.sampled = True
        self._count((job, "state"), len(job.tokens) * self.session.state_bytes // 4)
        generation = Generation(job, example, sampling, self._site(run, index, logits()))
        self.generations.append(generation)
        return lambda: generation.samples


def _score(read: Read, answer: Tokens) -> float:
    assert read.tokens is not None
    rows = read.value.tolist()
    return sum(rows[step][read.tokens.index(token)] for step, token in enumerate(answer))


def _find_corner(job: Job) -> None:
    if job.hooks:
        job.first_position = job.first_order = job.first_layer = -1
    for change in job.changes:
        first = _first_changed(job, change)
        if first is not None:
            job.first_position = min(job.first_position, first)
            job.first_order = min(job.first_order, change.point.order)
            job.first_layer = min(job.first_layer, change.point.layer)


def _first_changed(job: Job, change: Change) -> int | None:
    """The first position at which a change would alter an unedited run."""
    feed = change.inputs[0] if change.edit.copies else None
    in_place = isinstance(feed, Feed) and feed[1:4] == (change.point, change.edit.site.heads, change.positions)
    if feed is None or not in_place:
        return change.positions[0]
    equal_until = common_prefix(job.tokens, feed.job.tokens)
    if feed.job.first_order <= change.point.order:
        equal_until = min(equal_until, feed.job.first_position)
    return next((position for position in change.positions if position >= equal_until), None)
