"""What a model's state says about an agent's next action, before it acts.

1. Find the decision points that fit the model's context, and label them.
2. Read the states there, from the cache or from one pass for each run.
3. On five splits by task, fit readouts and their controls. Choose on validation, and report on test.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import mechplan as mp
from mechplan.studies.memory.cache import Cache
from mechplan.studies.memory.logs.conversation import Message
from mechplan.studies.memory.logs.generated import generate_runs
from mechplan.studies.memory.logs.trajectories import Given, Trajectory, check_tasks, read_trajectories
from mechplan.studies.memory.probes import report
from mechplan.studies.memory.probes.bundle import NAME, Bundle, live, read_head
from mechplan.studies.memory.probes.contexts import Points, Wanted, bags, full_states, metadata, other_contexts
from mechplan.studies.memory.probes.features import Features
from mechplan.studies.memory.probes.findings import Preaction, Target
from mechplan.studies.memory.probes.fitting import SHARES, splits
from mechplan.studies.memory.probes.labels import Labels, Source, Targets, label, labellers
from mechplan.studies.memory.probes.readouts import Inputs, fit_split, measure
from mechplan.studies.memory.similarity import Similarity, users_encoder
from mechplan.toolkit import Analysis, Out, warn


def study_preaction(
    model: Any,
    trajectories: Given | None = None,
    *,
    limit: int | None = None,
    targets: Targets = None,
    labels: Source = "rules",
    contexts: Sequence[str] = ("full",),
    k: Sequence[int] = (5,),
    cap: Sequence[int] = (16384,),
    distillation: float = 0.5,
    similarity: Similarity | None = None,
    cache: Cache = True,
    out: Out = None,
    seed: int = 0,
    runtime: mp.Runtime | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> tuple[Bundle, mp.Report]:
    """The fitted probes, and a report of each target beside its controls. With no trajectories, runs are generated.

    `targets` are names, or a mapping from names to functions of a decision point (None for a known one).
    `labels` is "rules", "file" or an `Annotator`. "full" is always read; "recent", "retrieved" and "bank"
    each cost a pass for every decision point. `distillation` is the weight of the Full probe's scores.
    `template_options` go to the chat template, as in `Prompts`, and the bundle keeps them.
    """
    runs = read_trajectories(generate_runs(seed=seed) if trajectories is None else trajectories, limit)
    check_tasks(runs, len(SHARES))
    wanted = Wanted(_listed(contexts), _listed(k), _listed(cap))
    rules = labellers(runs, targets, labels)
    check_distillation(distillation)
    similarity = similarity or (Similarity() if "retrieved" in wanted.names else None)
    features = Features(model, cache, runtime, template_options)
    points = Points.of(runs, features)
    check_tasks([point.run for point in points.points], len(SHARES))
    found = {name: label(points.points, name, *rule, progress=features.progress) for name, rule in rules.items()}
    settings: dict[str, Any] = {"targets": list(found), "labels": str(labels)}
    settings["contexts"] = sorted({"full", *wanted.names})
    settings |= {"k": wanted.k, "cap": wanted.cap, "similarity": similarity and str(similarity)}
    settings |= {"distillation": distillation, "limit": limit, "seed": seed}
    settings |= features.chat.settings
    given = features.inputs([runs, found], _prompts(points) if out is not None else ())
    later = {"encoder": users_encoder(similarity)}
    with Analysis.open("probe", model, given, settings, out=out, runtime=runtime, later_inputs=later) as work:
        features.serve(work)
        if points.past_context:
            warn(f"{points.past_context} decision points are past the model's context, and are left out.")
        full = full_states(points, features)
        others = other_contexts(points.points, features, wanted, similarity)
        inputs = Inputs(full, others, metadata(points), bags(points.points), distillation)
        fitted = {name: _target(work, name, one, inputs, points.tasks, seed) for name, one in found.items()}
        study = Preaction(runs, points, inputs, fitted, features.sizes.context)
        bundle = _bundle(live(model, options=template_options), runs, fitted)
        if path := work.file(NAME):
            bundle.save(path)
        return bundle, work.report(
            "Preaction probes", report.finding(study), report.summary(study), report.parts(study)
        )


def _prompts(points: Points) -> Iterator[tuple[Sequence[Message], str]]:
    for point in points.points:
        yield point.history.messages, point.where
        yield point.history.recent(), point.where


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | int) else list(given)


def check_distillation(weight: float) -> None:
    if not 0 <= weight <= 1:
        raise mp.InputError(f"distillation is a weight from 0 to 1: found {weight}.")


def _target(work: Analysis, name: str, labels: Labels, inputs: Inputs, tasks: Sequence[str], seed: int) -> Target:
    parts = [part.labelled(labels.values) for part in splits(tasks, seed)]
    stem = f"target-{work.settings['targets'].index(name)}"  # a target's name may be no file's name
    fits = {f"{stem}-{i}": partial(fit_split, inputs, labels.values, part, seed) for i, part in enumerate(parts)}
    pieces = work.pieces(fits, f"Probes for {name}", _scored_again)
    fitted = [piece for piece in pieces if piece["names"]]
    return Target(labels, fitted, measure(pieces, labels.values, parts, tasks, seed))


def _scored_again(task: Any, piece: dict[str, Any]) -> Iterator[Any]:
    """The saved head of the final state, on today's states. Fitting it again would take long."""
    inputs, _, part, _ = task.args
    if piece["names"] and len(part.test):
        fresh = read_head(piece, "full.").scores(inputs.full[0, -1][part.test])
        yield {"scores": piece["scores"][0]}, {"scores": fresh}


def _bundle(features: Features, runs: Sequence[Trajectory], targets: Mapping[str, Target]) -> Bundle:
    heads = {
        (name, context): [read_head(piece, f"{context}.") for piece in target.pieces]
        for name, target in targets.items()
        for context in ("full", "recent")
        if target.pieces and f"{context}.choice" in target.pieces[0]
    }
    sources = {name: target.labels.source for name, target in targets.items()}
    return Bundle(features, heads, sorted({run.task for run in runs}), sources)
