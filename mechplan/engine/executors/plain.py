"""The reference executor: whole forward passes with ordinary hooks, and no padding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.sites import LOGITS
from mechplan.core.tokens import Tokens
from mechplan.engine.executors.fast import narrowed
from mechplan.engine.executors.hooks import Row, Visit, as_hooks, check_fired, visits
from mechplan.engine.executors.sampling import Draft, collect, drafts
from mechplan.engine.planning.graph import Graph
from mechplan.engine.planning.jobs import Job, Tap
from mechplan.engine.planning.plan import waves
from mechplan.engine.session import Session


def prepare(graph: Graph) -> list[Job]:
    """Have every job supply its own reads, whole."""
    for job in graph.edited:
        for change in job.changes:
            change.open_reads()
    jobs = [job for job in (*graph.unedited.values(), *graph.edited) if job.reads]
    for job in jobs:
        job.taps = [Tap(read, read.point, read.positions) for read in job.reads.values()]
        for read in job.reads.values():
            read.makers.append(job)
    return jobs


def execute(graph: Graph) -> None:
    session = graph.session
    for wave in waves(prepare(graph)):
        groups = defaultdict(list)
        for job in wave:
            groups[len(job.tokens), job.hooks and id(job.batch)].append(job)
        for (length, _), jobs in groups.items():
            # A raw hook may index the batch, so it sees all of a run's prompts of one length at once.
            count = len(jobs) if jobs[0].hooks else _rows(session, length)
            for first in range(0, len(jobs), count):
                if jobs[0].hooks:
                    _run(session, jobs)
                else:
                    session.budget.halving(partial(_run, session), jobs[first : first + count])
    for pending in drafts(graph.generations, session, exact=True, cached=False):
        session.budget.halving(partial(_decode, session), pending)
        collect(pending)


def _rows(session: Session, length: int) -> int:
    size = session.budget.row_bytes(length, length, keep=True) + 8 * length * session.adapter.vocab
    return min(session.budget.rows(size), max(1, session.budget.tokens // length))


def _logits(
    session: Session, jobs: Sequence[Job], tokens: Sequence[Tokens], tapped: bool
) -> Float[Tensor, "row pos vocab"]:
    planned = visits([Row(job.changes, job.taps if tapped else (), 0, len(tokens[0])) for job in jobs])
    output = planned.pop(session.survey.points[LOGITS], Visit())
    with session.adapter.hooked([*jobs[0].hooks, *as_hooks(planned)]):
        scores = session.adapter.logits(torch.tensor(tokens))
    check_fired(planned)
    output(scores)
    return scores


def _run(session: Session, jobs: Sequence[Job]) -> None:
    _logits(session, jobs, [job.tokens for job in jobs], tapped=True)
    for read in (read for job in jobs for read in job.reads.values() if read.point.name == LOGITS):
        read.parts = {0: narrowed(read, read.value)}


def _decode(session: Session, pending: Sequence[Draft]) -> None:
    live = [draft for draft in pending if draft.begin(draft.generation.first_logits.value[0])]
    while live:
        tokens = [(*draft.job.tokens, *draft.tokens) for draft in live]
        scores = _logits(session, [draft.job for draft in live], tokens, tapped=False)[:, -1].float().cpu()
        live = [draft for draft, own in zip(live, scores, strict=True) if draft.extend(own)]
