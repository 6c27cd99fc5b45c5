"""The plain executor's hooks. They share no indexing with the fast executor's, so that each checks the other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.tokens import Tokens
from mechplan.engine.models.points import Point
from mechplan.engine.planning.checks import edited
from mechplan.engine.planning.jobs import Change, Constant, Drawn, Input, Job, Read


@dataclass(eq=False)
class Tap:
    """One example's slice of a line. With `terms`, it is one score for each position."""

    point: Point
    heads: tuple[int, ...] | None
    positions: tuple[int, ...]
    keys: int
    terms: tuple[tuple[Any, ...], ...] | None
    value: Tensor = field(init=False)


@dataclass(eq=False)
class Line:
    """One token sequence under a job's changes."""

    job: Job
    example: int
    tokens: Tokens
    feeds: dict[Read, Tap]
    taps: dict[Any, Tap] = field(default_factory=dict)


class Hook:
    """Applies a batch's changes at one hook point, in order, and then takes its reads."""

    def __init__(self, point: Point):
        self.point = point
        self.changes: list[tuple[int, Line, Change]] = []
        self.taps: list[tuple[int, Tap]] = []
        self.fired = False

    def __call__(self, activation: Tensor, hook: Any = None) -> Tensor | None:
        self.fired = True
        if self.changes:
            activation = activation.clone()
        view = activation if self.point.axis == 1 else activation.transpose(1, 2)
        for row, line, change in self.changes:
            _apply(view[row], line, change)
        for row, tap in self.taps:
            tap.value = _read(view[row], tap) if tap.terms is None else _scores(view[row], tap.positions, *tap.terms)
        return activation if self.changes else None


def hooks_for(lines: Sequence[Line]) -> dict[Point, Hook]:
    hooks: dict[Point, Hook] = {}
    for row, line in enumerate(lines):
        for change in line.job.changes:
            hooks.setdefault(change.point, Hook(change.point)).changes.append((row, line, change))
        for tap in line.taps.values():
            hooks.setdefault(tap.point, Hook(tap.point)).taps.append((row, tap))
    return dict(sorted(hooks.items(), key=lambda item: item[0].order))


def _index(positions: Sequence[int], heads: tuple[int, ...] | None) -> tuple[Tensor, ...]:
    columns = torch.tensor(positions)
    return (columns,) if heads is None else (columns[:, None], torch.tensor(heads))


def _read(view: Tensor, tap: Tap) -> Tensor:
    found = view[_index(tap.positions, tap.heads)]
    return _with_keys(found, tap.keys, tap.point) if tap.point.keyed else found


def _with_keys(weights: Tensor, count: int, point: Point) -> Tensor:
    own = weights[..., :count]
    return torch.nn.functional.pad(own, (0, count - own.shape[-1]), value=point.unseen)


def _scores(
    logits: Float[Tensor, "pos vocab"], positions: Sequence[int], tokens: Sequence[int], _: Any, normalised: Any
) -> Float[Tensor, "term"]:
    first = min(positions)
    scores = logits[first : max(positions) + 1].float()
    scores = scores.log_softmax(-1) if normalised[0] else scores
    return scores[[position - first for position in positions], list(tokens)]


def _apply(view: Tensor, line: Line, change: Change) -> None:
    positions = change.positions.row(line.example)
    if positions and change.stepwise:
        for position in range(positions[0], len(line.tokens)):
            _apply_at(view, line, change, [position], position + 1)
    elif positions:
        _apply_at(view, line, change, positions, int(change.keys[line.example]))


def _apply_at(view: Tensor, line: Line, change: Change, positions: list[int], keys: int) -> None:
    edit = change.edit
    index = _index(positions, edit.site.heads)
    found = view[index]
    current = _with_keys(found, keys, change.point) if change.point.keyed else found
    # Copies, since a user's function may write to its arguments.
    inputs = [_input(given, line, positions).to(current, copy=True) for given in change.inputs]
    where = line.job.prompts.examples[line.example].where
    if edit.batched:
        inputs = [_as_block(given, value, current) for given, value in zip(change.inputs, inputs, strict=True)]
        new = edited(edit, where, current[None], inputs)[0]
    else:
        new = edited(edit, where, current, inputs)
    if change.point.keyed:
        count = min(keys, found.shape[-1])
        found[..., :count] = new[..., :count]
        new = found
    view[index] = new


def _input(given: Input, line: Line, positions: list[int]) -> Tensor:
    if isinstance(given, Read):
        return line.feeds[given].value
    if isinstance(given, Drawn):
        return torch.from_numpy(given.of(line.example, positions))
    value = given.of(line.example)
    return value[: len(positions)] if given.by_position[line.example] else value


def _as_block(given: Input, value: Tensor, current: Tensor) -> Tensor:
    if not isinstance(given, Constant):
        return value[None]
    return value[(None,) * max(1, current.ndim + 1 - value.ndim)] if given.each else value
