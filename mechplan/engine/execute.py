"""Answering requests: choose an executor, work in chunks that fit, and let no overflow through."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from mechplan.core.errors import InputError, warn
from mechplan.core.metrics import Readable
from mechplan.engine.executors import fast, plain
from mechplan.engine.executors.self_check import UnsafeReuse, self_check, watching_torch_hooks
from mechplan.engine.planning.binding import Unmeasured
from mechplan.engine.planning.graph import Graph
from mechplan.engine.planning.jobs import Job
from mechplan.engine.session import Overflow, Session

if TYPE_CHECKING:
    from mechplan.engine.run import Run

MOST_REQUESTS = 8192  # in one chunk, which bounds the planner's own memory


class Request(NamedTuple):
    run: Run
    example: int
    reads: Sequence[Readable]


class Reply(NamedTuple):
    """What was read, or None for an example that is left unmeasured."""

    values: list[Any] | None
    unedited: bool = False  # whether the run's edits are known to change nothing for this example


Getters = list[Callable[[], Any]]


def validate(session: Session, requests: Sequence[Request]) -> None:
    """Raise whatever bad input would raise, without a forward pass."""
    done = 0
    while done < len(requests):
        done += len(_build(session, requests, done, reuse=False)[1])


def execute(session: Session, requests: Sequence[Request]) -> Iterator[Reply]:
    """A reply for each request, in order. Between replies, the model is as the caller left it."""
    session.refresh()
    reuse, done = _may_reuse(session, requests), 0
    while done < len(requests):
        graph, wanted = _build(session, requests, done, reuse)
        try:
            _run(graph)
        except UnsafeReuse as reason:
            reuse = _fall_back(session, str(reason))
            continue
        except Overflow as overflow:
            raise _overflow_error(session, requests[done : done + len(wanted)], overflow.job) from None
        for request, getters in zip(requests[done:], wanted, strict=False):
            if getters is None:
                yield Reply(None)
            else:
                yield Reply([get() for get in getters], graph.is_unedited(request.run, request.example))
        done += len(wanted)
        del graph, wanted, getters


def _build(
    session: Session, requests: Sequence[Request], first: int, reuse: bool
) -> tuple[Graph, list[Getters | None]]:
    graph = Graph(session, reuse)
    wanted: list[Getters | None] = []
    for run, example, reads in requests[first : first + MOST_REQUESTS]:
        if graph.bytes > session.budget.bytes / 3 and not run.hooks:
            break
        try:
            wanted.append([graph.want(run, example, read) for read in reads])
        except Unmeasured:
            wanted.append(None)
    return graph, wanted


def _run(graph: Graph) -> None:
    session = graph.session
    if graph.reuse and any(job.hooks for job in graph.edited):
        raise UnsafeReuse("a raw hook function sees whole batches")
    if graph.reuse and graph.needs_plain:
        raise UnsafeReuse("a site lies past the final norm")
    with session.adapter.evaluating():
        if graph.reuse:
            with watching_torch_hooks(session.adapter):
                fast.execute(graph)
        else:
            plain.execute(graph)
    session.executors.add("fast" if graph.reuse else "plain")
    for job in (*graph.unedited.values(), *graph.edited):
        for read in job.reads.values():
            read.makers.clear()  # a cycle would keep the jobs' keys and values until the collector ran
            # Attention scores are rightly minus infinity where they are masked.
            if not (read.value.max() if read.point.keyed else read.value.abs().max()).isfinite():
                raise Overflow(job)


def _may_reuse(session: Session, requests: Sequence[Request]) -> bool:
    if session.runtime.executor == "plain" or not requests:
        return False
    if session.adapter.has_user_hooks():
        return _fall_back(session, "the model has hooks attached")
    if not session.survey.checked:
        try:
            session.survey.reuse_problem = self_check(requests[0].run, partial(_answer, session))
        except UnsafeReuse as reason:
            return _fall_back(session, str(reason))
        session.survey.checked = True
    return session.survey.reuse_problem is None or _fall_back(session, session.survey.reuse_problem)


def _answer(session: Session, runs: Sequence[Run], reads: Sequence[Readable], reuse: bool) -> torch.Tensor:
    graph, ran = Graph(session, reuse), set(session.executors)
    getters = [graph.want(run, i, read) for run in runs for i in range(len(run)) for read in reads]
    _run(graph)
    session.executors = ran
    return torch.cat([get().flatten().float().cpu() for get in getters])


def _fall_back(session: Session, reason: str) -> bool:
    if reason not in session.survey.said:
        session.survey.said.add(reason)
        warn(f"Using the plain executor, which is exact but slower: {reason}.")
    return False


def _overflow_error(session: Session, requests: Sequence[Request], failed: Job) -> InputError:
    layer = _first_overflow(session, requests, failed)
    place = "after the last layer" if layer is None else f"in layer {layer}"
    dtype = session.adapter.describe()["dtype"]
    fix = (
        'Load the model with dtype="float32" or "bfloat16"' if dtype == "float16" else "Check the edits and the weights"
    )
    return InputError(f"{failed.where}: an activation is not finite {place}, in {dtype}. {fix}.")


def _first_overflow(session: Session, requests: Sequence[Request], failed: Job) -> int | None:
    """Run the failed prompt's jobs again, plainly, and watch each layer's output."""
    graph, _ = _build(session, [r for r in requests if r.run.examples[r.example].where == failed.where][:512], 0, False)
    adapter, broken = session.adapter, []

    def watch(layer: int, state: torch.Tensor, hook: Any) -> None:
        if not state.isfinite().all():
            broken.append(layer)

    watchers = [(f"blocks.{layer}.hook_resid_post", partial(watch, layer)) for layer in range(adapter.layers)]
    graph.generations.clear()
    with adapter.evaluating(), adapter.hooked(watchers):
        plain.execute(graph)
    return min(broken, default=None)
