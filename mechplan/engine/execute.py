"""Answering a request: choose an executor, work in chunks that fit, and let no overflow through."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from mechplan.core.errors import InputError, warn
from mechplan.core.metrics import Readable
from mechplan.core.sites import LOGITS, logits
from mechplan.engine import progress
from mechplan.engine.executors import fast, plain
from mechplan.engine.executors.blocks import Block, Overflow
from mechplan.engine.executors.self_check import self_check
from mechplan.engine.executors.torch_hooks import UnsafeReuse
from mechplan.engine.models.memory import DoesNotFit, is_out_of_memory
from mechplan.engine.planning.binding import bind
from mechplan.engine.planning.chunks import Pending, chunks
from mechplan.engine.planning.jobs import Generation, Request, read_of
from mechplan.engine.session import Session

if TYPE_CHECKING:
    from mechplan.engine.run import Run

T = TypeVar("T")


def execute(run: Run, request: Request, cells: Pending, digest: Callable[[Block], T], label: str) -> Iterator[T]:
    """`digest` of each block of these cells, in any order. `run` is any of the request's.

    Between blocks, the model is as the caller left it.
    """
    session = run.session
    pending = cells & ~request.absent
    reuse = bool(pending.any()) and _may_reuse(run, request)
    with progress.bar(session.runtime, label, int(pending.sum())) as bar:
        while pending.any():
            try:
                for digested in _within_memory(session, request, pending, reuse, digest, bar):
                    session.note("fast" if reuse else "plain")
                    yield digested
            except UnsafeReuse as reason:
                reuse = _fall_back(session, str(reason))
            except Overflow as overflow:
                if not reuse or _overflows_plainly(session, request, overflow):
                    raise _overflow_error(session, request, overflow) from None
                reuse = _fall_back(session, "padding makes this model overflow in this dtype")


def read_blocks(runs: Sequence[Run], reads: Sequence[Readable]) -> Iterator[Block]:
    """These reads, for every example of each run."""
    request = bind(runs, reads)
    if request.absent.any():
        where = request.example(*np.argwhere(request.absent)[0]).where
        raise InputError(f"{where} lacks a span marked if_present, which only a sweep can leave out.")
    return execute(runs[0], request, ~request.absent, lambda block: block, "Running")


def uncopied(run: Run, *reads: Readable) -> Iterator[list[Any]]:
    """Each example's values, as parts of their blocks. A copy of each would cost a launch."""
    return in_order(read_blocks([run], reads), len(run))


def in_order(blocks: Iterator[Block], count: int) -> Iterator[list[Any]]:
    """Each cell's values, by run and then by example, for runs of `count` examples."""
    waiting: dict[int, list[Any]] = {}
    turn = 0
    for block in blocks:
        for cell, *values in zip((block.runs * count + block.examples).tolist(), *block.values, strict=True):
            waiting[cell] = values
        while turn in waiting:
            yield waiting.pop(turn)
            turn += 1


def _within_memory(
    session: Session, request: Request, pending: Pending, reuse: bool, digest: Callable[[Block], T], bar: Any
) -> Iterator[T]:
    """Cells leave `pending` as they are done. Wherever memory runs out, the rest is planned again for half as much."""
    while pending.any():
        try:
            return (yield from _digested(session, request, pending, reuse, digest, bar))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if not session.budget.halve():  # out here, where the error no longer holds the failed pass's tensors
            del session.budget  # the next call starts with a whole one
            raise DoesNotFit(session.adapter.device)


def _digested(
    session: Session, request: Request, pending: Pending, reuse: bool, digest: Callable[[Block], T], bar: Any
) -> Iterator[T]:
    left = int(pending.sum())
    for chunk in chunks(request, pending, session.budget, reuse):
        bar.update(bar.total - left - bar.n)
        blocks = (fast if reuse else plain).blocks(session, chunk, partial(_advance, bar, len(chunk)))
        # A lone cell may be over the budget, so what its passes kept is freed before its values are used.
        for block in list(blocks) if len(chunk) == 1 else blocks:
            digested = digest(block)
            pending[block.runs, block.examples] = False
            yield digested
        left -= len(chunk)


