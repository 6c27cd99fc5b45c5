"""An edit's sources that are no run: numbers, tensors and noise, fitted to the edit's positions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechplan.core.edits import Edit
from mechplan.core.errors import InputError, brief
from mechplan.core.gaussian import Gaussian
from mechplan.core.portable import ByPosition
from mechplan.core.sites import Site
from mechplan.engine.models.points import Point
from mechplan.engine.models.readouts import axes_of
from mechplan.engine.planning.checks import check_constant, check_rows
from mechplan.engine.planning.jobs import ByExample, Constant, Drawn, Lines

if TYPE_CHECKING:
    from mechplan.engine.run import Run


class Given(NamedTuple):
    """A constant's tensors. With `leading`, its rows are positions, of which an example takes as many as it has."""

    values: list[Tensor]
    each: bool
    leading: bool


def as_given(source: Any, run: Run, site: Site) -> Given:
    each = is_per_example(source, run, site)
    if each and len(source) not in (1, len(run)):
        raise InputError(f'The edit at "{site.hook}" has {len(source)} values for {len(run)} examples. Give one each.')
    leading = isinstance(source, ByPosition) and source.ndim == axes_of(run.session, site) + 1
    if leading and len(source) > 1 and source.span not in (None, site.pos):
        raise InputError(
            f'The edit at "{site.hook}" is at the positions "{site.pos}", and its mean has a row for each of '
            f'"{source.span}". Take the mean at the edit\'s own positions: run.mean(site.at(...), by="position").'
        )
    return Given([_tensor(value) for value in (source if each else [source])], each, leading)


def is_per_example(given: Any, run: Run, site: Site) -> bool:
    """Whether a constant is a list of tensors, or is stacked as `run[site]` is."""
    listed = isinstance(given, list | tuple) and all(isinstance(x, Tensor | np.ndarray) for x in given)
    return listed or getattr(given, "ndim", 0) == axes_of(run.session, site) + 2


def _tensor(given: Any) -> Tensor:
    try:
        found = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"An edit's source is a run, a number or a tensor: found {brief(given)}.") from None
    return found.plain() if isinstance(found, ByPosition) else found


def fitted(given: Given, edit: Edit, point: Point, prompts: Lines, counts: ByExample) -> Constant:
    """For examples with `counts` positions each."""
    if given.leading:
        check_rows(edit, point, prompts, counts, given.values[0])
        return Constant(given.values, False, np.ones(len(counts), dtype=bool))
    if edit.pointwise:
        check_constant(edit, point, prompts, counts, given.values)
    rows = np.array([value.shape[0] if value.ndim > len(point.shape) else 0 for value in given.values])
    return Constant(given.values, given.each, (rows == counts) & (counts > 1))


def drawn(source: Gaussian, edit: Edit, point: Point, prompts: Lines) -> Drawn:
    if point.keyed:
        raise InputError(
            f'Noise at "{edit.site.hook}" would let a token attend to later ones. Add it to query() or key().'
        )
    return Drawn(source, edit.site, point.shape, prompts.examples)
