"""What an executor hands over: the values of some cells, in float32 and on one device, and never an overflow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechplan.core.metrics import Column
from mechplan.engine.planning.chunks import Chunk
from mechplan.engine.planning.jobs import Read
from mechplan.engine.session import Session

Cells = Int[np.ndarray, "cell"]  # by their places in a chunk
Advance = Callable[[float], Any]  # reports one more share of a chunk's work as done


class Overflow(Exception):
    """A cell of a request gave a value that is not finite."""

    def __init__(self, chunk: Chunk, cell: int):
        self.run = int(chunk.runs[cell])
        self.example = int(chunk.examples[cell])


class Block(NamedTuple):
    """Cells whose values have the same shapes. Each value is a tensor or a list, with an entry for each cell."""

    runs: Int[np.ndarray, "cell"]
    examples: Int[np.ndarray, "cell"]
    values: Sequence[Any]


def block_of(session: Session, chunk: Chunk, cells: Cells, values: Sequence[Any]) -> Block:
    """`values` has an entry for each thing that the chunk wants. Those for columns are filled in here."""
    sites = any(isinstance(kind, Read) and kind.terms is None for kind in chunk.kinds)
    home = session.adapter.device if sites else torch.device("cpu")
    finished = []
    peaks = []
    for kind, value in zip(chunk.kinds, values, strict=True):
        if isinstance(kind, Column):
            value = [_entry(chunk.example(cell).columns[kind.name], home) for cell in cells.tolist()]
        elif isinstance(kind, Read):
            if kind.readout is not None:
                with session.adapter.evaluating():
                    value = kind.readout.read(value)
            value = (value.float() if value.is_floating_point() else value).to(home)
            peaks.append(_peaks(value.reshape(len(cells), -1), kind.point.keyed))
        finished.append(value)
    finite = torch.stack(peaks).cpu().isfinite().all(0).numpy() if peaks else np.ones(1, dtype=bool)
    if not finite.all():
        raise Overflow(chunk, int(cells[~finite].min()))
    return Block(chunk.runs[cells], chunk.examples[cells], finished)


def own_copy(value: Any) -> Any:
    """For a user's function, which may write to one example's slice, reshape it in place or keep it."""
    return value.clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor) else value


def _entry(given: Any, home: torch.device) -> Any:
    if not isinstance(given, Tensor):
        return given
    return (given.float() if given.is_floating_point() else given).to(home, copy=True)


def _peaks(values: Tensor, keyed: bool) -> Tensor:
    """Finite for a row that is sound. Attention scores are rightly minus infinity where they are masked."""
    values = values.float()
    if keyed:
        return values.amax(1)
    return torch.maximum(values.amax(1), -values.amin(1))  # abs() would copy them, which raises the peak memory
