"""Bringing many examples' values to the CPU, with few waits for the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

BATCH_BYTES = 2**25

Row = Sequence[Float[Tensor, "..."]]


def downloaded(rows: Iterable[Row]) -> Iterator[Row]:
    """Each row on the CPU. A row is one example's tensors, of any shapes, with one dtype and device."""
    flats: list[Tensor] = []
    shapes: list[list[torch.Size]] = []
    held = 0
    for row in rows:
        if not flats and all(x.device.type == "cpu" for x in row):
            yield row
            continue
        # Copied now, because a view would keep the whole of its pass in memory.
        flats.append(torch.cat([x.flatten() for x in row]))
        shapes.append([x.shape for x in row])
        held += flats[-1].nbytes
        if held >= BATCH_BYTES:
            yield from _unpacked(flats, shapes)
            flats, shapes, held = [], [], 0
    if flats:
        yield from _unpacked(flats, shapes)


def _unpacked(flats: list[Float[Tensor, "number"]], shapes: Sequence[Sequence[torch.Size]]) -> Iterator[Row]:
    sizes = [shape.numel() for row in shapes for shape in row]
    parts = iter(torch.cat(flats).cpu().split(sizes))
    for row in shapes:
        yield [next(parts).view(shape) for shape in row]
