"""A metric over variants and examples, in pieces that are saved as they finish."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float

from mechplan.core.edits import Edit
from mechplan.core.errors import InputError, brief
from mechplan.core.metrics import Metric, Sampling
from mechplan.core.report import Report
from mechplan.core.result import Result, check_contrast
from mechplan.core.sites import resid
from mechplan.core.store.fingerprint import fingerprint
from mechplan.core.store.folder import Folder, Out, Piece, open_folder
from mechplan.engine.execute import Request, execute, validate
from mechplan.engine.pieces import complete

if TYPE_CHECKING:
    from mechplan.engine.run import Run

# Fixed, so that a run's pieces are the same on any machine.
PIECE_CELLS = 1536
PIECE_EXAMPLES = 8
PIECE_VARIANTS = 256
PACKAGES = ("mechplan", "torch", "transformer-lens", "transformers", "numpy")


def measure(run: Run, metric: Metric, out: Out, seed: int) -> Result:
    _check(run, [run], metric)
    with open_folder(out, _identity(out, run, [run], metric, seed)) as folder:
        values, _, executors = _scores([run], metric, folder, metric.name)
        facts = provenance(run, metric, seed, executors)
        return saved(Result.from_arrays(values[0], {"example": _ids(run)}, provenance=facts), out, folder)


def sweep(
    base: Run,
    variant: Callable[..., Any],
    over: Mapping[str, Iterable[Any]],
    metric: Metric,
    donor: Run | None,
    title: str,
    out: Out,
    seed: int,
) -> Result:
    axes = _axes(over)
    cells = [_as_run(base, variant(*labels)) for labels in itertools.product(*axes.values())]
    runs, ends = [run for run in cells if run is not None], [base] if donor is None else [base, donor]
    if base.session.adapter.dtype.itemsize < 4:
        runs.append(base.edit(Edit(resid(0), torch.clone)))  # changes nothing, and so shows the noise floor
    _check(base, [*ends, *runs], metric)
    with open_folder(out, {**_identity(out, base, [*ends, *runs], metric, seed), "axes": list(axes.items())}) as folder:
        anchors, scores, executors = _beside_ends(ends, runs, metric, folder, title or "Sweep")
        measured = np.array([run is not None for run in cells])
        values = np.full((len(cells), len(base)), np.nan)
        values[measured] = scores[: measured.sum()]
        facts = {**provenance(base, metric, seed, executors), "title": title, "labels": _labels(base, axes)}
        if len(scores) > measured.sum():
            facts["noise_floor"] = float(np.abs(scores[-1] - anchors[0]).max())
        shaped = values.reshape(*map(len, axes.values()), len(base))
        result = Result.from_arrays(
            shaped, {**axes, "example": _ids(base)}, anchors[0], None if donor is None else anchors[1], facts
        )
        return saved(result, out, folder)


def _beside_ends(
    ends: Sequence[Run], runs: Sequence[Run], metric: Metric, folder: Folder, label: str
) -> tuple[Float[np.ndarray, "end example"], Float[np.ndarray, "run example"], set[str]]:
    """The base's and the donor's values, and the variants'. A long sweep checks the contrast before it starts."""
    short = len(_blocks([*ends, *runs], metric)) == 1
    first = [*ends, *runs] if short else ends
    values, unedited, executors = _scores(first, metric, folder, label if short else "Unedited")
    anchors, scores, unedited = values[: len(ends)], values[len(ends) :], unedited[len(ends) :]
    if len(ends) == 2:
        check_contrast(*anchors)
    if runs and not short:
        scores, unedited, more = _scores(runs, metric, folder, label)
        executors |= more
    # Exactly the base's value, where rounding in another batch would give nearly that.
    base = ends[0]
    twins = np.array([run.examples is base.examples and not base.placed and not base.hooks for run in runs], dtype=bool)
    return anchors, np.where(unedited & twins[:, None], anchors[0], scores), executors


def provenance(run: Run, metric: Metric | None, seed: int, executors: Iterable[str]) -> dict[str, Any]:
    """Where a result's numbers come from."""
    facts = {
        **run.session.adapter.describe(),
        "prepend_bos": run.examples[0].encoder.prepend_bos,
        "executor": "+".join(sorted(executors)),
        "seed": seed,
        "versions": versions(),
    }
    if metric is not None:
        facts["metric"] = metric.name
        facts["sampling"] = [dataclasses.asdict(read) for read in metric.reads if isinstance(read, Sampling)]
    return facts


def versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in PACKAGES}


def as_float32(values: Sequence[Any]) -> list[Any]:
    return [x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in values]


def _ids(run: Run) -> list[str]:
    return [example.id for example in run.examples]


def _labels(base: Run, axes: Mapping[str, Sequence[Any]]) -> dict[str, list[str]]:
    """For figures, the longest prompt's token beside each numbered position."""
    longest, numbers = max(base.examples, key=lambda one: len(one.tokens)), axes.get("position", [None])
    if not all(number in range(-len(longest.tokens), len(longest.tokens)) for number in numbers):
        return {}
    return {"position": [f"{number} {longest.words[int(number)]}" for number in numbers]}


