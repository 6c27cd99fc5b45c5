"""The executor that reuses computation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.sites import LOGITS
from mechplan.engine.executors.caches import Past, State
from mechplan.engine.executors.forward import Entry, forward
from mechplan.engine.executors.hooks import Row
from mechplan.engine.executors.sampling import Draft, collect, drafts
from mechplan.engine.planning.budget import release_freed
from mechplan.engine.planning.graph import Graph
from mechplan.engine.planning.jobs import Job, Read, Tap
from mechplan.engine.planning.plan import Plan, waves
from mechplan.engine.session import Session


def execute(graph: Graph) -> None:
    session, plan = graph.session, Plan(graph)
    # A job that others go on from has to run as far up as any of them.
    top = max((tap.point.layer for job in plan.jobs for tap in job.taps), default=0)
    for wave in waves(plan.jobs):
        for batch in session.budget.pack(wave):
            session.budget.halving(partial(run_batch, session, top), batch)
    jobs = [*graph.unedited.values(), *graph.edited]
    _unembed(session, [read for job in jobs for read in job.reads.values() if read.point.name == LOGITS])
    for pending in drafts(graph.generations, session, exact=plan.recurrent, cached=True):
        session.budget.halving(partial(_decode, session, plan), pending)
        collect(pending)


def run_batch(session: Session, top: int, batch: Sequence[Job]) -> None:
    jobs = sorted(batch, key=lambda job: (job.layer, job.known_heads))
    width = max(job.stop - job.start for job in jobs)
    piece = session.budget.piece(max(job.stop for job in jobs))
    if len(jobs) > 1 or not all(change.divisible for change in jobs[0].changes):
        piece = width
    keep = jobs[0].keep
    past = Past([(_state(job.parent), job.start) for job in jobs], keep or piece < width)
    last_layer = top if keep else max((tap.point.layer for job in jobs for tap in job.taps), default=0)
    for job in jobs:  # a pass that ran out of memory may have left pieces of another size
        for tap in job.taps:
            for first in tap.read.parts.keys() & tap.positions if tap.read.parts else ():
                del tap.read.parts[first]
    for offset in range(0, width, piece):
        rows = [_row(job, job.start + offset, piece, pad) for job, pad in zip(jobs, past.pads, strict=True)]
        tokens = [job.tokens[row.start : row.stop] for job, row in zip(jobs, rows, strict=True)]
        entries = [_entry(job, row) for job, row in zip(jobs, rows, strict=True)]
        forward(session.adapter, session.survey, tokens, rows, entries, past, last_layer)
        if piece < width:
            release_freed()
    for number, job in enumerate(jobs if keep else ()):
        job.state = past.state(number, job.stop - job.start, _state(job.parent))


def _row(job: Job, start: int, count: int, pad: int) -> Row:
    return Row(job.changes, job.taps, start, min(job.stop, start + count), pad, job.known_heads)


def _state(job: Job | None) -> State | None:
    return None if job is None else job.state


def _entry(job: Job, row: Row) -> Entry:
    if job.entry is None:
        return 0, None
    first = job.entry.positions[0]
    return job.layer, job.entry.value[row.start - first : row.stop - first]


def _unembed(session: Session, reads: Iterable[Read]) -> None:
    """Turn the final states in these reads into logits, for the tokens that each wants."""
    groups = defaultdict(list)
    for read in reads:
        groups[None if read.normalised else read.tokens].append(read)
    for tokens, group in groups.items():
        longest = max(len(read.positions) for read in group)
        count = min(512, session.budget.rows(16 * longest * len(tokens or range(session.adapter.vocab))))
        for first in range(0, len(group), count):
            some = group[first : first + count]
            scores = session.adapter.unembed(torch.cat([read.value for read in some]), tokens)
            for read, own in zip(some, scores.split([len(read.positions) for read in some]), strict=True):
                read.parts = {0: own if tokens else narrowed(read, own)}


def narrowed(read: Read, scores: Float[Tensor, "pos vocab"]) -> Float[Tensor, "pos token"]:
    """Whole logits as a read wants them."""
    scores = scores.float().log_softmax(-1) if read.normalised else scores.float()
    return scores if read.tokens is None else scores[:, list(read.tokens)]


def _decode(session: Session, plan: Plan, pending: Sequence[Draft]) -> None:
    """Sample token by token. Samples share a row for as long as their text is the same, and leave when finished."""
    live = _alike([draft for draft in pending if draft.begin(draft.generation.first_logits.value[0])])
    if not live:
        return
    past = Past([(_state(plan.holders[first.job]), len(first.job.tokens)) for first, *_ in live], keep=True)
    while live:
        scores = _next_scores(session, [first for first, *_ in live], past)
        going = [[draft for draft in group if draft.extend(own)] for group, own in zip(live, scores, strict=True)]
        forks = [(row, fork) for row, group in enumerate(going) for fork in _alike(group)]
        if (rows := [row for row, _ in forks]) != list(range(len(live))):
            past.select(rows)
        live = [fork for _, fork in forks]


def _alike(samples: Sequence[Draft]) -> list[list[Draft]]:
    groups = defaultdict(list)
    for draft in samples:
        groups[draft.job, draft.tokens[-1]].append(draft)
    return list(groups.values())


def _next_scores(session: Session, live: Sequence[Draft], past: Past) -> Float[Tensor, "row vocab"]:
    reads, rows = [], []
    for draft, pad in zip(live, past.pads, strict=True):
        position = len(draft.job.tokens) + len(draft.tokens) - 1
        reads.append(Read(session.survey.final, None, (position,), 0))
        changes = [change for change in draft.job.changes if change.stepwise]
        rows.append(Row(changes, [Tap(reads[-1], reads[-1].point, (position,))], position, position + 1, pad))
    tokens = [draft.tokens[-1:] for draft in live]
    forward(session.adapter, session.survey, tokens, rows, [(0, None)] * len(live), past, session.adapter.layers)
    return session.adapter.unembed(torch.cat([read.value for read in reads]), None).cpu()
