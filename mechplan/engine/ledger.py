"""A sweep's values, saved in pieces. How they are saved is apart from how they are batched.

One pass may finish many pieces, and one piece may take many passes. The cells that are done of unfinished
pieces are kept in one more file, so that a kill loses only the last seconds' work.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np

from mechplan.core.metrics import Metric, Sampling
from mechplan.core.store.folder import Folder, Piece
from mechplan.engine.planning.jobs import Request
from mechplan.engine.scoring import Scores

# Fixed, so that a run's pieces are the same on any machine and in every release.
PIECE_CELLS = 1536
PIECE_EXAMPLES = 8
PIECE_VARIANTS = 256
SAVE_SECONDS = 10

Area = tuple[slice, slice]  # runs and examples


def areas(runs: int, count: int, metric: Metric, whole_runs: bool) -> list[Area]:
    """The cells of each piece, for runs of `count` examples."""
    cost = max([1, *(read.samples * read.max_tokens // 8 for read in metric.reads if isinstance(read, Sampling))])
    variants = min(runs, PIECE_VARIANTS, max(2, PIECE_CELLS // cost))
    examples = count if whole_runs else max(PIECE_EXAMPLES if cost == 1 else 1, PIECE_CELLS // (variants * cost))
    return [
        (slice(v, v + variants), slice(e, min(count, e + examples)))
        for e in range(0, count, examples)
        for v in range(0, runs, variants)
    ]


class Ledger:
    """`name` identifies the runs and the metric. `outdated` counts the saved pieces that were left unused."""

    def __init__(
        self, folder: Folder, name: str, pieces: Sequence[Area], request: Request, is_outdated: Callable[[Piece], bool]
    ):
        self.folder = folder
        self.name = name
        self.unedited = request.unedited
        self.values = np.full(request.absent.shape, np.nan)
        self.done = request.absent.copy()
        self.executors: set[str] = set()
        self.outdated = 0
        self._is_outdated = is_outdated
        self._unsaved = [area for area in pieces if not self._load(area)]
        self._load_unfinished()
        self._saved_at = time.monotonic()

    def _piece_name(self, area: Area) -> str:
        return f"{self.name}-{area[0].start}-{area[1].start}"

    def _load(self, area: Area) -> bool:
        piece = self.folder.load(self._piece_name(area))
        if piece is None:
            return False
        if self._is_outdated(piece):
            self.outdated += 1
            return False
        self.values[area] = piece["values"]
        self.done[area] = True
        self.executors.update(piece["executors"])
        return True

    def _load_unfinished(self) -> None:
        if (piece := self.folder.load(f"{self.name}-unfinished")) is not None:
            self.values.flat[piece["cells"]] = piece["values"]
            self.done.flat[piece["cells"]] = True
            self.executors.update(piece["executors"])

    def record(self, scores: Scores, executors: set[str]) -> None:
        self.values[scores.runs, scores.examples] = scores.values
        self.done[scores.runs, scores.examples] = True
        self.executors |= executors
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        begun = self.executors or self.done.all()  # a run that is refused at once leaves its folder free
        if self.folder.path is None or not begun:
            return
        for area in self._unsaved:
            if self.done[area].all():
                self._write(self._piece_name(area), {"values": self.values[area], "unedited": self.unedited[area]})
        self._unsaved = [area for area in self._unsaved if not self.done[area].all()]
        unfinished = np.zeros_like(self.done)
        for area in self._unsaved:
            unfinished[area] = self.done[area] & np.isfinite(self.values[area])
        if unfinished.any():
            self._write(
                f"{self.name}-unfinished", {"cells": np.flatnonzero(unfinished), "values": self.values[unfinished]}
            )
        else:
            self.folder.discard(f"{self.name}-unfinished")
        self._saved_at = time.monotonic()

    def _write(self, name: str, piece: Piece) -> None:
        self.folder.save(name, {**piece, "executors": sorted(self.executors), "unembedding": "float32"})