def _axes(over: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    axes = {name: list(labels) for name, labels in over.items()} if isinstance(over, Mapping) else {"": []}
    if "example" in axes or not all(axes.values()):
        raise InputError(
            f'A sweep is over named axes with at least one value each, such as {{"layer": range(12)}}, '
            f'and none is called "example": found {brief(over)}.'
        )
    return axes


def _as_run(base: Run, given: Any) -> Run | None:
    return given if given is None or isinstance(given, type(base)) else base.edit(given)


def _check(base: Run, runs: Sequence[Run], metric: Metric) -> None:
    if not isinstance(metric, Metric):
        raise InputError(f"Found {brief(metric)} as the metric. Give a Metric, such as logit_diff().")
    base.session.refresh()
    for run in runs:
        if len(run) != len(base) or run.model is not base.model:
            raise InputError(f"Runs that are compared need one model and as many examples: found {base} and {run}.")
    # A single piece is checked whole as it is planned.
    for index in range(len(base)) if len(_blocks(runs, metric)) > 1 else ():
        validate(base.session, [Request(run, index, metric.reads) for run in runs])


def _identity(out: Out, base: Run, runs: Sequence[Run], metric: Metric, seed: int) -> dict[str, Any]:
    if out is None or isinstance(out, Folder):
        return {}
    model = base.session.adapter.identity()
    return {"model": model, "prompts": base.examples, "edits": runs, "metric": metric, "seed": seed}


def saved(result: Result, out: Out, folder: Folder) -> Result:
    if folder.path is not None and not isinstance(out, Folder):
        result.save(folder.path)
        Report(result.provenance.get("title") or "Result", [result], summary=result.provenance).save(folder.path)
    return result


def _scores(
    runs: Sequence[Run], metric: Metric, folder: Folder, label: str
) -> tuple[Float[np.ndarray, "run example"], np.ndarray, set[str]]:
    """Each run's values, where its edits are known to change nothing, and the executors that ran."""
    name = fingerprint([runs, metric]) if folder.path is not None else ""
    blocks = _blocks(runs, metric)
    tasks = {
        f"{name}-{variants.start}-{examples.start}": partial(_piece, runs[variants], examples, metric)
        for variants, examples in blocks
    }
    values, unedited = np.zeros((len(runs), len(runs[0]))), np.zeros((len(runs), len(runs[0])), dtype=bool)
    pieces = complete(runs[0].session, tasks, folder, label)
    for block, piece in zip(blocks, pieces, strict=True):
        values[block], unedited[block] = piece["values"], piece["unedited"]
    return values, unedited, {executor for piece in pieces for executor in piece["executors"]}


def _blocks(runs: Sequence[Run], metric: Metric) -> list[tuple[slice, slice]]:
    count = len(runs[0])
    cost = max([1, *(read.samples * read.max_tokens // 8 for read in metric.reads if isinstance(read, Sampling))])
    variants = min(len(runs), PIECE_VARIANTS, max(2, PIECE_CELLS // cost))
    examples = max(PIECE_EXAMPLES if cost == 1 else 1, PIECE_CELLS // (variants * cost))
    if any(run.hooks for run in runs):  # a raw hook may index the batch
        examples = count
    return [
        (slice(v, v + variants), slice(e, min(count, e + examples)))
        for e in range(0, count, examples)
        for v in range(0, len(runs), variants)
    ]


def _piece(runs: Sequence[Run], examples: slice, metric: Metric) -> Piece:
    session, indices = runs[0].session, range(examples.start, examples.stop)
    cells = [(number, index) for index in indices for number in range(len(runs))]
    values, unedited = (np.full((len(runs), len(indices)), np.nan), np.zeros((len(runs), len(indices)), dtype=bool))
    if any(run.hooks for run in runs):
        cells.sort()
    earlier, session.executors = session.executors, set()
    replies = execute(session, [Request(runs[number], index, metric.reads) for number, index in cells])
    for (number, index), reply in zip(cells, replies, strict=True):
        if reply.values is not None:
            values[number, index - examples.start] = _number(metric, reply.values, runs[number].examples[index].where)
            unedited[number, index - examples.start] = reply.unedited
    ran, session.executors = session.executors, earlier | session.executors
    return {"values": values, "unedited": unedited, "executors": sorted(ran)}


def _number(metric: Metric, values: Sequence[Any], where: str) -> float:
    # Copies, because cells may share a read and a metric may write to its arguments.
    found = metric.fn(*(x.clone() if isinstance(x, torch.Tensor) else x for x in as_float32(values)))
    try:
        array = torch.as_tensor(found, dtype=torch.float64).detach()
    except (TypeError, ValueError, RuntimeError):
        array = torch.zeros(0)
    # A metric of text may score each sample.
    sampled = any(isinstance(read, Sampling) and array.shape == (read.samples,) for read in metric.reads)
    if not (array.numel() == 1 or sampled) or not array.isfinite().all():
        raise InputError(f'{where}: the metric "{metric.name}" returned {brief(found)}. Return one finite number.')
    return float(array.mean())
