"""The reference executor: whole forward passes, no padding, and ordinary hooks that take one example at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.errors import InputError
from mechplan.core.sites import LOGITS
from mechplan.core.tokens import Tokens
from mechplan.engine.executors.blocks import Advance, Block, Cells, block_of
from mechplan.engine.executors.plain_hooks import Hook, Line, Tap, hooks_for
from mechplan.engine.executors.sampling import Draft, Texts, extend_all, written
from mechplan.engine.models.points import never_fires
from mechplan.engine.planning.chunks import Chunk
from mechplan.engine.planning.jobs import Generation, Job, Read, read_of
from mechplan.engine.planning.purity import warning_of_draws
from mechplan.engine.planning.ragged import largest
from mechplan.engine.session import Session


@dataclass(eq=False)
class Passes:
    """The lines that have to run, each with the taps that are wanted of it."""

    session: Session
    lines: dict[Any, Line] = field(default_factory=dict)

    def line(self, job: Job, example: int, tokens: Tokens) -> Line:
        key = (job, example, tokens) if job.depth else tokens
        if key not in self.lines:
            feeds = {feed: self.taps(feed, example) for change in job.changes for feed in change.feeds}
            self.lines[key] = Line(job, example, tokens, {feed: taps[0] for feed, taps in feeds.items() if taps})
        return self.lines[key]

    def taps(self, read: Read, example: int) -> list[Tap]:
        """A tap for each line that an example's read takes entries from."""
        span = read.positions.span(example)
        taps = []
        for number in np.unique(read.line_of[span]).tolist():
            own = read.line_of[span] == number
            line = self.line(read.job, int(read.lines.owners[number]), read.lines.tokens[number])
            positions = tuple(read.positions.values[span][own].tolist())
            terms = read.terms and tuple(tuple(column[span][own].tolist()) for column in read.terms)
            key = read.point, read.heads, positions, int(read.keys[example]), terms
            taps.append(line.taps.setdefault(key, Tap(*key)))
        return taps

    def batches(self) -> Iterator[list[Line]]:
        """Lines of one length, each after those that it reads from."""
        groups = defaultdict(list)
        hooked = {job: None for line in self.lines.values() if (job := line.job).hooks}
        turns = {job: turn for turn, job in enumerate(hooked, 1)}  # one at a time, so that each is saved when done
        for line in sorted(self.lines.values(), key=lambda x: (x.job.depth, turns.get(x.job, 0), x.example)):
            if line.taps:
                groups[line.job.depth, len(line.tokens), line.job.hooks and line.job].append(line)
        for lines in groups.values():
            # A raw hook may index the batch, so it sees all of a run's prompts of one length at once.
            count = len(lines) if lines[0].job.hooks else self._rows(len(lines[0].tokens))
            yield from (lines[first : first + count] for first in range(0, len(lines), count))

    def _rows(self, length: int) -> int:
        budget = self.session.budget
        size = budget.row_bytes(length, length, keep=True) + 8 * length * self.session.adapter.vocab
        return min(budget.rows(size), max(1, budget.tokens // length))

    def run(self, lines: Sequence[Line]) -> Float[Tensor, "row pos vocab"]:
        adapter = self.session.adapter
        hooks = hooks_for(lines)
        output: Hook | None = hooks.pop(self.session.survey.points[LOGITS], None)
        watch = warning_of_draws(adapter.device) if lines[0].job.hooks else nullcontext()
        with adapter.evaluating():
            with watch, adapter.hooked([*lines[0].job.hooks, *((point.name, hook) for point, hook in hooks.items())]):
                scores = adapter.logits(torch.tensor([line.tokens for line in lines]))
            for point, hook in hooks.items():
                if not hook.fired:
                    raise InputError(never_fires(point.name))
            if output is not None:
                output(scores)
        return scores


def blocks(session: Session, chunk: Chunk, advance: Advance) -> Iterator[Block]:
    passes = Passes(session)
    taps = [_taps(passes, chunk, cell) for cell in range(len(chunk))]
    sampled = any(isinstance(kind, Generation) for kind in chunk.kinds)
    batches = list(passes.batches())
    ready = _ready(batches, taps)
    if chunk.request.has_hooks:  # a raw hook's batch is finished whole, or not at all
        ready = largest(chunk.runs, ready, len(chunk.request.jobs))[chunk.runs]
    for number, lines in enumerate(batches):
        passes.run(lines)
        advance((0.1 if sampled else 1) / len(batches))
        if not sampled:
            yield from _blocks(session, chunk, taps, np.flatnonzero(ready == number), {})
    if sampled:
        write = partial(_write, passes, chunk, taps)
        for cells, texts in written(session, chunk, write, False, lambda share: advance(0.9 * share)):
            yield from _blocks(session, chunk, taps, cells, texts)
    elif not batches:
        yield from _blocks(session, chunk, taps, np.arange(len(chunk)), {})


def _taps(passes: Passes, chunk: Chunk, cell: int) -> list[list[Tap]]:
    reads = map(read_of, chunk.request.wanted[chunk.runs[cell]])
    return [[] if read is None else passes.taps(read, int(chunk.examples[cell])) for read in reads]


def _ready(batches: Sequence[Sequence[Line]], taps: Sequence[Sequence[Sequence[Tap]]]) -> Cells:
    """For each cell, the last batch that it needs."""
    batch_of = {tap: number for number, lines in enumerate(batches) for line in lines for tap in line.taps.values()}
    return np.array([max((batch_of[tap] for read in own for tap in read), default=0) for own in taps])


def _blocks(
    session: Session, chunk: Chunk, taps: Sequence[Sequence[Sequence[Tap]]], cells: Cells, texts: Texts
) -> Iterator[Block]:
    groups = defaultdict(list)
    for cell in cells.tolist():
        values = [
            _value(own) if isinstance(kind, Read) else texts.get((cell, number))
            for number, (kind, own) in enumerate(zip(chunk.kinds, taps[cell], strict=True))
        ]
        groups[tuple(getattr(value, "shape", None) for value in values)].append((cell, *values))
    for group in groups.values():
        count = session.budget.rows(1 + 16 * sum(map(_size, chunk.kinds, group[0][1:])))
        for first in range(0, len(group), count):
            numbers, *columns = zip(*group[first : first + count], strict=True)
            stacked = [torch.stack(one) if isinstance(one[0], Tensor) else list(one) for one in columns]
            yield block_of(session, chunk, np.array(numbers), stacked)


def _size(kind: Any, value: Any) -> int:
    if not isinstance(kind, Read):
        return 0
    return value.numel() + (len(value) * kind.readout.count if kind.readout else 0)


def _value(taps: Sequence[Tap]) -> Tensor:
    """A slice, or for answers, each one's terms summed."""
    if taps[0].terms is None:
        return taps[0].value
    scores = torch.cat([tap.value for tap in taps]).cpu().double()
    answers = torch.tensor([answer for tap in taps if tap.terms for answer in tap.terms[1]])
    return scores.new_zeros(int(answers.max()) + 1).index_add(0, answers, scores).float()


def _write(passes: Passes, chunk: Chunk, taps: Sequence[Sequence[Sequence[Tap]]], live: list[Draft]) -> None:
    scores = torch.cat([taps[draft.cell][draft.read][0].value for draft in live])
    while True:
        extend_all(passes.session, [[draft] for draft in live], scores.float().__getitem__)
        live = [draft for draft in live if draft.goes_on]
        if not live:
            return
        scores = passes.run([_longer(passes, chunk, draft) for draft in live])[:, -1]


def _longer(passes: Passes, chunk: Chunk, draft: Draft) -> Line:
    """A draft's line, with its text so far, and nothing to read."""
    job = chunk.request.jobs[chunk.runs[draft.cell]]
    line = passes.line(job, int(chunk.examples[draft.cell]), draft.example.tokens)
    return Line(line.job, line.example, (*line.tokens, *draft.tokens), line.feeds)
