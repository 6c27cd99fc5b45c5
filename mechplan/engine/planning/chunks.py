"""Cutting a request into chunks that fit in memory.

Examples are cut first, by what their unedited passes leave for all runs to use. The runs are then cut by
what each adds. So a cell's planning is shared by as many examples as will fit.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from mechplan.core.sites import LOGITS
from mechplan.core.tokens import Example, common_prefix
from mechplan.engine.planning.budget import Budget
from mechplan.engine.planning.jobs import NEVER, ByExample, Generation, Job, Lines, Read, Request, Wanted, read_of

MOST_ENTRIES = 2**22  # in one chunk's index arrays, which bounds the planner's own memory
NEIGHBOURS = 4  # earlier prompts that one is likely to share its start with

Pending = Bool[np.ndarray, "run example"]


@dataclass(frozen=True, eq=False)
class Chunk:
    """Some of a request's cells, in order of their runs."""

    request: Request
    runs: Int[np.ndarray, "cell"]
    examples: Int[np.ndarray, "cell"]

    def __len__(self) -> int:
        return len(self.runs)

    def by_run(self) -> Iterator[tuple[int, Int[np.ndarray, "cell"]]]:
        """Each run's number and its examples."""
        starts = np.flatnonzero(np.diff(self.runs, prepend=-1))
        return zip(self.runs[starts].tolist(), np.split(self.examples, starts[1:]), strict=True)

    def example(self, cell: int) -> Example:
        return self.request.example(self.runs[cell], self.examples[cell])

    @property
    def kinds(self) -> Sequence[Wanted]:
        """What the first run wants. The others want the same of their own jobs."""
        return self.request.wanted[self.runs[0]]


class _Cost(NamedTuple):
    """Bytes on the device and entries in the plan, for each example. Equal keys are paid for once in a chunk."""

    key: Hashable
    bytes: ByExample
    entries: ByExample
    shared: bool = False  # held by an unedited run


def chunks(request: Request, pending: Pending, budget: Budget, reuse: bool) -> Iterator[Chunk]:
    # A raw hook may index the batch, so a run is computed on all its examples or on none.
    pending = pending.any(1, keepdims=True) & ~request.absent if request.has_hooks else pending.copy()
    estimate = _Estimate(request, budget, reuse)
    costs = {run: estimate.of_run(run) for run in np.flatnonzero(pending.any(1)).tolist()}
    examples = np.flatnonzero(pending.any(0))
    if request.has_hooks:
        blocks = [examples]
    else:
        blocks = list(_example_blocks(examples, _shares(estimate, costs, budget)[examples]))
    for block in blocks:
        runs = np.flatnonzero(pending[:, block].any(1)).tolist()
        for some in _run_blocks(runs, costs, block, budget):
            rows, columns = np.nonzero(pending[np.array(some)[:, None], block])
            yield Chunk(request, np.array(some)[rows], block[columns])


def _shares(estimate: _Estimate, costs: dict[int, list[_Cost]], budget: Budget) -> np.ndarray:
    """The share of a chunk that each example takes: what all runs use, and the costliest run's own."""
    shared = {cost.key: cost.bytes for own in costs.values() for cost in own if cost.shared}
    lines = {cost.key for own in costs.values() for cost in own if isinstance(cost.key, Lines)}
    held = sum(shared.values()) + sum(estimate.keys_and_values(one) for one in lines)
    costliest = np.zeros(estimate.count)
    for own in costs.values():
        size = sum(cost.bytes for cost in own if not cost.shared) / budget.kept
        np.maximum(costliest, size + sum(cost.entries for cost in own) / MOST_ENTRIES, out=costliest)
    return held / budget.kept + costliest


def _example_blocks(examples: ByExample, shares: np.ndarray) -> Iterator[ByExample]:
    totals = shares.cumsum()
    first = 0
    while first < len(examples):
        stop = max(first + 1, int(np.searchsorted(totals, totals[first] - shares[first] + 1, "right")))
        yield examples[first:stop]
        first = stop


