"""A checksum of every bit of a tensor, computed where the tensor lies, and the same on any device.

The bits are laid out as a table of 32-bit integers, whose rows and columns are summed. Sums of integers don't
depend on their order, and any change to fewer than four entries alters one. Only the sums leave the device.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Int
from torch import Tensor

WIDTH = 4093  # a prime, so that no matrix lines up with the table: negating or doubling one would then cancel
CACHED_ROWS = 64  # on a CPU, the second sum finds these still in the cache
TENSORS_AT_ONCE = 256
SMALL = 2**16


def checksums(tensors: Sequence[Tensor]) -> list[str]:
    """One for each tensor. Many share one wait for the device."""
    found = []
    for first in range(0, len(tensors), TENSORS_AT_ONCE):
        some = [_dense(tensor) for tensor in tensors[first : first + TENSORS_AT_ONCE]]
        for tensor, sums in zip(some, _downloaded([_sums(tensor) for tensor in some]), strict=True):
            digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)} {_order(tensor)}".encode())
            digest.update(sums.numpy().data)
            found.append(digest.hexdigest()[:24])
    return found


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        return torch.tensor(tensor.shape, device="cpu")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _order(tensor: Tensor) -> list[int]:
    """The axes in the order of reading. A large transposed matrix is read as it lies, since a copy is slow."""
    axes = list(range(tensor.ndim))
    if tensor.numel() <= SMALL or tensor.is_contiguous():
        return axes
    return sorted(axes, key=lambda axis: -tensor.stride()[axis])


def _sums(tensor: Tensor) -> Int[Tensor, "sum"]:
    """The rows' sums, the columns' sums, and what is left over as it is."""
    words = _words(tensor.permute(_order(tensor)).contiguous().view(-1))
    whole = len(words) - len(words) % WIDTH
    if not whole:
        return words
    table = words[:whole].view(-1, WIDTH)
    rows = []
    columns = None
    for block in table.split(CACHED_ROWS) if table.device.type == "cpu" else [table]:
        rows.append(block.sum(1, dtype=torch.int32))
        own = block.sum(0, dtype=torch.int32)
        columns = own if columns is None else columns.add_(own)
    assert columns is not None
    return torch.cat([*rows, columns, words[whole:]])


def _words(flat: Tensor) -> Int[Tensor, "word"]:
    if not len(flat):
        return flat.new_zeros(0, dtype=torch.int32)
    octets = flat.as_strided(flat.shape, [1]).view(torch.uint8)  # a lone number may have any stride
    if len(octets) % 4 or octets.storage_offset() % 4:
        octets = torch.cat([octets, octets.new_zeros(-len(octets) % 4)])
    return octets.view(torch.int32)


def _downloaded(parts: Sequence[Tensor]) -> Iterator[Tensor]:
    by_device: dict[torch.device, list[Tensor]] = {}
    for part in parts:
        by_device.setdefault(part.device, []).append(part)
    here = {
        device: iter(own if device.type == "cpu" else torch.cat(own).cpu().split([len(part) for part in own]))
        for device, own in by_device.items()
    }
    return (next(here[part.device]) for part in parts)
