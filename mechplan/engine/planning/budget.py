"""How much to run at once."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

from mechplan.engine.models.adapter import Adapter
from mechplan.engine.models.memory import DoesNotFit, is_out_of_memory
from mechplan.engine.planning.ragged import Numbers, alike
from mechplan.engine.planning.slots import Rows
from mechplan.engine.planning.trunks import AMPLE_SAVING

T = TypeVar("T")
GB = 2**30
CPU_BLOCK = 2**24  # one layer's keys; the allocator maps anything larger afresh each time, which is slow
CPU_WORK = 1e12  # weights times tokens that a small CPU gets through in under half a minute
LAYER_LAUNCH = 2e10  # a layer's weights times tokens that a GPU gets through while that layer is being launched
FEWEST_TOKENS = 16
FEWEST_BYTES = 2**12


@dataclass
class Budget:
    """Half of `bytes` is for the pass that is running. The rest is `kept`: once for examples, and once for runs."""

    adapter: Adapter
    bytes: float
    tokens: int  # in one pass; on a CPU, more would only fall out of its caches
    slack: int  # padding that costs about as much as one more pass
    smallest_saving: int  # tokens; sharing fewer costs more in passes than it saves
    unsaved_tokens: float  # how many may run before their results can be saved

    @classmethod
    def of(cls, adapter: Adapter, memory_gb: float | None) -> Budget:
        size = _default_bytes(adapter) if memory_gb is None else memory_gb * GB
        weights = sum(weight.numel() for weight in adapter.blocks[-1].parameters())
        if adapter.device.type == "cpu":
            unsaved = CPU_WORK / (weights * adapter.layers)
            return cls(adapter, size, int(np.clip(unsaved, 128, 768)), 24, 4, unsaved)
        return cls(adapter, size, 65536, int(np.clip(LAYER_LAUNCH / weights, 256, 65536)), AMPLE_SAVING, np.inf)

    @property
    def kept(self) -> float:
        return self.bytes / 4

    @property
    def width(self) -> int:
        return int(self.adapter.cfg.d_model)

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values in every layer."""
        adapter = self.adapter
        return int(2 * adapter.layers * adapter.kv_heads * adapter.cfg.d_head * adapter.dtype.itemsize)

    def row_bytes(self, new: int, total: Any, keep: bool) -> Any:
        """The peak for one row with `new` tokens that attend to `total`."""
        cfg, heads = self.adapter.cfg, self.adapter.heads
        stream = new * (12 * cfg.d_model + 6 * (cfg.d_mlp or 0))
        attention = total * heads * (4 * new + 4 * cfg.d_head)
        return 4 * (stream + attention) + (2 * total * self.token_bytes if keep else 0)

    def piece(self, total: int) -> int:
        """How many tokens of a long row to feed at a time."""
        count = min(self.tokens, 2048)
        while count > FEWEST_TOKENS and self.row_bytes(count, total, keep=False) > self.bytes / 4:
            count //= 2
        return count

    def rows(self, row_bytes: int) -> int:
        return max(1, int(self.bytes / 2 // row_bytes))

    def pack(self, rows: Rows, depths: Numbers) -> Iterator[Rows]:
        """Passes of rows with about as many new tokens, in order of depth. A recurrent layer allows no padding."""
        exact = (rows.stop, rows.start) if self.adapter.recurrent_layers else ()
        for group in alike(*exact, depths) if len(rows) else ():
            left = rows[group]
            left = left[np.lexsort((left.start, left.layer, -left.widths))]
            while len(left):
                batch = left[: self._room(left)]
                yield batch[np.lexsort((batch.known_heads, batch.layer))]
                left = left[len(batch) :]

    def _room(self, rows: Rows) -> int:
        """How many of these rows, which are widest first, one pass takes."""
        width = int(rows.stop[0] - rows.start[0])
        rows = rows[: max(1, self.tokens // width)]
        counts = np.arange(1, len(rows) + 1)
        totals = np.maximum.accumulate(rows.start) + width
        fits = counts * self.row_bytes(width, totals, keep=False) <= self.bytes / 2
        fits &= (width - rows.widths).cumsum() <= self.slack
        if self.adapter.device.type == "cpu":
            fits &= counts * 4 * totals * self.adapter.heads * self.adapter.cfg.d_head <= CPU_BLOCK
        return max(1, int(fits.sum()))

    def halve(self) -> bool:
        """Go on with less, after running out of memory. Returns whether there was anything left to give up."""
        if self.bytes <= FEWEST_BYTES and self.tokens <= FEWEST_TOKENS:
            return False
        self.bytes /= 2
        self.tokens = max(FEWEST_TOKENS, self.tokens // 2)
        _empty_cache(self.adapter.device)
        return True

    def halving(self, run: Callable[[Sequence[T]], None], batch: Sequence[T]) -> None:
        """Run a batch. On running out of memory, halve it and go on."""
        try:
            return run(batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if not self.halve() and len(batch) == 1:
            raise DoesNotFit(self.adapter.device)
        middle = (len(batch) + 1) // 2
        for half in filter(None, (batch[:middle], batch[middle:])):
            self.halving(run, half)


def release_freed() -> None:
    """Each piece of a long row needs larger tensors than the last, so glibc can't reuse the holes, and keeps them."""
    with suppress(AttributeError, OSError, TypeError):  # other C libraries
        ctypes.CDLL(None).malloc_trim(0)


def _empty_cache(device: torch.device) -> None:
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).empty_cache()


def _default_bytes(adapter: Adapter) -> float:
    gpus = {weight.device for weight in adapter.model.parameters() if weight.is_cuda}
    if gpus:
        return 0.6 * min(_free_on(gpu) for gpu in gpus)
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which psutil doesn't see
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    # Another accelerator, such as Apple's, is taken to share the machine's memory.
    return min(GB if adapter.device.type == "cpu" else 8 * GB, free / 2)


def _free_on(gpu: torch.device) -> int:
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
