"""The units of work: a job is one token sequence under some changes, and a read is a slice wanted from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mechplan.core.edits import Edit
from mechplan.core.tokens import Example, Tokens
from mechplan.engine.executors.caches import State
from mechplan.engine.models.survey import Point

ENDLESS = 2**40


@dataclass(eq=False)
class Read:
    """A slice of a job. Logits may be narrowed to `tokens`, and `normalised` to log-probabilities."""

    point: Point
    heads: tuple[int, ...] | None
    positions: Sequence[int]
    keys: int  # the prompt's length, which is how many keys a pattern has
    tokens: Tokens | None = None
    normalised: bool = False
    parts: dict[int, Tensor] = field(default_factory=dict)  # by first position
    makers: list[Job] = field(default_factory=list)

    @property
    def value(self) -> Tensor:
        if len(self.parts) != 1:
            self.parts = {0: torch.cat([self.parts[first] for first in sorted(self.parts)])}
        return next(iter(self.parts.values()))


class Tap(NamedTuple):
    """The part of a read that one job's pass supplies."""

    read: Read
    point: Point
    positions: Sequence[int]


class Feed(NamedTuple):
    """Where a change takes values from: one position of another job for each of its own."""

    job: Job
    point: Point
    heads: tuple[int, ...] | None
    positions: Sequence[int]
    example: Example

    @property
    def keys(self) -> int:
        return len(self.example.tokens)


@dataclass(eq=False)
class Change:
    """An edit bound to one example. Each input is a `Feed`, until a `Read` replaces it, or a tensor."""

    edit: Edit
    point: Point
    positions: Sequence[int]
    inputs: list[Any]
    keys: int
    where: str
    stepwise: bool = False  # past the prompt, each token is edited alone

    @property
    def divisible(self) -> bool:
        """Whether it can be applied to some positions without the others."""
        looks_ahead = self.point.keyed and not self.edit.copies
        return self.stepwise or (self.edit.pointwise and not looks_ahead)

    def open_reads(self, first: int = 0, last: int | None = None) -> None:
        """Narrow the change to some of its positions, and ask its sources for those."""
        count = len(self.positions)
        self.positions = self.positions[first:last]
        for number, given in enumerate(self.inputs):
            if isinstance(given, Feed):
                self.inputs[number] = given.job.read(given.point, given.heads, given.positions[first:last], given.keys)
            elif self.by_position(given, count):
                self.inputs[number] = given[first:last]

    def by_position(self, value: Tensor, count: int) -> bool:
        return value.ndim > len(self.point.shape) and len(value) == count > 1


@dataclass(eq=False)
class Job:
    """Tokens, and the changes made while they run. The planner fills in how little of that is computed."""

    tokens: Tokens
    where: str
    changes: list[Change] = field(default_factory=list)
    hooks: Sequence[Any] = ()  # a user's raw hooks
    batch: object = None  # the run whose prompts those hooks see together
    reads: dict[Any, Read] = field(default_factory=dict)
    # Before this position, and before this hook point's order, the job equals its unedited twin.
    first_position: int = ENDLESS
    first_order: int = ENDLESS
    first_layer: int = ENDLESS
    sampled: bool = False

    start: int = 0
    stop: int = 0
    layer: int = 0
    entry: Read | None = None  # the residual that enters `layer`
    known_heads: bool = False  # in `layer`, the heads' outputs come from the twin
    parent: Job | None = None  # holds the keys and values before `start`
    taps: list[Tap] = field(default_factory=list)
    keep: bool = False
    state: State | None = None

    def read(
        self,
        point: Point,
        heads: tuple[int, ...] | None,
        positions: Sequence[int],
        keys: int,
        tokens: Tokens | None = None,
        normalised: bool = False,
    ) -> Read:
        key = (point, heads, positions, keys, tokens, normalised)
        if key not in self.reads:
            self.reads[key] = Read(*key)
        return self.reads[key]
