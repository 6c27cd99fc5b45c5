"""A head sweep on ten times the pairs, under a memory budget."""

from collections.abc import Iterator

from benchmarks.harness import Line
from benchmarks.sweeps import GPT2, ours, short_pairs, warmed

import mechplan as mp


def run(quick: bool) -> Iterator[Line]:
    model, count = warmed(GPT2), 1 if quick else 8
    budget = mp.Runtime(memory_gb=0.5, progress=False)
    # The short sweep runs before and after the long one, since a machine's speed drifts.
    timings = [ours(model, short_pairs(n, model), "heads", runtime=budget) for n in (count, 10 * count, count)]
    before, many, after = (timing.seconds for timing in timings)
    growth = 2 * many / (before + after)
    peak = max(timing.peak_mb for timing in timings)
    yield Line(
        "heads, ten times the pairs",
        f"{growth:.1f} times as long ({many:.1f} s against {before:.1f} s and {after:.1f} s); "
        f"peak +{peak:.0f} MB of a 512 MB budget; target 11 times",
        growth <= 11 and peak <= 512,
    )
