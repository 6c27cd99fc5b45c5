"""A replay in words, figures and summary keys."""

from __future__ import annotations

import html
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import plotly.graph_objects as go

from mechplan.studies.memory.controller.extractive import clip
from mechplan.studies.memory.logs.conversation import text_of
from mechplan.studies.memory.logs.trajectories import SYNTHETIC
from mechplan.studies.memory.replay.findings import Replay
from mechplan.toolkit import Estimate, Intervals, table, with_intervals

Figures = Mapping[str, Mapping[str, Estimate]]

LISTED_RUNS = 20
WORDS = {
    "full": "full history",
    "recent": "Recent2",
    "periodic": "periodic summary",
    "pamer": "PaMER",
    "pamer+": "PaMER+",
    "no_recall": "no recall",
    "no_compression": "no compression",
    "no_probe": "PaMER+, no probe",
}
METHOD = (
    "Tokens are those sent plus the summariser's and the selector's, which are charged for what they read and write "
    "even where they use no model. Evidence kept is the share still sent of the identifiers that the recorded "
    "action takes from its history; recovered is the same among those that Recent2 loses. The default summariser keeps "
    'identifiers by that same rule, which favours it. "No probe" compresses whenever there are enough candidates. '
    "Intervals are 95%, from resampling tasks. This is no measure of task reward."
)


def describe(study: Replay) -> tuple[str, dict[str, Any], Iterator[Any]]:
    """The finding, the summary and the parts."""
    tasks = [run.task for run in study.runs for _ in run.points]
    intervals = Intervals(tasks, study.seed)
    figures = {name: _figures(study, name, intervals) for name in study.values}
    gains = {
        name: _gain(study, "pamer+", other, intervals) for name, other in (("probe", "no_probe"), ("steps", "pamer"))
    }
    return _finding(study, figures), _summary(study, figures, gains), _parts(study, figures, gains)


def _spent(study: Replay, name: str) -> np.ndarray:
    return study.values[name]["sent"] + study.values[name]["calls"]


def _figures(study: Replay, name: str, intervals: Intervals) -> dict[str, Estimate]:
    own = study.values[name]
    recent = study.values["recent"]
    spent = _spent(study, name)
    kept = intervals.ratio(own["kept"], own["needed"])
    recovered = intervals.ratio(own["kept"] - recent["kept"], own["needed"] - recent["kept"])
    return {
        "tokens": Estimate(spent.sum(), *(end * len(spent) for end in intervals.mean(spent)[1:])),
        "token_share": intervals.ratio(spent, _spent(study, "full")),
        "evidence_kept": _at_most_all(kept),
        "recovered": _at_most_all(recovered),
    }


def _at_most_all(share: Estimate) -> Estimate:
    return share._replace(high=float(np.minimum(share.high, 1)))


def _gain(study: Replay, first: str, second: str, intervals: Intervals) -> dict[str, Estimate]:
    lost = study.values["recent"]["needed"] - study.values["recent"]["kept"]
    return {
        "token_share": intervals.ratio(_spent(study, first) - _spent(study, second), _spent(study, "full")),
        "recovered": intervals.ratio(study.values[first]["kept"] - study.values[second]["kept"], lost),
    }


def _totals(fields: Mapping[str, np.ndarray]) -> dict[str, int]:
    names = {"sent": "sent", "calls": "calls", "local": "local", "compressions": "compressed", "failures": "failed"}
    return {key: int(fields[field].sum()) for key, field in names.items()} | {"peak": int(fields["sent"].max())}


def _counts(study: Replay) -> dict[str, int]:
    recent, votes = study.values["recent"], study.votes
    return {
        "runs": len(study.runs),
        "tasks": len({run.task for run in study.runs}),
        "decision_points": len(recent["sent"]),
        "evidence": int(recent["needed"].sum()),
        "lost_by_recent": int((recent["needed"] - recent["kept"]).sum()),
        "could_vote": len(votes.said),
        "voted_to_compress": sum(votes.said.values()),
        "labelled_compress": int(np.nansum(votes.labels)),
        "past_context": votes.past_context,
        "runs_seen_by_bundle": study.left_out,
    }


