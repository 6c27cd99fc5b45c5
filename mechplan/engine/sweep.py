"""A metric over variants and examples, as a result."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float

from mechplan.core.edits import Edit
from mechplan.core.errors import InputError, brief, warn
from mechplan.core.groups import groups_of
from mechplan.core.metrics import Metric, Sampling
from mechplan.core.sites import resid
from mechplan.core.store.fingerprint import fingerprint
from mechplan.core.store.folder import Folder, Out
from mechplan.core.tokens import how_encoded
from mechplan.engine import noise
from mechplan.engine.pieces import run_folder
from mechplan.engine.saved_scores import Scorer
from mechplan.results.report import Report
from mechplan.results.result import Result, check_contrast

if TYPE_CHECKING:
    from mechplan.engine.run import Run

PACKAGES = ("mechplan", "torch", "transformer-lens", "transformers", "numpy")

Known = Float[np.ndarray, "example"] | None  # the base's values, where they are costly and have been computed


def measure(run: Run, metric: Metric, out: Out, seed: int, known: Known = None) -> Result:
    scorer = _checked([run], metric).knowing(known)
    with run_folder(out, run.session, _identity(run, [run], metric, seed)) as folder:
        book = scorer.complete(folder, metric.name)
        facts = provenance(run, metric, seed, book.executors)
        if not isinstance(out, Folder):  # an analysis has the floors of its sweeps
            facts |= noise.facts(run, metric)
        return saved(Result.from_arrays(book.values[0], {"example": _ids(run)}, provenance=facts), out, folder)


def sweep(
    base: Run,
    variant: Callable[..., Any],
    over: Mapping[str, Iterable[Any]],
    metric: Metric,
    donor: Run | None,
    title: str,
    out: Out,
    seed: int,
    known: Known = None,
) -> Result:
    axes = _axes(over)
    order = _order_of_arguments(variant, list(axes))
    cells = [_as_run(base, variant(*(labels[i] for i in order))) for labels in itertools.product(*axes.values())]
    measured = np.array([run is not None for run in cells])
    ends = [base] if donor is None else [base, donor]
    runs = [*ends, *(run for run in cells if run is not None)]
    if base.session.adapter.dtype.itemsize < 4:
        runs.append(base.edit(Edit(resid(0), torch.clone)))  # unused, but part of the identity of saved runs
    scorer = _checked(runs, metric).knowing(known)
    with run_folder(out, base.session, {**_identity(base, runs, metric, seed), "axes": list(axes.items())}) as folder:
        anchors, scores, executors = _beside_ends(scorer, len(ends), folder, title or "Sweep")
        values = np.full((len(cells), len(base)), np.nan)
        values[measured] = scores[: measured.sum()]
        facts = {**provenance(base, metric, seed, executors, donor), "title": title, "labels": _labels(base, axes)}
        result = Result.from_arrays(
            values.reshape(*map(len, axes.values()), len(base)),
            {**axes, "example": _ids(base)},
            anchors[0],
            None if donor is None else anchors[1],
            facts | noise.facts(base, metric),
        )
        noise.warn_if_it_rivals(result)
        return saved(result, out, folder)


def _beside_ends(
    scorer: Scorer, ends: int, folder: Folder, label: str
) -> tuple[Float[np.ndarray, "end example"], Float[np.ndarray, "run example"], set[str]]:
    """The base's and the donor's values, and the variants'. A long sweep checks the contrast before it starts."""
    short = len(scorer.areas) == 1
    books = [scorer.complete(folder, label) if short else scorer[:ends].complete(folder, "Unedited")]
    anchors = books[0].values[:ends]
    if ends == 2:
        check_contrast(anchors[0], anchors[1], groups_of(*(run.examples for run in scorer.runs[:2])))
    if not short and len(scorer.runs) > ends:
        books.append(scorer[ends:].complete(folder, label))
    values = np.concatenate([book.values for book in books])
    # Exactly the base's value, where rounding in another batch would give nearly that.
    values = np.where(scorer.twins, anchors[0], values)
    return anchors, values[ends:], set().union(*(book.executors for book in books))


def provenance(
    run: Run, metric: Metric | None, seed: int, executors: Iterable[str], donor: Run | None = None
) -> dict[str, Any]:
    """Where a result's numbers come from."""
    facts = {
        **run.session.adapter.describe(),
        **how_encoded(run.examples),
        "executor": "+".join(sorted(executors)),
        "prompts": fingerprint([example.text or example.tokens for example in run.examples]),
        "seed": seed,
        "versions": versions(),
    }
    groups = groups_of(run.examples, None if donor is None else donor.examples)
    if len(set(groups)) < len(run):
        facts |= {"groups": groups, "grouped": _ids(run)}
    if metric is not None:
        facts["metric"] = metric.name
        facts["sampling"] = [dataclasses.asdict(read) for read in metric.reads if isinstance(read, Sampling)]
    return facts


def versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in PACKAGES}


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


def _order_of_arguments(variant: Callable[..., Any], axes: list[str]) -> list[int]:
    """The axis for each argument. Filling `f(layer, head)` in order from (head, layer) would mislabel every cell."""
    try:
        names = list(inspect.signature(variant).parameters)[: len(axes)]
    except (TypeError, ValueError):  # some built-in functions have no signature
        names = []
    if set(names) == set(axes):
        return [axes.index(name) for name in names]
    if crossed := [(name, axis) for name, axis in zip(names, axes, strict=False) if name != axis and name in axes]:
        name, axis = crossed[0]
        warn(
            f'The argument "{name}" of the sweep\'s function gets the axis "{axis}", since they are matched in order. '
            "Put the axes in the arguments' order, or name every argument after its axis."
        )
    return list(range(len(axes)))


def _as_run(base: Run, given: Any) -> Run | None:
    return given if given is None or isinstance(given, type(base)) else base.edit(given)


def _checked(runs: Sequence[Run], metric: Metric) -> Scorer:
    if not isinstance(metric, Metric):
        raise InputError(f"Found {brief(metric)} as the metric. Give a Metric, such as logit_diff().")
    for run in runs:
        if len(run) != len(runs[0]) or run.model is not runs[0].model:
            raise InputError(f"Runs that are compared need one model and as many examples: found {runs[0]} and {run}.")
    return Scorer.of(runs, metric)


def _identity(base: Run, runs: Sequence[Run], metric: Metric, seed: int) -> dict[str, Any]:
    return {"prompts": base.examples, "edits": runs, "metric": metric, "seed": seed}


def saved(result: Result, out: Out, folder: Folder) -> Result:
    if folder.path is not None and not isinstance(out, Folder):
        result.save(folder.path)
        Report(result.provenance.get("title") or "Result", [result], summary=result.provenance).save(folder.path)
    return result
