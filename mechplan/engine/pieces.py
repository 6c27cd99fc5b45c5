"""Long work as named pieces, each saved when it is done."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from mechplan.core.errors import InputError
from mechplan.core.store.folder import Folder, Out, Piece, open_folder
from mechplan.engine import progress, spot_check
from mechplan.engine.cluster import pool
from mechplan.engine.models.identity import model_identity, released_identity
from mechplan.engine.models.precision import measured
from mechplan.engine.session import Session

Tasks = Mapping[str, Callable[[], Piece]]
Again = Callable[[Any, Piece], spot_check.Trials]  # from a task and its saved piece, some items of it anew


def run_folder(out: Out, session: Session, parts: Mapping[str, Any]) -> AbstractContextManager[Folder]:
    """The folder of the run that the model and these parts define. The weights are read only to claim one."""
    if isinstance(out, Folder):
        _check_same_model(out, session)
    if out is None or isinstance(out, Folder):
        return open_folder(out, {})
    adapter = session.adapter
    identity = {"model": model_identity(adapter), **parts}  # first, so that the others know its modules by name
    rounding = measured(adapter.dtype, adapter.device).rounding
    return open_folder(out, identity, lambda: {"model": released_identity(adapter)}, rounding, adapter.turn)


def _check_same_model(folder: Folder, session: Session) -> None:
    """Within a folder, work is named without its model, so another model would be given the first one's numbers."""
    held = folder.part("model")
    if held is not None and held[""] is not session.adapter.model:
        raise InputError(
            f"{folder.path} is the folder of another model's analysis. Give each model a folder of its own."
        )


def complete(session: Session, tasks: Tasks, folder: Folder, label: str, again: Again | None = None) -> list[Piece]:
    """Every task's piece, in order. A name must identify its piece's content: a saved one is not computed again.

    `again` is the spot-check. Work that only derives from other pieces needs none.
    """
    done = {name: piece for name in tasks if (piece := folder.load(name)) is not None}
    if done and again is not None:
        trials = (trial for name, piece in done.items() for trial in again(tasks[name], piece))
        spot_check.of_items(session, trials, folder, label)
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
