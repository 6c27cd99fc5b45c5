"""Long work as named pieces, each saved when it is done."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from mechplan.core.store.folder import Folder, Piece
from mechplan.engine import progress
from mechplan.engine.cluster import pool
from mechplan.engine.session import Session

Tasks = Mapping[str, Callable[[], Piece]]


def complete(session: Session, tasks: Tasks, folder: Folder, label: str) -> list[Piece]:
    """Every task's piece, in order. A name must identify its piece's content: a saved one is not computed again."""
    done = {name: piece for name in tasks if (piece := folder.load(name)) is not None}
    left = {name: task for name, task in tasks.items() if name not in done}
    for name, piece in computed(session, left, label, len(done)):
        folder.save(name, piece)
        done[name] = piece
    return [done[name] for name in tasks]


def computed(session: Session, tasks: Tasks, label: str, done: int = 0) -> Iterator[tuple[str, Piece]]:
    """Each task's piece, as soon as it is finished. `done` counts the pieces that were before."""
    here = ((name, task()) for name, task in tasks.items())
    with progress.bar(session.runtime, label, done + len(tasks), done) as bar:
        for finished in pool.computed(session, tasks) if tasks and on_ray(session) else here:
            yield finished
            bar.update()


def on_ray(session: Session) -> bool:
    return bool(session.runtime.workers or session.runtime.ray)
