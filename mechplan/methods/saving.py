"""What an analysis's tasks return, checked, and put in the form in which it is saved."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from mechplan.core.errors import InputError, brief
from mechplan.core.store.files import plain
from mechplan.core.store.folder import Piece
from mechplan.engine.pieces import Again
from mechplan.engine.run import Run
from mechplan.engine.spot_check import Trials

_SIZE = "_size"  # in a piece of `map`


def some(items: Sequence[Any] | Run, first: int, size: int) -> Any:
    which = slice(first, first + size)
    return items.subset(which) if isinstance(items, Run) else items[which]


def made(task: Callable[[], Any]) -> Piece:
    """A task's piece as it will be read back, so that a first run and a resumed one see the same."""
    return {name: _as_saved(value) for name, value in _as_dict(task()).items()}


def _as_dict(piece: Any) -> Mapping[str, Any]:
    if not isinstance(piece, Mapping) or not all(isinstance(name, str) for name in piece):
        raise InputError(f'A piece of work returned {brief(piece)}. Return a dict, as in {{"scores": scores}}.')
    return piece


def _as_saved(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else plain(value)


def checked(check: Again, task: Any, piece: Piece) -> Trials:
    return ((saved, made(partial(dict, fresh))) for saved, fresh in check(task.args[0], piece))


def mapped(fn: Callable[[Any], Any], size: int, has_rows: bool, items: Any) -> Piece:
    piece = {name: _as_saved(_stacked(value)) for name, value in _as_dict(fn(items)).items()}
    for name, rows in piece.items():
        is_listed = isinstance(rows, list) or np.ndim(rows) > 0
        if not is_listed or (has_rows and len(rows) != len(items)):
            raise InputError(f'For {len(items)} items, "{name}" is {brief(rows)}. Return a row for each item.')
    return {**piece, _SIZE: size}


def _stacked(rows: Any) -> Any:
    """A list of floats, or of arrays of one shape, as an array."""
    if not isinstance(rows, list) or not rows:
        return rows
    if all(isinstance(row, np.ndarray | torch.Tensor) for row in rows) and len({row.shape for row in rows}) == 1:
        return np.stack(list(map(_as_saved, rows)))
    return np.array(rows) if all(isinstance(row, float | np.floating) for row in rows) else rows


def check_size(name: str, size: int, pieces: Sequence[Piece]) -> None:
    if others := {piece.get(_SIZE, size) for piece in pieces} - {size}:
        raise InputError(
            f'"{name}" was saved {min(others)} items at a time, and size is now {size}. Keep the size, or use a new '
            "folder. To use less memory, set Runtime(memory_gb=...)."
        )


def row_by_row(fn: Callable[[Any], Piece], items: Any, piece: Piece) -> Trials:
    for row in range(len(items)):
        fresh = {name: rows for name, rows in fn(some(items, row, 1)).items() if name != _SIZE}
        yield {name: piece[name][row : row + 1] for name in fresh if name in piece}, fresh


def joined(pieces: Sequence[Piece]) -> Piece:
    def join(parts: list[Any]) -> Any:
        return (
            np.concatenate(parts)
            if all(isinstance(part, np.ndarray) for part in parts)
            else list(chain(*map(plain, parts)))
        )

    # A piece that an earlier version of a study saved may lack what the others have.
    names = [name for name in sorted(pieces[0] if pieces else ()) if all(name in piece for piece in pieces)]
    return {name: join([piece[name] for piece in pieces]) for name in names if name != _SIZE}
