"""Refusing an edit that doesn't fit its site, with a message that names the first example at fault."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from mechplan.core.edits import Edit
from mechplan.core.errors import InputError, brief, warn
from mechplan.core.faults import DROP_UNALIGNED, counted
from mechplan.core.tokens import Example
from mechplan.core.units import units_of
from mechplan.engine.models.points import Point
from mechplan.engine.planning.jobs import ByExample, Lines, Mask, Read
from mechplan.engine.planning.purity import check_pure
from mechplan.engine.planning.ragged import Ragged, alike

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
        shape = (int(counts[index]), *point.slice_shape(_heads(edit), int(prompts.lengths[index])))
        fits = all(theirs in (1, ours) for theirs, ours in zip(given[::-1], shape[::-1], strict=False))
        if counts[index] and (len(given) > len(shape) or not fits):
            raise InputError(
                f'{prompts.examples[index].where}: the slice at "{edit.site.hook}" has shape {shape}, and the '
                f"edit's value {given} doesn't fit it. For one value an example, pass a list of tensors."
            )


def check_rows(edit: Edit, point: Point, prompts: Lines, counts: ByExample, rows: Tensor) -> None:
    """A value by position must have a row for each position of the longest slice."""
    longest = int(counts.argmax())
    if counts[longest] > len(rows):
        raise InputError(
            f'{prompts.examples[longest].where}: the slice at "{edit.site.hook}" has {counts[longest]} positions, and '
            f"the mean by position only {len(rows)}. Take the mean at the same site, over prompts at least as long."
        )
    if edit.pointwise:
        check_constant(edit, point, prompts, np.minimum(counts, 1), [rows[:1]])


def check_feed(edit: Edit, point: Point, prompts: Lines, positions: Ragged, feed: Read, absent: Mask) -> None:
    if edit.copies and not absent.all():
        suspects = ~absent & (prompts.lengths != feed.keys) if point.keyed else ~absent
        _check_same_shape(edit, point, prompts, feed, int((suspects if suspects.any() else ~absent).argmax()))
    counts = positions.counts
    theirs = np.where(absent, counts, feed.positions.counts)
    check_lined_up(edit, prompts.examples, feed.lines.examples, counts, theirs)
    uneven = np.flatnonzero(counts != theirs)
    # A shorter source's first token, lined up with a later one.
    for index in uneven[(feed.positions.first(-1) == 0)[uneven] & (counts > feed.positions.counts)[uneven]].tolist():
        if _partner(feed, index).id != prompts.examples[index].id:
            warn(
                'With align="last", a shorter prompt\'s first token, which is huge in most models, is patched into '
                "a later position. Leave it out with site.at(slice(1, None))."
            )
            break


def check_lined_up(
    edit: Edit, examples: Sequence[Example], sources: Sequence[Example], ours: ByExample, theirs: ByExample
) -> None:
    """`ours` and `theirs` count the positions that are edited, and those that are read for them."""
    uneven = np.flatnonzero(ours != theirs)
    if len(uneven) and edit.align != "last":
        index = int(uneven[0])
        example = examples[index]
        other = sources[index % len(sources)]
        error = _uneven(edit, example, other, ours[index], theirs[index])
        can_drop = other.origin is not None and other.id == example.id and len(uneven) < len(ours)
        raise InputError(f"{error}{counted(len(uneven), len(ours))}" + (f" {DROP_UNALIGNED}" if can_drop else ""))


def _heads(edit: Edit) -> tuple[int, ...] | None:
    """Those that its slices have an axis for."""
    return None if units_of(edit.site) else edit.site.heads


def _partner(feed: Read, index: int) -> Example:
    return feed.lines.examples[index % len(feed.lines.examples)]


def _check_same_shape(edit: Edit, point: Point, prompts: Lines, feed: Read, index: int) -> None:
    ours = point.slice_shape(_heads(edit), int(prompts.lengths[index]))
    theirs = (feed.readout.count,) if feed.readout else feed.point.slice_shape(feed.heads, int(feed.keys[index]))
    if ours != theirs:
        raise InputError(
            f'{prompts.examples[index].where}: a position of "{edit.site.hook}" has shape {ours}, and the '
            f"source's {theirs}. Use the same kind of site, and for attention patterns, prompts of equal length."
        )


def _uneven(edit: Edit, example: Example, other: Example, ours: int, theirs: int) -> InputError:
    """The cause is a span's words, or the prompts' lengths, or else that the source is read at another site."""
    is_pair = other.id == example.id
    name = edit.site.pos.name or ("source" if is_pair else "")
    if name in example.spans and name in other.spans and len(example.spans[name]) != len(other.spans[name]):
        return InputError(
            f"{example.where}: the {name} has {_quoted(example, name, 'base')} and {_quoted(other, name, 'donor')}, "
            f'so positions don\'t line up. Use words of equal length, or patch the span "{name}" with align="last".'
        )
    found = f"the site has {ours} tokens in the base and {theirs} in the donor, so positions don't line up"
    if len(example.tokens) == len(other.tokens):
        return InputError(f'{example.where}: {found}. Name as many positions in both, or pass align="last".')
    donor = "its donor" if is_pair else f"its donor, another prompt ({other.where}),"
    return InputError(
        f"{example.where} has {len(example.tokens)} tokens and {donor} has {len(other.tokens)}: {found}. Patch a span "
        'of one length, such as "target", or line the prompts up at their ends without their first tokens: '
        'patch(site.at(slice(1, None)), donor, align="last").'
    )


def _quoted(example: Example, name: str, role: str) -> str:
    words = [f'"{example.words[position]}"' for position in example.spans[name][:6]]
    count = len(example.spans[name])
    return f"{count} token{'s' * (count != 1)} in the {role} ({', '.join(words)})"


def edited(edit: Edit, where: str, current: Tensor, inputs: Sequence[Any]) -> Tensor:
    """What an edit's function makes of a slice, or of a block of them."""
    shape = tuple(current.shape)
    check_pure(edit, where, [current, *inputs])
    new = edit.fn(current, *inputs)
    if not isinstance(new, Tensor) or new.shape != shape:
        shown = tuple(new.shape) if isinstance(new, Tensor) else brief(new)
        raise InputError(
            f'{where}: the edit at "{edit.site.hook}" was given a {"block" if edit.batched else "slice"} of shape '
            f"{shape} and returned {shown}. Return a tensor of the same shape."
        )
    return new.to(current)
