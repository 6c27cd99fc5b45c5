"""A metric's number for each cell of a request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int

from mechplan.core.errors import InputError, brief
from mechplan.core.metrics import Answers, Metric, Sampling
from mechplan.engine.execute import execute
from mechplan.engine.executors.blocks import Block, own_copy
from mechplan.engine.planning.chunks import Pending
from mechplan.engine.planning.jobs import Request
from mechplan.engine.planning.rows_apart import check_metric_apart

if TYPE_CHECKING:
    from mechplan.engine.run import Run


class Scores(NamedTuple):
    runs: Int[np.ndarray, "cell"]
    examples: Int[np.ndarray, "cell"]
    values: Float[np.ndarray, "cell"]


def scores(run: Run, request: Request, cells: Pending, metric: Metric, label: str) -> Iterator[Scores]:
    """As they are done. Cells that are known to equal one unedited example are computed once between them."""
    cells = cells & ~request.absent
    copies = _Copies(request, cells)
    for found in execute(run, request, cells & ~copies.cells, partial(_scored, request, metric), label):
        yield found
        yield from copies.of(found)


def all_scores(
    run: Run, request: Request, cells: Pending, metric: Metric, label: str
) -> Float[np.ndarray, "run example"]:
    """NaN for the cells that are not asked for, or not measured."""
    values = np.full(cells.shape, np.nan)
    for found in scores(run, request, cells, metric, label):
        values[found.runs, found.examples] = found.values
    return values


class _Copies:
    """For each unedited cell, the first that has the same example. The others are copies of that one."""

    def __init__(self, request: Request, cells: Pending):
        unedited = request.unedited & cells
        self.originals = np.full(cells.shape, -1, dtype=np.int32)
        groups: dict[Any, list[int]] = {}
        for number, job in enumerate(request.jobs):
            groups.setdefault(job.prompts, []).append(number)
        for runs in map(np.array, groups.values()):
            self.originals[runs] = np.where(unedited[runs], runs[unedited[runs].argmax(0)], -1)
        self.cells = unedited & (self.originals != np.arange(len(cells))[:, None])

    def of(self, found: Scores) -> Iterator[Scores]:
        original = self.originals[found.runs, found.examples] == found.runs
        runs, examples, values = (column[original] for column in found)
        copies, which = np.nonzero(self.cells[:, examples] & (self.originals[:, examples] == runs))
        if len(copies):
            yield Scores(copies, examples[which], values[which])


def _scored(request: Request, metric: Metric, block: Block) -> Scores:
    values = [_totals(request, block, read, value) for read, value in zip(metric.reads, block.values, strict=True)]
    if (fn := metric.on_blocks) is not None:
        check_metric_apart(metric, values)
        returned = fn(*values)
        numbers = _numbers(metric, returned, (len(block.runs),))
    else:
        # What it returns may be a buffer that its next call alters.
        returned = [own_copy(metric.fn(*map(own_copy, own))) for own in zip(*values, strict=True)]
        numbers = _each_number(metric, returned)
    if numbers is None or not np.isfinite(numbers).all():
        cell = 0 if numbers is None else int(np.isfinite(numbers).argmin())
        where = request.example(block.runs[cell], block.examples[cell]).where
        shown = brief(returned if numbers is None else returned[cell])
        each = f" for each of the block's {len(block.runs)} examples" if metric.batched else ""
        raise InputError(f'{where}: the metric "{metric.name}" returned {shown}. Return one finite number{each}.')
    return Scores(block.runs, block.examples, numbers)


def _totals(request: Request, block: Block, read: Any, value: Any) -> Any:
    return read.totals(value, map(request.example, block.runs, block.examples)) if isinstance(read, Answers) else value


def _each_number(metric: Metric, returned: Sequence[Any]) -> Float[np.ndarray, "cell"] | None:
    """NaN for what is not a number. Tensors that are alike come down together."""
    if _stackable(returned):
        numbers = _numbers(metric, torch.stack(list(returned)), (len(returned),))
        return np.full(len(returned), np.nan) if numbers is None else numbers
    each = [_numbers(metric, one, ()) for one in returned]
    return np.array([np.nan if number is None else number for number in each])


def _stackable(returned: Sequence[Any]) -> bool:
    tensors = all(isinstance(one, torch.Tensor) for one in returned)
    return tensors and len({(one.shape, one.device) for one in returned}) == 1


def _numbers(metric: Metric, returned: Any, shape: tuple[int, ...]) -> Float[np.ndarray, "*cell"] | None:
    """What a metric returned, as an array of this shape, if it is one. A metric of text may score each sample."""
    if isinstance(returned, torch.Tensor):
        returned = returned.detach().cpu()  # first, since some devices have no float64
    elif isinstance(returned, list | tuple) and returned and _stackable(returned):
        returned = torch.stack(list(returned)).detach().cpu()
    try:
        array = torch.as_tensor(returned, dtype=torch.float64, device="cpu").numpy()
    except (TypeError, ValueError, RuntimeError):
        return None
    if any(isinstance(read, Sampling) and array.shape == (*shape, read.samples) for read in metric.reads):
        return array.mean(-1)
    one_each = array.size == np.prod(shape) and (array.size == 1 or array.shape[:1] == shape)
    return array.reshape(shape) if one_each else None
