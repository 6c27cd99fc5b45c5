"""Saving is apart from batching: one batch may finish many pieces, and one piece may take many batches."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from mechplan.core.store.arrays import LARGE_BYTES
from mechplan.core.store.folder import Folder, Piece
from mechplan.engine import progress, spot_check
from mechplan.engine.gradients.passes import Found
from mechplan.engine.session import Session

DRAFT_SECONDS = 20  # of work, after which unfinished pieces are saved too
OnPairs = Callable[[Sequence[int]], Iterator[Found]]  # what it finds is numbered within the pairs that it is given
Rows = Mapping[int, Float[np.ndarray, "figure"]]  # by pair


class Filling:
    """A piece, and the pairs that it still lacks. It starts from what the folder has of it."""

    def __init__(self, folder: Folder, name: str, pairs: range):
        self.folder = folder
        self.name = name
        self.pairs = pairs
        self.piece: Piece = folder.load(name) or {}
        self._draft_name = f"{name}-draft"
        draft = None if self.piece else folder.load(self._draft_name)
        self._rows = dict(zip(draft["pairs"], draft["figures"], strict=True)) if draft else {}
        self._executors = set(draft["executors"]) if draft else set()

    def missing(self) -> list[int]:
        return [] if self.piece else [pair for pair in self.pairs if pair not in self._rows]

    def rows(self) -> Rows:
        return dict(zip(self.pairs, self.piece["figures"], strict=True)) if self.piece else self._rows

    def add(self, rows: Rows, executors: Iterable[str]) -> None:
        """Take those of the rows that are this piece's, and save it if that makes it whole."""
        if own := {pair: rows[pair] for pair in self.missing() if pair in rows}:
            self._rows |= own
            self._executors.update(executors)
            if not self.missing():
                self.finish(self._held())

    def save_draft(self) -> None:
        if self._rows and self.folder.path is not None:
            self.folder.save(self._draft_name, {**self._held(), "pairs": sorted(self._rows)})

    def finish(self, piece: Piece) -> None:
        self.piece = piece
        self._rows = {}
        self.folder.save(self.name, self.piece)
        self.folder.discard(self._draft_name)
        if self.piece["figures"].nbytes >= LARGE_BYTES:  # mapped, it takes no memory
            self.piece = self.folder.load(self.name) or self.piece

    def _held(self) -> Piece:
        figures = np.stack([self._rows[pair] for pair in sorted(self._rows)])
        return {"figures": figures, "executors": sorted(self._executors)}


Works = Sequence[tuple[OnPairs, Sequence[Filling]]]


def check(session: Session, works: Works, folder: Folder, label: str) -> None:
    """Spot-check a few saved pairs, of the last work that has any."""
    saved = ((work, dict(row for piece in pieces for row in piece.rows().items())) for work, pieces in works[::-1])
    trials = (trial for work, rows in saved for trial in spot_check.on_pairs(work, rows))
    spot_check.of_items(session, trials, folder, label)


def fill(session: Session, works: Works, label: str) -> None:
    """Run each work on the pairs that its pieces lack."""
    total = sum(len(piece.pairs) for _, pieces in works for piece in pieces)
    left = sum(len(piece.missing()) for _, pieces in works for piece in pieces)
    # On a CPU a larger batch is no faster, and has more padding.
    apart = session.adapter.device.type == "cpu"
    with progress.bar(session.runtime, label, total, total - left) as bar:
        for work, pieces in works:
            for together in [[piece] for piece in pieces] if apart else [pieces]:
                _fill_together(session, work, together, bar.update)


def _fill_together(session: Session, work: OnPairs, pieces: Sequence[Filling], count: Callable[[int], object]) -> None:
    pairs = [pair for piece in pieces for pair in piece.missing()]
    drafted = time.monotonic()
    for numbers, figures in work(pairs) if pairs else ():
        rows = {pairs[number]: row for number, row in zip(numbers, figures, strict=True)}
        for piece in pieces:
            piece.add(rows, session.executors)
        if time.monotonic() - drafted >= DRAFT_SECONDS:
            for piece in pieces:
                piece.save_draft()
            drafted = time.monotonic()
        count(len(rows))