def _advance(bar: Any, cells: int, share: float) -> None:
    bar.update(min(cells * share, bar.total - bar.n))


def _unchecked(session: Session, request: Request, pending: Pending, reuse: bool) -> Iterator[Block]:
    """From the executor that is named, quietly."""
    with progress.bar(replace(session.runtime, progress=False), "", int(pending.sum())) as bar:
        yield from _within_memory(session, request, pending, reuse, lambda block: block, bar)


def _may_reuse(run: Run, request: Request) -> bool:
    session = run.session
    if session.runtime.executor == "plain":
        return False
    problem = reuse_problem(run) or _needs_plain(session, request)
    return problem is None or _fall_back(session, problem)


def reuse_problem(run: Run) -> str | None:
    """Why the fast executor can't run this model, as it is now."""
    if run.session.adapter.has_user_hooks():
        return "the model has hooks attached"
    try:
        return run.session.once("reuse", partial(self_check, run, _last_logits))
    except UnsafeReuse as reason:
        return str(reason)


def _needs_plain(session: Session, request: Request) -> str | None:
    if request.has_hooks:
        return "a raw hook function sees whole batches"
    sampled = [one.sampling.max_tokens for one in request.wanted[0] if isinstance(one, Generation)]
    if max(map(len, request.sequences)) + max(sampled, default=0) > session.adapter.longest_reused:
        return "this model attends within chunks, and the text may span more than one"
    final_order = session.survey.final.order
    changes = {change for job in request.involved for change in job.changes}
    points = [change.point for change in changes]
    points += [feed.point for change in changes for feed in change.feeds]
    points += [read.point for read in map(read_of, request.wanted[0]) if read and read.point.name != LOGITS]
    return "a site lies past the final norm" if any(point.order > final_order for point in points) else None


def _last_logits(runs: Sequence[Run], reuse: bool) -> torch.Tensor:
    request = bind(runs, [logits()])
    blocks = _unchecked(runs[0].session, request, ~request.absent, reuse)
    on_cpu = (block._replace(values=[block.values[0].cpu()]) for block in blocks)
    return torch.cat([scores.flatten() for (scores,) in in_order(on_cpu, len(runs[0]))])


def _fall_back(session: Session, reason: str) -> bool:
    if reason not in session.survey.said:
        session.survey.said.add(reason)
        warn(f"Using the plain executor, which is exact but slower: {reason}.")
    return False


def _overflow_error(session: Session, request: Request, overflow: Overflow) -> InputError:
    layer = _first_overflow(session, request, overflow)
    place = "after the last layer" if layer is None else f"in layer {layer}"
    dtype = session.adapter.describe()["dtype"]
    fix = (
        'Load the model with dtype="float32" or "bfloat16"' if dtype == "float16" else "Check the edits and the weights"
    )
    where = request.example(overflow.run, overflow.example).where
    return InputError(f"{where}: an activation is not finite {place}, in {dtype}. {fix}.")


def _first_overflow(session: Session, request: Request, overflow: Overflow) -> int | None:
    """Run the failed cell again, plainly, and watch each layer's output."""
    broken = []

    def watch(layer: int, state: torch.Tensor, hook: Any) -> None:
        if not state.isfinite().all():
            broken.append(layer)

    watchers = [(f"blocks.{layer}.hook_resid_post", partial(watch, layer)) for layer in range(session.adapter.layers)]
    with session.adapter.hooked(watchers):
        _overflows_plainly(session, request, overflow)
    return min(broken, default=None)


def _overflows_plainly(session: Session, request: Request, overflow: Overflow) -> bool:
    pending = np.zeros_like(request.absent)
    pending[overflow.run, slice(None) if request.has_hooks else overflow.example] = True
    try:
        list(_unchecked(session, request, pending & ~request.absent, reuse=False))
    except Overflow:
        return True
    return False
