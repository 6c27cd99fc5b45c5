"""Long work as named pieces, each saved when it is done."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from tqdm.auto import tqdm

from mechplan.core.store.folder import Folder, Piece
from mechplan.engine.cluster import pool
from mechplan.engine.session import Session

Tasks = Mapping[str, Callable[[], Piece]]


def complete(session: Session, tasks: Tasks, folder: Folder, label: str) -> list[Piece]:
    """Every task's piece, in order. A name must identify its piece's content: a saved one is not computed again."""
    done = {name: piece for name in tasks if (piece := folder.load(name)) is not None}
    left = {name: task for name, task in tasks.items() if name not in done}
    hidden = not session.runtime.progress or not left
    with tqdm(
        desc=label, total=len(tasks), initial=len(done), unit="piece", disable=hidden, leave=False, delay=1
    ) as bar:
        for name, piece in _computed(session, left):
            folder.save(name, piece)
            done[name] = piece
            bar.update()
    return [done[name] for name in tasks]


def _computed(session: Session, tasks: Tasks) -> Iterator[tuple[str, Piece]]:
    if tasks and (session.runtime.workers or session.runtime.ray):
        return pool.computed(session, tasks)
    return ((name, task()) for name, task in tasks.items())
