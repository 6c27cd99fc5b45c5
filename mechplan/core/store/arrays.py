"""Arrays that may be larger than memory: written a slice at a time, and mapped from their files."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from mechplan.core.store.files import unwritable

LARGE_BYTES = 2**26
SLICE_VALUES = 2**20
_KINDS = {"f": "F", "i": "I", "u": "U"}
# By their names in safetensors.
_DTYPES = {f"{_KINDS[x.kind]}{8 * x.itemsize}": x for x in map(np.dtype, "efdbhiqBHIQ")} | {"BOOL": np.dtype(bool)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def as_safetensors(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> Iterator[bytes]:
    """The file's bytes, in slices. The library's own writers may hold a copy of every array."""
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # so that each array is aligned
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name in names:
        array = arrays[name]
        dtype = _NAMES[array.dtype.newbyteorder("=")]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield from _slices(arrays[name])


def _slices(array: np.ndarray) -> Iterator[bytes]:
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for part in np.nditer(array, flags, op_dtypes=array.dtype.newbyteorder("<"), order="C", buffersize=SLICE_VALUES):
        yield np.asarray(part).tobytes()


def mapped_arrays(path: Path) -> dict[str, np.ndarray]:
    """The large arrays of a safetensors file that the library has found valid."""
    if os.name != "posix" or path.stat().st_size < LARGE_BYTES:  # Windows can't replace a file that is mapped
        return {}
    found = {}
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            first, stop = entry["data_offsets"]
            if stop - first >= LARGE_BYTES and entry["dtype"] in _DTYPES:
                found[name] = _mapped(
                    file, _DTYPES[entry["dtype"]].newbyteorder("<"), entry["shape"], 8 + length + first
                )
    return found


def gathered(rows: Iterable[np.ndarray], shape: tuple[int, ...], folder: Path | None) -> np.ndarray:
    """Rows of float64 as one array. A large one lies in the folder, in a file with no name that ends when it does."""
    dtype = np.dtype(float)
    if folder is None or math.prod(shape) * dtype.itemsize < LARGE_BYTES:
        return np.fromiter(rows, np.dtype((dtype, shape[1:])), shape[0])
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            # Not written through the map, where a full disk would kill the process.
            file.writelines(row.astype(dtype, copy=False).tobytes() for row in rows)
            file.flush()
            return _mapped(file, dtype, shape, 0)
    except OSError as error:
        raise unwritable(folder, error) from None


def _mapped(file: IO[bytes], dtype: np.dtype, shape: Iterable[int], offset: int) -> np.ndarray:
    """A page is copied into memory when it is written to. If the system can't promise that, it is read-only."""
    try:
        return np.asarray(np.memmap(file, dtype, "c", offset, tuple(shape)))
    except OSError:
        return np.asarray(np.memmap(file, dtype, "r", offset, tuple(shape)))
