"""A run on some of its examples."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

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
    narrowed = Edit(
        edit.site, edit.fn, *map(cut, edit.sources), pointwise=edit.pointwise, align=edit.align, batched=edit.batched
    )
    return Placed(narrowed, tuple(placed.examples[i] for i in which))
