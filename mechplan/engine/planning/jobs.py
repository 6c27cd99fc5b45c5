"""A request, bound and checked. A job is one run on a block of examples; nothing here changes once it is made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechplan.core.edits import Edit
from mechplan.core.gaussian import Gaussian
from mechplan.core.metrics import Column, Sampling
from mechplan.core.sites import Site
from mechplan.core.tokens import Example, Tokens
from mechplan.core.units import UnitSite
from mechplan.engine.models.adapter import Hook
from mechplan.engine.models.points import Point
from mechplan.engine.models.readouts import Readout
from mechplan.engine.planning.ragged import Ragged

NEVER = 2**40  # later than any position, layer or hook point

ByExample = Int[np.ndarray, "example"]
Mask = Bool[np.ndarray, "example"]


@dataclass(frozen=True, eq=False)
class Lines:
    """Token sequences to run. Each is an example's prompt, perhaps with all but the end of an answer after it."""

    examples: tuple[Example, ...]
    owners: Int[np.ndarray, "line"]  # each line's example
    tokens: Sequence[Tokens]
    lengths: Int[np.ndarray, "line"]
    twins: Int[np.ndarray, "line"]  # the same number for the same tokens, throughout a request


class Terms(NamedTuple):
    """For answers: the token that each entry of a read scores, and the answer that the score adds to."""

    tokens: Int[np.ndarray, "entry"]
    answers: Int[np.ndarray, "entry"]
    normalised: Bool[np.ndarray, "entry"]  # a log-probability, and else a logit


@dataclass(frozen=True, eq=False)
class Read:
    """What each example wants from a job. An example without positions is left unmeasured."""

    job: Job
    point: Point
    heads: tuple[int, ...] | None
    positions: Ragged
    lines: Lines
    line_of: Int[np.ndarray, "entry"]
    keys: ByExample  # the prompt's length, which is how many keys a pattern has
    absent: Mask
    terms: Terms | None = None
    readout: Readout | None = None  # which makes a site's units from the values, as they are handed over

    def size(self, keys: int) -> int:
        """How many numbers one position takes."""
        return self.point.size(self.heads, keys) + (self.readout.count if self.readout else 0)

    def where(self, keep: Bool[np.ndarray, "entry"]) -> Read:
        return replace(self, positions=self.positions.where(keep), line_of=self.line_of[keep])


class Constant(NamedTuple):
    """An edit's own values: one for all examples, or one for each."""

    values: Sequence[Tensor]
    each: bool  # whether they were given by example, even if there is only one
    by_position: Mask  # whether an example's value has a row for each of its positions

    def of(self, example: int) -> Tensor:
        return self.values[example if len(self.values) > 1 else 0]


class Drawn(NamedTuple):
    """An edit's noise, which is drawn only for the tokens that are computed."""

    source: Gaussian
    site: Site
    shape: tuple[int, ...]  # of a position with all its heads, so that a head's noise is the same among any others
    examples: tuple[Example, ...]

    def of(self, example: int, positions: Sequence[int]) -> Float[np.ndarray, "pos ..."]:
        whole = self.source.at(self.site.hook, self.examples[example].id, positions, self.shape)
        which = self.site.units.which if isinstance(self.site, UnitSite) else self.site.heads
        return whole if which is None else whole[:, list(which)]


Input = Read | Constant | Drawn


@dataclass(frozen=True, eq=False)
class Change:
    """An edit bound to a block of examples. A `Read` among its inputs has an entry for each of its positions.

    A `stepwise` change is the part of an open span past the prompt. It edits each token alone, from its position on.
    """

    edit: Edit
    point: Point
    positions: Ragged
    inputs: tuple[Input, ...]
    keys: ByExample
    first: ByExample | None  # where it would first alter an unedited run; None if in no example
    stepwise: bool = False
    looks_ahead: bool = False  # whether it may make a position attend to later ones

    @property
    def divisible(self) -> bool:
        """Whether it can be applied to some positions without the others."""
        return self.stepwise or (self.edit.pointwise and not self.looks_ahead)

    @cached_property
    def feeds(self) -> list[Read]:
        return [given for given in self.inputs if isinstance(given, Read)]


class Corner(NamedTuple):
    """Before this position, and before this hook point and its layer, an example equals its unedited twin."""

    position: ByExample
    order: ByExample
    layer: ByExample


@dataclass(frozen=True, eq=False)
class Job:
    """A run's prompts, and the changes made while they run."""

    prompts: Lines
    changes: tuple[Change, ...]
    hooks: tuple[Hook, ...]  # a user's raw hooks
    corner: Corner
    absent: Mask  # the examples that lack a span marked if_present
    depth: int  # 0 if unedited, and else more than that of any job that it reads from


class Generation(NamedTuple):
    """Text wanted from a job, which goes on from the logits that `first` reads."""

    first: Read
    sampling: Sampling


Wanted = Read | Column | Generation


@dataclass(frozen=True, eq=False)
class Request:
    """The same things, read from each of some runs. One run's example is a cell."""

    jobs: Sequence[Job]  # one for each run
    wanted: Sequence[Sequence[Wanted]]  # by run
    involved: Sequence[Job]  # with those that they read from
    sequences: Sequence[Tokens]  # by twin
    absent: Bool[np.ndarray, "run example"]

    @cached_property
    def unedited(self) -> Bool[np.ndarray, "run example"]:
        """The measured cells whose edits are known to change nothing."""
        return np.stack([job.corner.position == NEVER for job in self.jobs]) & ~self.absent

    @cached_property
    def has_hooks(self) -> bool:
        return any(job.hooks for job in self.involved)

    def __getitem__(self, runs: slice) -> Request:
        return replace(self, jobs=self.jobs[runs], wanted=self.wanted[runs], absent=self.absent[runs])

    def example(self, run: int, index: int) -> Example:
        return self.jobs[run].prompts.examples[index]


def read_of(wanted: Wanted) -> Read | None:
    if isinstance(wanted, Generation):
        return wanted.first
    return wanted if isinstance(wanted, Read) else None