def _run_blocks(
    runs: list[int], costs: dict[int, list[_Cost]], block: ByExample, budget: Budget
) -> Iterator[list[int]]:
    some: list[int] = []
    paid: set[Hashable] = set()
    share = 0.0
    for run in runs:
        for cost in costs[run]:
            if cost.key not in paid:
                paid.add(cost.key)
                share += cost.bytes[block].sum() / budget.kept + cost.entries[block].sum() / MOST_ENTRIES
        some.append(run)
        if share > 1:
            yield some
            some = []
            paid = set()
            share = 0.0
    if some:
        yield some


class _Estimate:
    """Upper bounds, from the request alone."""

    def __init__(self, request: Request, budget: Budget, reuse: bool):
        self.request = request
        self.budget = budget
        self.count = request.absent.shape[1]
        self.nothing = np.zeros(self.count, dtype=int)
        self.earliest = np.full(self.count, NEVER if reuse else 0)
        for job in request.involved:
            self.earliest = np.minimum(self.earliest, job.corner.position)
        self._jobs: dict[Job, list[_Cost]] = {}

    def of_run(self, run: int) -> list[_Cost]:
        costs = []
        for wanted in self.request.wanted[run]:
            if (read := read_of(wanted)) is not None:
                costs += [self._read(read), _Cost(read.lines, self.nothing, self.nothing), *self._job(read.job)]
            if isinstance(wanted, Generation):
                size = self._tail(wanted.first.job) * self.budget.token_bytes
                steps = wanted.sampling.samples * wanted.sampling.max_tokens
                costs.append(_Cost(id(wanted), size, self.nothing + steps))
        return list({cost.key: cost for cost in costs}.values())

    def _read(self, read: Read) -> _Cost:
        counts = read.positions.counts
        width = read.point.size(read.heads, int(read.keys.max()))
        if read.terms is not None:  # the logits aren't kept, and most answers share a state
            return _Cost(read, np.minimum(counts, 8) * 4 * self.budget.width, 4 * counts)
        return _Cost(read, counts * 4 * (width + self.budget.width * (read.point.name == LOGITS)), 4 * counts)

    def _tail(self, job: Job) -> ByExample:
        """How many positions an edited job may have to run."""
        return np.maximum(job.prompts.lengths - np.maximum(self.earliest, 0), 0)

    def _job(self, job: Job) -> list[_Cost]:
        if job not in self._jobs:
            self._jobs[job] = list({cost.key: cost for cost in self._job_costs(job)}.values())
        return self._jobs[job]

    def _job_costs(self, job: Job) -> Iterator[_Cost]:
        yield _Cost(job.prompts, self.nothing, self.nothing)
        if not job.changes:
            return
        tail = self._tail(job)
        yield _Cost(job, self.nothing, 8 + tail * len(job.changes))
        # The residual that enters its first layer, and that layer's heads.
        entry = job.prompts, int(job.corner.layer.min())
        yield _Cost(entry, tail * 8 * self.budget.width, self.nothing, shared=True)
        for feed in (feed for change in job.changes for feed in change.feeds):
            size = np.minimum(feed.positions.counts, tail) * 4 * feed.point.size(feed.heads, int(feed.keys.max()))
            key = feed.job, feed.point, feed.heads, feed.positions
            yield _Cost(key, size, self.nothing, shared=not feed.job.changes)
            yield from self._job(feed.job)

    def keys_and_values(self, lines: Lines) -> np.ndarray:
        own = [
            len(tokens) - max((common_prefix(tokens, x) for x in lines.tokens[max(0, i - NEIGHBOURS) : i]), default=0)
            for i, tokens in enumerate(lines.tokens)
        ]
        if len(lines.examples) != self.count:  # one source for all is paid for once
            return self.nothing
        return np.bincount(lines.owners, own, self.count) * self.budget.token_bytes
