"""Where a label can be read: a probe at each layer and position, beside its controls."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from mechplan import views
from mechplan.core.groups import split, warn_if_few
from mechplan.core.intervals import Intervals
from mechplan.core.positions import Position, as_span
from mechplan.core.prompts import one_each
from mechplan.core.report import Report
from mechplan.core.result import Result
from mechplan.core.sites import Site, resid
from mechplan.core.stats import Estimate, with_intervals
from mechplan.core.store.folder import Out, Piece
from mechplan.engine.run import Run
from mechplan.methods.analysis import analysis, row_by_row
from mechplan.methods.patching import chosen_layers
from mechplan.methods.probes import Features, Kind, Pool, Probe, as_record, from_record, model_record, read_features

SHARES = (0.6, 0.2, 0.2)  # to fit, to choose the site, and to report
PIECE_EXAMPLES = 256


def sweep_probes(
    run: Run,
    labels: Sequence[Any],
    *,
    groups: Sequence[Hashable] | None = None,
    layers: Iterable[int] | None = None,
    positions: Sequence[Position] = ("target",),
    site: Callable[..., Site] = resid,
    pool: Pool = "last",
    kind: Kind = "linear",
    out: Out = None,
    seed: int = 0,
) -> tuple[Probe, Report]:
    """The best site's probe, and a report of every site's held-out accuracy (R² for numbers).

    No group is on two sides of a split; by default a group is a distinct prompt. The controls are
    a probe fitted to shuffled labels, and the commonest label or the mean.
    """
    y = np.asarray(one_each("labels", labels, len(run)))
    groups = [example.tokens for example in run.examples] if groups is None else one_each("groups", groups, len(run))
    parts = split(groups, SHARES, seed)
    warn_if_few([groups[i] for i in parts[2]], "held-out examples")
    spans = [as_span(p) for p in ([positions] if isinstance(positions, str | int) else positions)]
    axes: dict[str, Any] = {"layer": chosen_layers(run, layers), "position": [str(span) for span in spans]}
    sites = [site(layer, pos=span) for layer, span in itertools.product(axes["layer"], spans)]
    run.check(*sites)
    settings = {**axes, "pool": pool, "kind": kind, "seed": seed}
    with analysis("sweep_probes", run.model, [run, y, groups, sites], settings, out, run.session.runtime) as work:
        blocks = [range(first, min(first + PIECE_EXAMPLES, len(run))) for first in range(0, len(run), PIECE_EXAMPLES)]
        reads = {f"features-{block.start}": partial(_features, run, sites, pool, block) for block in blocks}
        x = np.concatenate([piece["features"] for piece in work.pieces(reads, "Reading activations", row_by_row)])
        fits = {f"probe-{i}": partial(_fit, x[:, i], y, parts, kind, seed) for i in range(len(sites))}
        cells = work.pieces(fits, "Fitting probes")
        best = int(np.argmax([cell["choice"].mean() for cell in cells]))
        facts = {**model_record(run.model), "seed": seed, "metric": "R²" if y.dtype.kind == "f" else "accuracy"}
        held = {"example": [run.examples[i].id for i in parts[2]]}
        test_groups = np.unique([repr(groups[i]) for i in parts[2]], return_inverse=True)[1].tolist()
        results = {
            name: Result.from_arrays(
                np.stack([cell[name] for cell in cells]).reshape(len(axes["layer"]), len(spans), -1),
                {**axes, **held},
                provenance={**facts, "groups": test_groups, "title": title},
            )
            for name, title in (("probe", "Probes, on held-out examples"), ("shuffled", "Fitted to shuffled labels"))
        }
        scores = {name: cells[best][name] for name in ("probe", "shuffled", "baseline")}
        figures = _figures(scores, Intervals(test_groups), is_accuracy=y.dtype.kind != "f")
        where = {"layer": axes["layer"][best // len(spans)], "position": axes["position"][best % len(spans)]}
        probe = replace(from_record(cells[best]), provenance={**facts, **where, "hook": sites[best].hook, "pool": pool})
        if work.folder.path is not None:
            probe.save(work.folder.path / "probe.safetensors")
        table = views.table(["Held out", facts["metric"]], figures.items(), console=True)
        summary = {**where, **with_intervals(figures)}
        finding = _finding(figures, where, facts["metric"])
        return probe, work.report("Probes", finding, summary, [table, *results.values()], results)


def _features(run: Run, sites: Sequence[Site], pool: Pool, block: range) -> Piece:
    return {"features": read_features(run.subset(block), sites, pool)}


def _fit(x: Features, y: np.ndarray, parts: Sequence[Int[np.ndarray, "example"]], kind: Kind, seed: int) -> Piece:
    train, choice, test = parts
    probe = Probe.fit(x[train], y[train], kind=kind, seed=seed)
    control = Probe.fit(x[train], np.random.default_rng(seed).permutation(y[train]), kind=kind, seed=seed)
    values, counts = np.unique(y[train], return_counts=True)
    usual = y[train].mean() if y.dtype.kind == "f" else values[counts.argmax()]
    return {
        **as_record(probe),
        "choice": _scores(probe.predict(x[choice]), y[choice]),
        "probe": _scores(probe.predict(x[test]), y[test]),
        "shuffled": _scores(control.predict(x[test]), y[test]),
        "baseline": _scores(usual, y[test]),
    }


def _scores(predicted: Any, truth: np.ndarray) -> Float[np.ndarray, "example"]:
    """Per-example scores whose mean is the accuracy, or R²."""
    if truth.dtype.kind == "f":
        return 1 - (predicted - truth) ** 2 / (truth.var() or np.nan)
    return (predicted == truth).astype(float)


def _figures(scores: dict[str, np.ndarray], intervals: Intervals, is_accuracy: bool) -> dict[str, Estimate]:
    stronger = max(("shuffled", "baseline"), key=lambda name: scores[name].mean())
    estimate = intervals.rate if is_accuracy else intervals.mean
    figures = {name: estimate(own) for name, own in scores.items()}
    return figures | {"gain": intervals.mean(scores["probe"] - scores[stronger])}


def _finding(figures: dict[str, Estimate], where: dict[str, Any], metric: str) -> str:
    verdict = "The label can be read" if figures["gain"].low > 0 else "No evidence that the label can be read"
    return (
        f"{verdict}: at layer {where['layer']}, position {where['position']}, held-out {metric} is {figures['probe']}, "
        f"against {figures['shuffled']} with shuffled labels and {figures['baseline']} for a constant guess. "
        "A probe does not show that the model uses what it reads."
    )
