"""Preaction probes in words, figures and summary keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mechplan.studies.memory.controller.extractive import clip
from mechplan.studies.memory.logs.conversation import text_of
from mechplan.studies.memory.logs.trajectories import SYNTHETIC, DecisionPoint
from mechplan.studies.memory.probes.features import POOLINGS
from mechplan.studies.memory.probes.findings import Preaction, Target
from mechplan.studies.memory.probes.readouts import CONTROLS, Measured
from mechplan.studies.memory.probes.scores import MEASURES
from mechplan.toolkit import Estimate, curves, heading, table, with_intervals

LISTED_POINTS = 20
CEILING = 0.99
DRAWN = ("metadata", "tfidf")
WORDS = {
    "probe": "probe (layer chosen on validation)",
    "full": "Full (last token, final norm)",
    "mlp": "Full, MLP",
    "recent": "Recent2",
    "distilled": "Recent2, distilled",
    "bank": "bank of five states",
    "length_and_turn": "length with turn",
    "tfidf": "TF-IDF",
    "bag_of_words": "bag of words",
    "shuffled": "shuffled labels",
}
METHOD = (
    "Figures are means over five 70/15/15 splits grouped by task, on test tasks, with 95% intervals from resampling "
    "tasks; the fitted probes and shuffles are held fixed. "
    "Layers, poolings, penalties and thresholds are chosen on validation tasks. Scores are class-weighted, so "
    "they are not calibrated probabilities. A probe does not show that the model uses what it reads. "
    "Full is the whole history, and Recent2 is its opening messages with the last two steps."
)


def summary(study: Preaction) -> dict[str, Any]:
    return {
        "synthetic": any(run.synthetic for run in study.runs),
        "runs": len(study.runs),
        "tasks": len(set(study.points.tasks)),
        "decision_points": len(study.points.points),
        "past_context": study.points.past_context,
        "passes": len(study.points.chains),
        "token_share": _shares(study),
        "targets": {name: _target_summary(target, study) for name, target in study.targets.items()},
    }


def _shares(study: Preaction) -> dict[str, float]:
    total = study.points.lengths.sum()
    return {"full": 1.0} | {name: one.tokens.sum() / total for name, one in study.inputs.contexts.items()}


def _target_summary(target: Target, study: Preaction) -> dict[str, Any]:
    measured = target.measured
    values = target.labels.values
    figures: dict[str, Any] = dict(measured.figures.get("probe") or dict.fromkeys(MEASURES, measured.auroc("probe")))
    figures |= {f"{name}_auroc": measured.auroc(name) for name in CONTROLS}
    figures["layers"] = {pooling: _curve(measured, pooling, study) for pooling in POOLINGS}
    figures["readouts"] = {name: measured.figures[name] for name in _named(measured)}
    figures["differences"] = {" - ".join(pair): gap for pair, (gap, _) in measured.differences.items()}
    figures["contexts"] = measured.agreement
    return {
        **with_intervals(figures),
        "above_controls": len(measured.beaten()) == len(CONTROLS),
        "paired_tests": {" - ".join(pair): test._asdict() for pair, (_, test) in measured.differences.items()},
        "labels": target.labels.source,
        "points": int(np.isfinite(values).sum()),
        "positives": int(np.nansum(values)),
        "splits": measured.splits,
        "chosen": [piece["chosen"] for piece in target.pieces],
    }


def _named(measured: Measured) -> list[str]:
    others = [name for name in measured.figures if name.split()[0] not in POOLINGS]
    return sorted(others, key=lambda name: (name != "probe", name in CONTROLS))


def _curve(measured: Measured, pooling: str, study: Preaction) -> Estimate:
    layers = range(study.inputs.full.shape[1])
    return Estimate(*np.array([measured.auroc(f"{pooling} {layer}") for layer in layers]).T)


def finding(study: Preaction) -> str:
    clear = [name for name, target in study.targets.items() if len(target.measured.beaten()) == len(CONTROLS)]
    opening = f"The state predicts {_listed(clear, 'and') or 'no target'} clearly better than every control."
    measured_first = sorted(study.targets.items(), key=lambda named: not named[1].measured.splits)
    words = [_verdict(name, target) for name, target in measured_first]
    return " ".join([opening, *words] + [SYNTHETIC] * any(run.synthetic for run in study.runs))


def _verdict(name: str, target: Target) -> str:
    measured = target.measured
    if not measured.splits:
        values = target.labels.values
        return (
            f"{name}: not measured, as no split has both classes in its training and its test tasks "
            f"({np.nansum(values):.0f} of {np.isfinite(values).sum()} scored points are positive)."
        )
    unbeaten = [control for control in CONTROLS if control not in measured.beaten()]
    claim = (
        f"a null result, as it is not clearly above {_listed(unbeaten, 'or')}" if unbeaten else "above every control"
    )
    if any(measured.auroc(control).value >= CEILING for control in unbeaten):
        claim += ". A control is nearly perfect, so these runs leave the probe no room to beat it"
    return f"{name}: AUROC {measured.auroc('probe')}, {claim}."


def _listed(names: Sequence[str], joiner: str) -> str:
    words = [WORDS.get(name, name) for name in names]
    return f" {joiner} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def parts(study: Preaction) -> Iterator[Any]:
    measures = [target.measured for target in study.targets.values()]
    rows: list[Sequence[Any]] = [
        (WORDS.get(name, name) if name != "probe" else name, *(one.auroc(name) for one in measures))
        for name in ("probe", *CONTROLS)
    ]
    rows.append(("labels", *(target.labels.source for target in study.targets.values())))
    yield table(["Test AUROC", *study.targets], rows, console=True)
    points = study.points
    counts = [len(study.runs), len(set(points.tasks)), len(points.points), points.past_context, len(points.chains)]
    header = ["Runs", "tasks", "decision points", f"left out (over {study.context:,} tokens)", "passes"]
    yield table(header, [counts], console=True)
    yield METHOD
    for name, target in study.targets.items():
        yield from _target_parts(name, target, study)
    sample = [_example(study, i) for i in np.unique(np.linspace(0, len(points.points) - 1, LISTED_POINTS).astype(int))]
    header = ["Decision point", "last message", "next action", *study.targets]
    yield table(header, sample, fold="A sample of the decision points")


def _example(study: Preaction, index: int) -> list[Any]:
    point: DecisionPoint = study.points.points[index]
    texts = [clip(text_of(messages), 200) for messages in (point.history.messages[-1:], [point.action])]
    labels = [{0: "no", 1: "yes"}.get(target.labels.values[index]) for target in study.targets.values()]
    return [f"task {point.run.task}, turn {point.turn + 1}", *texts, *labels]


def _chosen(chosen: dict[str, Any]) -> str:
    return f"layer {chosen['layer']} ({'last token' if chosen['pooling'] == 'last' else 'mean'})"


def _target_parts(name: str, target: Target, study: Preaction) -> Iterator[Any]:
    measured = target.measured
    values = target.labels.values
    yield heading(f"{name} ({target.labels.source})")
    chosen = ", ".join(_chosen(piece["chosen"]) for piece in target.pieces)
    yield (
        f"{np.isfinite(values).sum()} of {len(values)} points are scored, and {np.nansum(values):.0f} are positive. "
        f"{measured.splits} of the splits could be measured. The splits chose: {chosen or 'nothing'}."
    )
    if not measured.splits:
        return
    count = study.inputs.full.shape[1]
    lines = {WORDS.get(c, c): Estimate(*np.tile(measured.auroc(c), (count, 1)).T) for c in DRAWN}
    yield curves(
        list(range(count)),
        {"last token": _curve(measured, "last", study), "mean": _curve(measured, "mean", study)}
        | {control: Estimate(line.value, line.low * np.nan, line.high * np.nan) for control, line in lines.items()},
        title=f"{name}, by layer",
        x_title=f"output of layer ({count - 1} is after the final norm)",
        y_title="test AUROC",
        controls=list(lines),
    )
    shares = _shares(study)
    shares |= {"probe": 1.0, "mlp": 1.0, "distilled": shares.get("recent", np.nan)}
    rows = [(WORDS.get(one, one), *measured.figures[one].values(), shares.get(one)) for one in _named(measured)]
    yield table(["Probe or control", "AUROC", "AUPRC", "F1", "share of the tokens"], rows)
    if measured.agreement:
        agreed = [(WORDS.get(one, one), *own.values(), shares.get(one)) for one, own in measured.agreement.items()]
        yield table(["Context", "decides as Full does", "by chance", "share of the tokens"], agreed)
    tests = [
        (" minus ".join(WORDS.get(one, one) for one in pair), gap, f"{test.p:.4g}", f"{test.floor:.4g}")
        for pair, (gap, test) in measured.differences.items()
    ]
    yield table(["Paired over the splits", "AUROC", "sign-flip p", "least possible p"], tests)
