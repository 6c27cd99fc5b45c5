"""Refusing an edit that doesn't fit its site, with a message that names the first example at fault."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from mechplan.core.edits import Edit
from mechplan.core.errors import InputError, brief
from mechplan.core.tokens import Example
from mechplan.engine.models.survey import Point
from mechplan.engine.planning.jobs import ByExample, Lines, Mask, Read
from mechplan.engine.planning.ragged import alike

if TYPE_CHECKING:
    from mechplan.engine.run import Run


def check_source(source: Run, run: Run) -> None:
    if source.model is not run.model:
        raise InputError("A source must be a run of the same model. To use another's values, pass a tensor.")
    if len(source) not in (1, len(run)):
        raise InputError(f"A source has {len(source)} examples and the run {len(run)}. Give as many, or one.")


def check_constant(edit: Edit, point: Point, prompts: Lines, counts: ByExample, values: Sequence[Tensor]) -> None:
    if len(values) > 1:
        telling: Sequence[int] = range(len(values))
    else:  # one example of each shape
        telling = sorted(int(group[0]) for group in alike(counts, prompts.lengths * point.keyed))
    for index in telling:
        given = tuple(values[index % len(values)].shape)
        shape = (int(counts[index]), *point.slice_shape(edit.site.heads, int(prompts.lengths[index])))
        fits = all(theirs in (1, ours) for theirs, ours in zip(given[::-1], shape[::-1], strict=False))
        if counts[index] and (len(given) > len(shape) or not fits):
            raise InputError(
                f'{prompts.examples[index].where}: the slice at "{edit.site.hook}" has shape {shape}, and the '
                f"edit's value {given} doesn't fit it. For one value an example, pass a list of tensors."
            )


def check_feed(edit: Edit, point: Point, prompts: Lines, counts: ByExample, feed: Read, absent: Mask) -> None:
    if edit.copies and not absent.all():
        suspects = ~absent & (prompts.lengths != feed.keys) if point.keyed else ~absent
        _check_same_shape(edit, point, prompts, feed, int((suspects if suspects.any() else ~absent).argmax()))
    uneven = np.flatnonzero(~absent & (counts != feed.positions.counts))
    if len(uneven) and edit.align != "last":
        index = int(uneven[0])
        other = feed.lines.examples[index % len(feed.lines.examples)]
        raise _uneven(edit, prompts.examples[index], other, counts[index], feed.positions.counts[index])


def _check_same_shape(edit: Edit, point: Point, prompts: Lines, feed: Read, index: int) -> None:
    ours = point.slice_shape(edit.site.heads, int(prompts.lengths[index]))
    theirs = feed.point.slice_shape(feed.heads, int(feed.keys[index]))
    if ours != theirs:
        raise InputError(
            f'{prompts.examples[index].where}: a position of "{edit.site.hook}" has shape {ours}, and the '
            f"source's {theirs}. Use the same kind of site, and for attention patterns, prompts of equal length."
        )


def _uneven(edit: Edit, example: Example, other: Example, ours: int, theirs: int) -> InputError:
    name = edit.site.pos.name or ("source" if "source" in example.spans else None)
    if name is not None and name in example.spans and name in other.spans:
        found = f"the {name} has {_quoted(example, name, 'base')} and {_quoted(other, name, 'donor')}"
    else:
        found = f"the site has {ours} tokens in the base and {theirs} in the donor"
    return InputError(
        f"{example.where}: {found}, so positions don't line up. "
        f'Use words of equal length, or patch the span "{name or "source"}" with align="last".'
    )


def _quoted(example: Example, name: str, role: str) -> str:
    words = [f'"{example.words[position]}"' for position in example.spans[name][:6]]
    count = len(example.spans[name])
    return f"{count} token{'s' * (count != 1)} in the {role} ({', '.join(words)})"


def edited(edit: Edit, where: str, current: Tensor, inputs: Sequence[Any]) -> Tensor:
    """What an edit's function makes of a slice, or of a block of them."""
    shape = tuple(current.shape)
    new = edit.fn(current, *inputs)
    if not isinstance(new, Tensor) or new.shape != shape:
        shown = tuple(new.shape) if isinstance(new, Tensor) else brief(new)
        raise InputError(
            f'{where}: the edit at "{edit.site.hook}" was given a {"block" if edit.batched else "slice"} of shape '
            f"{shape} and returned {shown}. Return a tensor of the same shape."
        )
    return new.to(current)
