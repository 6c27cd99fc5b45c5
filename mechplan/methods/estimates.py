"""What attribution and edges share: work on a few pairs at a time, saved as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Float

from mechplan.core.errors import InputError, brief
from mechplan.core.metrics import Metric
from mechplan.core.result import Result
from mechplan.core.store.fingerprint import fingerprint
from mechplan.core.store.folder import Folder, Out, Piece, open_folder
from mechplan.engine import sweep
from mechplan.engine.gradients.passes import Batch, in_batches
from mechplan.engine.pieces import complete
from mechplan.engine.run import Run

PIECE_PAIRS = 16  # fixed, so that a run's pieces are the same on any machine
Figures = Float[np.ndarray, "figure pair"]
Work = Callable[["Paired"], Float[np.ndarray, "pair figure"]]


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

    @contextmanager
    def saving(self, out: Out, **settings: Any) -> Iterator[Paired]:
        identity = {"prompts": [self.base, self.donor], "metric": self.metric, "seed": self.seed, **settings}
        with open_folder(out, {"model": self.base.session.adapter.identity(), **identity}) as folder:
            yield replace(self, folder=folder)

    def figures(self, label: str, *works: Work) -> Figures:
        """Every work's figures, one after another."""
        count = len(self.base)
        parts = [self.subset(range(first, min(count, first + PIECE_PAIRS))) for first in range(0, count, PIECE_PAIRS)]
        tasks = [partial(_piece, work, replace(part, folder=Folder())) for work in works for part in parts]
        names = [f"{fingerprint(task) if self.folder.path else ''}-{number}" for number, task in enumerate(tasks)]
        pieces = complete(self.base.session, dict(zip(names, tasks, strict=True)), self.folder, label)
        self.base.session.executors |= {executor for piece in pieces for executor in piece["executors"]}
        blocks = [piece["figures"].T for piece in pieces]
        return np.block([blocks[first : first + len(parts)] for first in range(0, len(blocks), len(parts))])

    def result(
        self, values: np.ndarray, axes: Mapping[str, Sequence[Any]], ends: Figures | None = None, **facts: Any
    ) -> Result:
        """`ends` holds the base's scores and the donor's. With them, `values` are changes from the base."""
        facts = {**sweep.provenance(self.base, self.metric, self.seed, self.base.session.executors), **facts}
        axes = {**axes, "example": [example.id for example in self.base.examples]}
        if ends is None:
            return Result.from_arrays(values.astype(float), axes, provenance=facts)
        base, donor = ends.astype(float)
        return Result.from_arrays(base + values, axes, base, donor, facts)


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


def _in_batches(fn: Callable[[Batch], Any], paired: Paired) -> Float[np.ndarray, "pair figure"]:
    return in_batches(paired.base, paired.donor, paired.metric, fn)


def _piece(work: Work, paired: Paired) -> Piece:
    return {"figures": work(paired), "executors": sorted(paired.base.session.executors)}
