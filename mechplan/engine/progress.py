"""A bar that moves with the work, and gives the time left."""

from __future__ import annotations

from tqdm.auto import tqdm

from mechplan.core.runtime import Runtime

DELAY_SECONDS = 2  # short work shows no bar
REDRAW_SECONDS = 0.2


def bar(runtime: Runtime, label: str, total: float, done: float = 0) -> tqdm:
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left",
        disable=not runtime.progress or done >= total,
        leave=False,
        delay=DELAY_SECONDS,
        mininterval=REDRAW_SECONDS,
        miniters=0,
        smoothing=0,  # passes differ in length, and the mean rate is the better guide
    )
