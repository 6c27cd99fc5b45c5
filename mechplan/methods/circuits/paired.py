"""What attribution and edges share: work on pairs, in pieces that are saved as they finish."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Float

from mechplan.core.errors import InputError, brief
from mechplan.core.groups import groups_of
from mechplan.core.intervals import Intervals
from mechplan.core.metrics import Metric
from mechplan.core.store.folder import Folder, Out, Piece
from mechplan.engine import noise, outdated, sweep
from mechplan.engine.gradients.passes import Batch, Found, in_batches
from mechplan.engine.gradients.saving import Filling, check, fill
from mechplan.engine.pieces import computed, on_ray, run_folder
from mechplan.engine.planning.binding import bind
from mechplan.engine.run import Run
from mechplan.results.result import Result

PIECE_PAIRS = 16  # fixed, so that a run's pieces are the same on any machine
Figures = Float[np.ndarray, "figure pair"]
Pieces = list[Float[np.ndarray, "_pair _figure"]]
Work = Callable[["Paired"], Iterator[Found]]


@dataclass(frozen=True)
class Paired:
    """Some pairs' runs, their metric, and the folder that keeps finished work."""

    base: Run
    donor: Run
    metric: Metric
    seed: int
    folder: Folder = Folder()

    def subset(self, which: Sequence[int] | np.ndarray) -> Paired:
        base, donor = self.base.subset(which), self.donor.subset(which)
        return replace(self, base=base, donor=donor, metric=self.metric.subset(which))

    @property
    def intervals(self) -> Intervals:
        return Intervals(groups_of(self.base.examples), self.seed)

    def ends(self) -> Float[np.ndarray, "2 pair"]:
        """The base's scores and the donor's."""
        return np.stack([run.measure(self.metric, out=self.folder).values.values for run in (self.base, self.donor)])

    @contextmanager
    def saving(self, out: Out, **settings: Any) -> Iterator[Paired]:
        identity = {"prompts": [self.base, self.donor], "metric": self.metric, "seed": self.seed, **settings}
        with run_folder(out, self.base.session, identity) as folder:
            yield replace(self, folder=folder)

    def figures(self, label: str, *works: Work) -> Figures:
        """Every work's figures, one after another."""
        return np.block([[piece.T for piece in pieces] for pieces in self.pieces(label, *works)])

    def pieces(self, label: str, *works: Work) -> list[Pieces]:
        """Each work's figures, a few pairs to an array. Large ones are mapped from the folder."""
        session = self.base.session
        everyone = range(len(self.base))
        spans = [everyone[first : first + PIECE_PAIRS] for first in everyone[::PIECE_PAIRS]]
        parts = [replace(self.subset(span), folder=Folder()) for span in spans]
        tasks = [partial(_piece, work, part) for work in works for part in parts]
        names = [f"{self.folder.name(task)}-{number}" for number, task in enumerate(tasks)]
        is_half = outdated.has_half_precision(session)
        if is_half and any(map(self.folder.is_released, names)) and self._was_rounded():
            outdated.discard_released(self.folder, names)
        fillings = {name: Filling(self.folder, name, span) for name, span in zip(names, cycle(spans), strict=False)}
        rows = _in_rows(list(fillings.values()), len(spans))
        filled = [(partial(self._on, work), row) for work, row in zip(works, rows, strict=True)]
        check(session, filled, self.folder, label)
        if on_ray(session):
            left = {name: task for name, task in zip(names, tasks, strict=True) if not fillings[name].piece}
            for name, piece in computed(session, left, label, len(tasks) - len(left)):
                fillings[name].finish(piece)
        else:
            fill(session, filled, label)
        session.executors |= {executor for filling in fillings.values() for executor in filling.piece["executors"]}
        return [[filling.piece["figures"] for filling in row] for row in rows]

    def _was_rounded(self) -> bool:
        return outdated.was_rounded(bind([self.base], self.metric.reads))

    def _on(self, work: Work, pairs: Sequence[int]) -> Iterator[Found]:
        return work(self.subset(pairs))

    def result(
        self, values: np.ndarray, axes: Mapping[str, Sequence[Any]], ends: Figures | None = None, **facts: Any
    ) -> Result:
        """`ends` holds the base's scores and the donor's. With them, `values` are changes from the base."""
        return self.labelled(values.astype(float) + (0 if ends is None else ends[0]), axes, ends, **facts)

    def labelled(
        self, values: np.ndarray, axes: Mapping[str, Sequence[Any]], ends: Figures | None = None, **facts: Any
    ) -> Result:
        """A result that holds these very `values`, which are not changes."""
        facts = {**sweep.provenance(self.base, self.metric, self.seed, self.base.session.executors), **facts}
        if ends is not None:
            facts |= noise.facts(self.base, self.metric)
        axes = {**axes, "example": [example.id for example in self.base.examples]}
        base, donor = (None, None) if ends is None else ends.astype(float)
        return Result.from_arrays(values, axes, base, donor, facts)


def picked(pieces: Pieces, which: slice | np.ndarray) -> Figures:
    """Some of the figures, for all pairs."""
    return np.concatenate([piece[:, which] for piece in pieces]).T


def batched(fn: Callable[..., Any], *arguments: Any) -> Work:
    """Work that calls `fn(*arguments, batch)` on each batch of pairs."""
    return partial(_in_batches, partial(fn, *arguments))


def checked_steps(steps: Any) -> int:
    if not isinstance(steps, Integral) or steps < 1:
        raise InputError(f"steps is a whole number, 1 or more: found {brief(steps)}.")
    return int(steps)


def estimate_note(steps: int) -> str:
    where = "at the base" if steps == 1 else f"at {steps} points between the base's embeddings and the donor's"
    return f"These are first-order estimates, from gradients {where}. Check the strongest by exact patching."


def _in_rows(entries: list[Any], length: int) -> list[list[Any]]:
    return [entries[first : first + length] for first in range(0, len(entries), length)]


def _in_batches(fn: Callable[[Batch], Any], paired: Paired) -> Iterator[Found]:
    return in_batches(paired.base, paired.donor, paired.metric, fn)


def _piece(work: Work, paired: Paired) -> Piece:
    """One piece alone, as a Ray worker makes it. A piece's name is the digest of this call."""
    filling = Filling(Folder(), "", range(len(paired.base)))
    for pairs, figures in work(paired):
        filling.add(dict(zip(pairs, figures, strict=True)), paired.base.session.executors)
    return filling.piece
