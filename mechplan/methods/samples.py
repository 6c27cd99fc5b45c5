"""Text from several runs of one model, written in shared batches."""

from collections.abc import Sequence

from mechplan.core.metrics import Sample, Sampling
from mechplan.engine.execute import in_order, read_blocks
from mechplan.engine.run import Run


def generate_each(runs: Sequence[Run], sampling: Sampling) -> list[list[list[Sample]]]:
    """What `run.generate(sampling)` gives, for each of some runs of as many examples."""
    texts = in_order(read_blocks(runs, [sampling]), len(runs[0]))
    return [[next(texts)[0] for _ in range(len(run))] for run in runs]
