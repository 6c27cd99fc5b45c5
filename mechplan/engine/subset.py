"""A run on some of its examples, or with other tensors in its edits."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from mechplan.core.edits import Edit
from mechplan.core.sites import Source
from mechplan.engine.planning.binding import Placed
from mechplan.engine.planning.constants import is_per_example

if TYPE_CHECKING:
    from mechplan.engine.run import Run


def of(run: Run, which: Sequence[int], done: dict[Run, Run]) -> Run:
    """`done` holds the sources already cut, so that a shared one stays shared."""
    if run not in done:
        done[run] = part = copy.copy(run)
        part.examples = tuple(run.examples[i] for i in which)
        part.placed = tuple(_placed(placed, run, which, done) for placed in run.placed)
    return done[run]


def _placed(placed: Placed, run: Run, which: Sequence[int], done: dict[Run, Run]) -> Placed:
    def cut(given: Any) -> Any:
        if isinstance(given, Source):
            return Source(cut(given.run), given.site)
        if isinstance(given, type(run)):
            return of(given, which, done) if len(given) == len(run) else given
        each = is_per_example(given, run, edit.site) and len(given) == len(run)
        return [given[i] for i in which] if each else given

    edit = placed.edit
    narrowed = _remade(edit, edit.fn, list(map(cut, edit.sources)))
    return Placed(narrowed, tuple(placed.examples[i] for i in which))


def with_tensors(run: Run, swap: Callable[[Tensor], Tensor], done: dict[Run, Run] | None = None) -> Run:
    """The run with `swap` of each tensor in its edits, and in those of the runs that they read."""
    done = {} if done is None else done

    def swapped(given: Any) -> Any:
        if isinstance(given, Source):
            return Source(swapped(given.run), given.site)
        if isinstance(given, type(run)):
            return with_tensors(given, swap, done)
        if type(given) in (list, tuple):
            return type(given)(map(swapped, given))
        return swap(given) if isinstance(given, Tensor) else given

    def changed(edit: Edit) -> Edit:
        fn = edit.fn
        if type(fn) is partial:
            fn = partial(fn.func, *swapped(fn.args), **{name: swapped(x) for name, x in fn.keywords.items()})
        return _remade(edit, fn, swapped(edit.sources))

    if run not in done:
        done[run] = copy.copy(run)
        done[run].placed = tuple(Placed(changed(placed.edit), placed.examples) for placed in run.placed)
    return done[run]


def _remade(edit: Edit, fn: Callable[..., Tensor], sources: Sequence[Any]) -> Edit:
    return Edit(edit.site, fn, *sources, pointwise=edit.pointwise, align=edit.align, batched=edit.batched)
