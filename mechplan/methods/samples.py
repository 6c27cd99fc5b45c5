"""Text from several runs of one model, written in shared batches."""

from collections.abc import Sequence

from mechplan.core.metrics import Sample, Sampling
from mechplan.engine.execute import Request, execute
from mechplan.engine.run import Run


def generate_each(runs: Sequence[Run], sampling: Sampling) -> list[list[list[Sample]]]:
    """What `run.generate(sampling)` gives, for each run."""
    requests = [Request(run, index, (sampling,)) for run in runs for index in range(len(run))]
    texts = (value for reply in execute(runs[0].session, requests) for value in reply.values or ())
    return [[next(texts) for _ in range(len(run))] for run in runs]
