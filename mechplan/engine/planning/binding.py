"""Edits bound to examples: spans resolved and shapes checked, before any forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from mechplan.core.edits import Edit
from mechplan.core.errors import InputError, brief
from mechplan.core.positions import AbsentPosition, Span
from mechplan.core.sites import Site, Source
from mechplan.core.tokens import Example, common_prefix
from mechplan.engine.models.survey import Point
from mechplan.engine.planning.jobs import ENDLESS, Change, Feed

if TYPE_CHECKING:
    from mechplan.engine.planning.graph import Graph
    from mechplan.engine.run import Run


class Unmeasured(InputError):
    """An example lacks a span that was marked `if_present`."""


@dataclass(frozen=True)
class Placed:
    """An edit, and the examples on which its spans are resolved. After a branch, those are the earlier ones."""

    edit: Edit
    examples: tuple[Example, ...]


def positions_of(example: Example, span: Span) -> tuple[int, ...]:
    try:
        return example.positions(span)
    except AbsentPosition as error:
        if span.optional:
            raise Unmeasured(str(error)) from None
        raise


def partner(source: Run, run: Run, index: int) -> int:
    """Which of a source's examples serves this one. A source with one example serves all."""
    if source.model is not run.model:
        raise InputError("A source must be a run of the same model. To use another's values, pass a tensor.")
    if len(source) not in (1, len(run)):
        raise InputError(f"A source has {len(source)} examples and the run {len(run)}. Give as many, or one.")
    return index if len(source) > 1 else 0


def bind(graph: Graph, run: Run, placed: Placed, index: int) -> Iterator[Change]:
    edit, example, current = placed.edit, placed.examples[index], run.examples[index]
    point, positions = run.session.point(edit.site), positions_of(example, edit.site.pos)
    inputs: list[Any] = [_input(graph, run, edit, given, index) for given in edit.sources]
    count = min([len(positions), *(len(given.positions) for given in inputs if isinstance(given, Feed))])
    for number, given in enumerate(inputs):
        if isinstance(given, Feed):
            _check_feed(edit, point, example, positions, given)
            inputs[number] = given._replace(positions=given.positions[-count:])
        elif edit.pointwise:
            _check_shape(edit, point, example, count, given)
    change = Change(edit, point, positions[-count:], inputs, len(example.tokens), example.where)
    goes_on = edit.site.pos.open and not any(isinstance(x, Feed) or change.by_position(x, count) for x in inputs)
    tail = len(example.tokens)
    if current is not example:
        tail = common_prefix(example.tokens, current.tokens)
        _cut(change, tail)
    if change.positions:
        yield change
    if goes_on:
        yield Change(edit, point, range(max(tail, positions[0]), ENDLESS), list(inputs), tail, example.where, True)


def _cut(change: Change, length: int) -> None:
    before, kept = len(change.positions), sum(position < length for position in change.positions)
    change.positions = change.positions[:kept]
    for number, given in enumerate(change.inputs):
        if isinstance(given, Feed):
            change.inputs[number] = given._replace(positions=given.positions[:kept])
        elif change.by_position(given, before):
            change.inputs[number] = given[:kept]


def _input(graph: Graph, run: Run, edit: Edit, given: Any, index: int) -> Feed | Tensor:
    if isinstance(given, type(run)):
        given = Source(given, edit.site)
    if not isinstance(given, Source):
        return _constant(given, run, edit.site, index)
    theirs = partner(given.run, run, index)
    example = given.run.examples[theirs]
    point, positions = run.session.point(given.site), positions_of(example, given.site.pos)
    return Feed(graph.job(given.run, theirs), point, given.site.heads, positions, example)


def is_per_example(given: Any, run: Run, site: Site) -> bool:
    """Whether a constant is a list of tensors, or is stacked as `run[site]` is."""
    listed = isinstance(given, list | tuple) and all(isinstance(x, Tensor | np.ndarray) for x in given)
    return listed or getattr(given, "ndim", 0) == len(run.session.point(site).shape) + 2


def _constant(given: Any, run: Run, site: Site, index: int) -> Tensor:
    if is_per_example(given, run, site):
        if len(given) not in (1, len(run)):
            raise InputError(
                f'The edit at "{site.hook}" has {len(given)} values for {len(run)} examples. Give one each.'
            )
        given = given[index if len(given) > 1 else 0]
    try:
        return torch.as_tensor(given).detach()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"An edit's source is a run, a number or a tensor: found {brief(given)}.") from None


def _slice_shape(point: Point, heads: tuple[int, ...] | None, keys: int) -> tuple[int, ...]:
    shape = (*point.shape[:-1], keys) if point.keyed else point.shape
    return shape if heads is None else (len(heads), *shape[1:])


def _check_shape(edit: Edit, point: Point, example: Example, count: int, given: Tensor) -> None:
    shape = (count, *_slice_shape(point, edit.site.heads, len(example.tokens)))
    fits = all(theirs in (1, ours) for theirs, ours in zip(given.shape[::-1], shape[::-1], strict=False))
    if given.ndim > len(shape) or not fits:
        raise InputError(
            f'{example.where}: the slice at "{edit.site.hook}" has shape {shape}, and the edit\'s value '
            f"{tuple(given.shape)} doesn't fit it. For one value an example, pass a list of tensors."
        )


def _check_feed(edit: Edit, point: Point, example: Example, positions: Sequence[int], feed: Feed) -> None:
    if edit.copies:
        ours, theirs = (
            _slice_shape(point, edit.site.heads, len(example.tokens)),
            _slice_shape(feed.point, feed.heads, feed.keys),
        )
        if ours != theirs:
            raise InputError(
                f'{example.where}: a position of "{edit.site.hook}" has shape {ours}, and the source\'s {theirs}. '
                "Use the same kind of site, and for attention patterns, prompts of equal length."
            )
    if len(feed.positions) == len(positions) or edit.align == "last":
        return
    name = edit.site.pos.name or ("source" if "source" in example.spans else None)
    other = feed.example
    if name is not None and name in example.spans and name in other.spans:
        found = f"the {name} has {_quoted(example, name, 'base')} and {_quoted(other, name, 'donor')}"
    else:
        found = f"the site has {len(positions)} tokens in the base and {len(feed.positions)} in the donor"
    raise InputError(
        f"{example.where}: {found}, so positions don't line up. "
        f'Use words of equal length, or patch the span "{name or "source"}" with align="last".'
    )


def _quoted(example: Example, name: str, role: str) -> str:
    words = [f'"{example.words[position]}"' for position in example.spans[name][:6]]
    count = len(example.spans[name])
    return f"{count} token{'s' * (count != 1)} in the {role} ({', '.join(words)})"