def _summary(study: Replay, figures: Figures, gains: Figures) -> dict[str, Any]:
    policies = {name: with_intervals(own) | _totals(study.values[name]) for name, own in figures.items()}
    facts = {"synthetic": any(run.synthetic for run in study.runs), "labels": study.source, **_counts(study)}
    return {**facts, "policies": policies, "gains": with_intervals(gains)}


def _finding(study: Replay, figures: Figures) -> str:
    ours, recent = figures["pamer+"], figures["recent"]
    words = (
        f"On held-out tasks PaMER+ uses {ours['token_share']} of the full history's tokens, its own calls included, "
        f"and keeps {ours['evidence_kept']} of the evidence. Recent2 uses {recent['token_share']} and keeps "
        f"{recent['evidence_kept']}."
    )
    if not study.values["pamer+"]["compressed"].any():
        words = f"PaMER+ never compressed these runs, so it equals the full history. {words}"
    if failed := int(study.values["pamer+"]["failed"].sum()):
        words += f" In {failed} requests PaMER+ failed, and sent the whole history."
    return " ".join([words] + [SYNTHETIC] * any(run.synthetic for run in study.runs))


def _parts(study: Replay, figures: Figures, gains: Figures) -> Iterator[Any]:
    rows = [(WORDS[name], f"{own['tokens'].value:,.0f}", *list(own.values())[1:]) for name, own in figures.items()]
    yield table(["Policy", "tokens", "share of full", "evidence kept", "recovered"], rows, console=True)
    yield METHOD
    yield _trade(figures)
    names = {"probe": "The probe: PaMER+ minus no probe", "steps": "Restored steps: PaMER+ minus PaMER"}
    rows = [(names[name], *gain.values()) for name, gain in gains.items()]
    yield table(["What a part adds", "share of full", "recovered"], rows, console=True)
    yield _by_turn(study)
    header = ["Policy", "sent", "calls", "local model", "compressions", "failures", "largest request"]
    yield table(header, [(WORDS[name], *_totals(own).values()) for name, own in study.values.items()])
    counts = [(name.replace("_", " "), count) for name, count in _counts(study).items()]
    yield table(["Count", "value"], [*counts, ("labels", study.source)])
    runs = [(run.task, len(run.points), clip(text_of(run.conversation.prefix[-1:]), 200)) for run in study.runs]
    yield table(["Task", "decision points", "opening"], runs[:LISTED_RUNS], fold="A sample of the runs")


def _trade(figures: Figures) -> Any:
    plot = go.Figure()
    for name, own in figures.items():
        x, y = own["token_share"], own["evidence_kept"]
        bars = {
            f"error_{axis}": {"array": [e.high - e.value], "arrayminus": [e.value - e.low], "thickness": 1}
            for axis, e in (("x", x), ("y", y))
        }
        marker = {"size": 11, "symbol": "diamond-open" if name.startswith("no_") else "circle"}
        plot.add_scatter(x=[x.value], y=[y.value], name=WORDS[name], mode="markers", marker=marker, **bars)
    axes = {"xaxis_title": "share of the full history's tokens", "yaxis_title": "evidence kept"}
    return plot.update_layout(title="Tokens against evidence kept", **axes)


def _by_turn(study: Replay) -> Any:
    """The run whose full history costs most."""
    owners = np.repeat(np.arange(len(study.runs)), [len(run.points) for run in study.runs])
    longest = int(np.bincount(owners, study.values["full"]["sent"]).argmax())
    turns = [point.turn + 1 for point in study.runs[longest].points]
    plot = go.Figure()
    for name in list(WORDS)[:5]:  # in the other figure's order, and so in its colours
        sent, marked = (study.values[name][field][owners == longest] for field in ("sent", "compressed"))
        marker = {"symbol": "triangle-down", "size": (12 * marked).tolist(), "opacity": 1}
        mode = "lines+markers" if marked.any() else "lines"
        plot.add_scatter(x=turns, y=sent.tolist(), name=WORDS[name], mode=mode, marker=marker)
    task = html.escape(clip(study.runs[longest].task, 30), quote=False)
    title = f"Context by turn in the longest run (task {task}); ▼ marks a compression"
    return plot.update_layout(title=title, xaxis_title="turn", yaxis_title="tokens sent", yaxis_rangemode="tozero")
