"""How much to run at once."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from mechplan.core.errors import InputError
from mechplan.engine.models.adapter import Adapter
from mechplan.engine.planning.jobs import Job

T = TypeVar("T")
GB = 2**30
CPU_BLOCK = 2**24  # one layer's keys; the allocator maps anything larger afresh each time, which is slow


@dataclass
class Budget:
    """Half of `bytes` is for what jobs keep, and half for the pass that is running."""

    adapter: Adapter
    bytes: float
    tokens: int  # in one pass; on a CPU, more would only fall out of its caches
    slack: int  # padding that costs about as much as one more pass

    @classmethod
    def of(cls, adapter: Adapter, memory_gb: float | None) -> Budget:
        on_cpu = adapter.device.type == "cpu"
        size = _default_bytes(adapter) if memory_gb is None else memory_gb * GB
        return cls(adapter, size, *((768, 24) if on_cpu else (32768, 1024)))

    def row_bytes(self, new: int, total: int, keep: bool) -> int:
        """The peak for one row with `new` tokens that attend to `total`."""
        cfg, heads = self.adapter.cfg, self.adapter.heads
        stream = new * (12 * cfg.d_model + 6 * (cfg.d_mlp or 0))
        attention = total * heads * (4 * new + 4 * cfg.d_head)
        return 4 * (stream + attention) + 2 * keep * total * state_bytes(self.adapter)

    def piece(self, total: int) -> int:
        """How many tokens of a long row to feed at a time."""
        count = min(self.tokens, 2048)
        while count > 16 and self.row_bytes(count, total, keep=False) > self.bytes / 4:
            count //= 2
        return count

    def rows(self, row_bytes: int) -> int:
        return max(1, int(self.bytes / 2 // row_bytes))

    def pack(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        """Batches of jobs with about as many new tokens. A recurrent layer allows no padding at all."""
        exact = bool(self.adapter.recurrent_layers)
        batch: list[Job] = []
        padding = prefix = 0
        for job in sorted(jobs, key=lambda j: (j.keep, j.start - j.stop, j.start * exact, j.layer, j.start)):
            if batch:
                head, width = batch[0], batch[0].stop - batch[0].start
                padding, prefix = padding + width - (job.stop - job.start), max(prefix, job.start)
                alike = job.keep == head.keep and (not exact or (job.start, job.stop) == (head.start, head.stop))
                room = self._room(width, prefix + width, job.keep)
                if not alike or padding > self.slack or len(batch) >= room:
                    yield batch
                    batch = []
            if not batch:
                padding, prefix = 0, job.start
            batch.append(job)
        if batch:
            yield batch

    def _room(self, new: int, total: int, keep: bool) -> int:
        rows = min(self.tokens // new, self.rows(self.row_bytes(new, total, keep)))
        keys = 4 * total * self.adapter.heads * self.adapter.cfg.d_head
        return min(rows, CPU_BLOCK // keys) if self.adapter.device.type == "cpu" else rows

    def halving(self, run: Callable[[Sequence[T]], None], batch: Sequence[T]) -> None:
        """Run a batch. On running out of memory, halve it and go on."""
        try:
            return run(batch)
        except (RuntimeError, MemoryError) as error:
            if not _out_of_memory(error):
                raise
            if len(batch) == 1 and self.tokens <= 16:
                raise InputError(
                    f"One prompt doesn't fit in the memory of {self.adapter.device}. "
                    "Use shorter prompts, a smaller dtype or a smaller model."
                ) from error
        self.bytes, self.tokens = self.bytes / 2, max(16, self.tokens // 2)
        torch.cuda.empty_cache()
        middle = (len(batch) + 1) // 2
        for half in filter(None, (batch[:middle], batch[middle:])):
            self.halving(run, half)


def state_bytes(adapter: Adapter) -> int:
    """The size of one token's keys and values in every layer."""
    return int(2 * adapter.layers * adapter.kv_heads * adapter.cfg.d_head * adapter.dtype.itemsize)


def release_freed() -> None:
    """Each piece of a long row needs larger tensors than the last, so glibc can't reuse the holes, and keeps them."""
    with suppress(AttributeError, OSError, TypeError):  # other C libraries
        ctypes.CDLL(None).malloc_trim(0)


def _out_of_memory(error: Exception) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)


def _default_bytes(adapter: Adapter) -> float:
    gpus = {weight.device for weight in adapter.model.parameters() if weight.is_cuda}
    if gpus:
        return 0.6 * min(_free_on(gpu) for gpu in gpus)
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which psutil doesn't see
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(GB, free / 2)


def _free_on(gpu: torch.device) -> int:
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
