"""A metric's values for some runs: taken from a folder where they are saved, and computed here or on Ray where not."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from mechplan.core.metrics import Metric
from mechplan.core.store.folder import Folder, Piece
from mechplan.engine import ledger, outdated, pieces, spot_check
from mechplan.engine.ledger import Area, Ledger
from mechplan.engine.planning.binding import bind
from mechplan.engine.planning.chunks import Pending
from mechplan.engine.planning.jobs import Request
from mechplan.engine.scoring import Scores, scores

if TYPE_CHECKING:
    from mechplan.engine.run import Run

MOST_PIECES_A_TASK = 32
FEWEST_TASKS = 16


@dataclass(frozen=True)
class Scorer:
    """Runs that are compared on one metric, bound once. Cells that are `known`, and not NaN there, aren't computed."""

    runs: Sequence[Run]
    metric: Metric
    request: Request
    known: Float[np.ndarray, "run example"] | None = None

    @classmethod
    def of(cls, runs: Sequence[Run], metric: Metric) -> Scorer:
        return cls(runs, metric, bind(runs, metric.reads))

    def __getitem__(self, some: slice) -> Scorer:
        return Scorer(
            self.runs[some], self.metric, self.request[some], None if self.known is None else self.known[some]
        )

    @property
    def twins(self) -> Pending:
        """The cells that equal the first run's, where that is unedited."""
        base = self.runs[0]
        alike = [run.examples is base.examples and not base.placed and not base.hooks for run in self.runs]
        return self.request.unedited & np.array(alike)[:, None]

    def knowing(self, base: Float[np.ndarray, "example"] | None) -> Scorer:
        """With the first run's values, which were computed before."""
        return self if base is None else replace(self, known=np.where(self.twins, base, np.nan))

    @property
    def areas(self) -> list[Area]:
        whole_runs = any(run.hooks for run in self.runs)  # a raw hook may index the batch
        return ledger.areas(len(self.runs), len(self.runs[0]), self.metric, whole_runs)

    def complete(self, folder: Folder, label: str) -> Ledger:
        """Whatever stops the work, what is done of it is saved."""
        book = Ledger(folder, folder.name([self.runs, self.metric]), self.areas, self.request, self._is_outdated)
        spot_check.of_scores(self.runs, self.request, self.metric, book.values, folder)
        outdated.say_computed_again(book.outdated)
        try:
            if self.known is not None and (given := np.isfinite(self.known) & ~book.done).any():
                runs, examples = np.nonzero(given)
                book.record(Scores(runs, examples, self.known[given]), set())
            for found, executors in self._computed(~book.done, label):
                book.record(found, executors)
        finally:
            book.save()
        return book

    def _is_outdated(self, piece: Piece) -> bool:
        if "unembedding" in piece or not outdated.has_half_precision(self.runs[0].session):
            return False
        return outdated.was_rounded(self.request, "plain" in piece["executors"])

    def _computed(self, cells: Pending, label: str) -> Iterator[tuple[Scores, set[str]]]:
        session = self.runs[0].session
        if not pieces.on_ray(session):
            for found in scores(self.runs[0], self.request, cells, self.metric, label):
                yield found, {session.last_executor}
            return
        tasks = {str(number): self._task(cells, *area) for number, area in enumerate(self._tasks(cells))}
        for _, piece in pieces.computed(session, tasks, label):
            yield Scores(piece["runs"], piece["examples"], piece["values"]), set(piece["executors"])

    def _tasks(self, cells: Pending) -> Iterator[Area]:
        """On GPUs, neighbouring pieces go together, since a few examples cost as much as many."""
        areas = sorted((area for area in self.areas if cells[area].any()), key=lambda area: area[0].start)
        on_cpu = self.runs[0].session.adapter.device.type == "cpu"
        count = 1 if on_cpu else int(np.clip(len(areas) // FEWEST_TASKS, 1, MOST_PIECES_A_TASK))
        for runs, group in itertools.groupby(areas, key=lambda area: area[0]):
            blocks = [examples for _, examples in group]
            for first in range(0, len(blocks), count):
                yield runs, slice(blocks[first].start, blocks[first : first + count][-1].stop)

    def _task(self, cells: Pending, runs: slice, examples: slice) -> partial[Piece]:
        return partial(_piece, self.runs[runs], self.metric, runs.start, examples, cells[runs, examples])


def _piece(runs: Sequence[Run], metric: Metric, first_run: int, examples: slice, wanted: Pending) -> Piece:
    request = bind(runs, metric.reads)
    cells = np.zeros_like(request.absent)
    cells[:, examples] = wanted
    found = []
    executors = set()
    for some in scores(runs[0], request, cells, metric, "Piece"):
        found.append(some)
        executors.add(runs[0].session.last_executor)
    numbers, indices, values = map(np.concatenate, zip(*found, strict=True))
    return {"runs": first_run + numbers, "examples": indices, "values": values, "executors": sorted(executors)}
