"""Between edits and TransformerLens's own hook lists."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from mechplan.core.errors import InputError
from mechplan.core.sites import Site
from mechplan.engine.executors import plain_hooks
from mechplan.engine.executors.plain import Passes
from mechplan.engine.executors.plain_hooks import hooks_for
from mechplan.engine.models.adapter import Hook
from mechplan.engine.planning.binding import bind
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
        if points[name].name in session.survey.uneditable:
            session.editable(Site(name))
        return ((name, fn),)
    matches = {points[own]: own for own in session.adapter.points if own in points and name(own)}
    if not matches:
        raise InputError("A raw hook's filter matches no hook point that fires. See model.hook_dict for the names.")
    return tuple((own, fn) for own in matches.values())


def fwd_hooks(run: Run) -> list[Hook]:
    request = bind([run], [])
    if request.absent.any():
        where = run.examples[int(request.absent.argmax())].where
        raise InputError(f"{where} lacks a span marked if_present, which only a sweep can leave out.")
    passes = Passes(run.session)
    lines = [passes.line(request.jobs[0], index, example.tokens) for index, example in enumerate(run.examples)]
    for sources in passes.batches():  # nothing is read from the lines themselves
        passes.run(sources)
    shape = tuple(run.tokens.shape)
    hooks = [(point.name, partial(_on_run_tokens, hook, shape)) for point, hook in hooks_for(lines).items()]
    return run.session.adapter.as_tl_hooks([*run.hooks, *hooks])


def _on_run_tokens(own: plain_hooks.Hook, shape: tuple[int, ...], activation: Tensor, hook: Any) -> Tensor | None:
    found = (len(activation), activation.shape[own.point.axis or 1])
    if found != shape:
        raise InputError(f"These hooks are for run.tokens, of shape {shape}, and the model was given {found}.")
    return own(activation)
