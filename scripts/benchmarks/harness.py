"""Timing two ways of doing one job, and measuring their memory."""

import gc
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import torch

from mechplan.engine.planning.budget import release_freed


class Timing(NamedTuple):
    value: Any
    seconds: float
    peak_mb: float  # above what was in use at the start


class Line(NamedTuple):
    """One line of the benchmark's table. `met` is None where there is no target."""

    name: str
    figures: str
    met: bool | None = None


def apart(function: Callable[..., Any], *arguments: Any, **variables: str) -> Any:
    """Calls it in a new process, where earlier work has left nothing behind, with these environment variables."""
    with mock.patch.dict(os.environ, variables), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def timed(work: Callable[[], Any]) -> Timing:
    gc.collect()
    release_freed()  # or work that fits in freed memory would seem to take none
    process, done = psutil.Process(), threading.Event()
    used = torch.cuda.memory_allocated if torch.cuda.is_available() else lambda: process.memory_info().rss
    samples = [used()]

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(used())

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    try:
        value = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    finally:
        done.set()
        watcher.join()
    return Timing(value, seconds, (max(*samples, used()) - samples[0]) / 2**20)


def compare(name: str, ours: Timing, theirs: Timing, target: float | None = None, tolerance: float = 1e-4) -> Line:
    """Their time over ours. Both values are arrays of one shape, and must agree within the tolerance."""
    ratio = theirs.seconds / ours.seconds
    difference = float(np.abs(np.asarray(ours.value, dtype=float) - np.asarray(theirs.value, dtype=float)).max())
    figures = (
        f"{ratio:.1f}x ({ours.seconds:.1f} s against {theirs.seconds:.1f} s; peak +{ours.peak_mb:.0f} MB against "
        f"+{theirs.peak_mb:.0f} MB; largest difference {difference:.1e})"
    )
    if target is None:
        return Line(name, figures, None if difference <= tolerance else False)
    return Line(name, f"{figures}; target {target:g}x", ratio >= target and difference <= tolerance)


def compare_sampled(name: str, ours: Timing, theirs: Timing, same: bool, target: float) -> Line:
    """Two samplers draw different random numbers, so `same` says whether their greedy texts agree."""
    ratio = theirs.seconds / ours.seconds
    figures = (
        f"{ratio:.1f}x ({ours.seconds:.1f} s against {theirs.seconds:.1f} s; peak +{ours.peak_mb:.0f} MB against "
        f"+{theirs.peak_mb:.0f} MB; greedy text {'agrees' if same else 'DIFFERS'}); target {target}x"
    )
    return Line(name, figures, same and ratio >= target)
