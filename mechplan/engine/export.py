"""Between edits and TransformerLens's own hook lists."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from mechplan.core.errors import InputError
from mechplan.core.sites import Site
from mechplan.engine.executors import plain
from mechplan.engine.executors.hooks import Row, Visit, visits
from mechplan.engine.models.adapter import Hook
from mechplan.engine.models.survey import Point
from mechplan.engine.planning.graph import Graph
from mechplan.engine.session import Session

if TYPE_CHECKING:
    from mechplan.engine.run import Run


def named_hooks(session: Session, name: str | Callable[[str], bool], fn: Callable[..., Any]) -> tuple[Hook, ...]:
    """A raw hook, checked to fire. Its name may be a filter on names, as in TransformerLens."""
    session.refresh()
    points = session.survey.points
    if isinstance(name, str):
        if name not in points:
            session.point(Site(name))
        return ((name, fn),)
    matches = {points[own]: own for own in session.adapter.points if own in points and name(own)}
    if not matches:
        raise InputError("A raw hook's filter matches no hook point that fires. See model.hook_dict for the names.")
    return tuple((own, fn) for own in matches.values())


def fwd_hooks(run: Run) -> list[Hook]:
    run.session.refresh()
    graph = Graph(run.session, reuse=False)
    jobs = [graph.job(run, index) for index in range(len(run))]
    with run.session.adapter.evaluating():
        plain.execute(graph)  # nothing is read from the jobs themselves, so only their sources run
    planned = visits([Row(job.changes, (), 0, len(job.tokens)) for job in jobs])
    shape = tuple(run.tokens.shape)
    hooks = [(point.name, partial(_on_run_tokens, visit, point, shape)) for point, visit in planned.items()]
    return run.session.adapter.as_tl_hooks([*run.hooks, *hooks])


def _on_run_tokens(visit: Visit, point: Point, shape: tuple[int, ...], activation: Tensor, hook: Any) -> Tensor | None:
    found = (len(activation), activation.shape[point.axis or 1])
    if found != shape:
        raise InputError(f"These hooks are for run.tokens, of shape {shape}, and the model was given {found}.")
    return visit(activation)
