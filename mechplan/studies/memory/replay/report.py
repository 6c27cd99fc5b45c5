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
from mechplan.studies.memory.replay.findings import Replay, gain, is_better, spent_by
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
    "random_vote": "PaMER+, permuted vote",
}
GAINS = {
    "vote": ("random_vote", "The probe's choice of moments: PaMER+ minus the permuted vote"),
    "probe": ("no_probe", "Compressing less often: PaMER+ minus no probe"),
    "steps": ("pamer", "Restored steps: PaMER+ minus PaMER"),
}
METHOD = (
    "Recent2 sends only the opening messages and the last two steps. PaMER replaces older steps with summaries when "
    "a probe votes to, and PaMER+ also restores some whole steps. "
    "Tokens are those sent plus the summariser's and the selector's, which are charged for what they read and write "
    "even where they use no model. Evidence kept is the share still sent of the identifiers that the recorded "
    "action takes from its history; recovered is the same among those that Recent2 loses. The default summariser keeps "
    'identifiers by that same rule, which favours it. "No probe" compresses whenever there are enough candidates. '
    "The permuted vote is the probe's own votes, dealt to the points at random. Request kept is the share of requests "
    "that hold the user's latest message. "
    "Intervals are 95%, from resampling tasks. This is no measure of task reward."
)


def describe(study: Replay) -> tuple[str, dict[str, Any], Iterator[Any]]:
    """The finding, the summary and the parts."""
    tasks = [run.task for run in study.runs for _ in run.points]
    intervals = Intervals(tasks, study.seed)
    figures = {name: _figures(study, name, intervals) for name in study.values}
    gains = {name: gain(study.values, "pamer+", other, intervals) for name, (other, _) in GAINS.items()}
    return _finding(study, figures, gains), _summary(study, figures, gains), _parts(study, figures, gains)


def _figures(study: Replay, name: str, intervals: Intervals) -> dict[str, Estimate]:
    own = study.values[name]
    recent = study.values["recent"]
    spent = spent_by(study.values, name)
    kept = intervals.ratio(own["kept"], own["needed"])
    recovered = intervals.ratio(own["kept"] - recent["kept"], own["needed"] - recent["kept"])
    return {
        "tokens": Estimate(spent.sum(), *(end * len(spent) for end in intervals.mean(spent)[1:])),
        "token_share": intervals.ratio(spent, spent_by(study.values, "full")),
        "evidence_kept": _at_most_all(kept),
        "recovered": _at_most_all(recovered),
        "request_kept": intervals.rate(own["request"]),
        "action_log_prob": intervals.mean(own["log_prob"]),
        "action_log_prob_change": intervals.mean(own["log_prob"] - study.values["full"]["log_prob"]),
    }


def _at_most_all(share: Estimate) -> Estimate:
    return share._replace(high=float(np.minimum(share.high, 1)))


def _totals(fields: Mapping[str, np.ndarray]) -> dict[str, int]:
    names = {"sent": "sent", "calls": "calls", "local": "local", "compressions": "compressed", "failures": "failed"}
    names["over_limit"] = "over_limit"
    return {key: int(fields[field].sum()) for key, field in names.items()} | {"peak": int(fields["sent"].max())}


def _counts(study: Replay) -> dict[str, int]:
    recent = study.values["recent"]
    votes = study.votes
    return {
        "runs": len(study.runs),
        "tasks": len({run.task for run in study.runs}),
        "decision_points": len(recent["sent"]),
        "evidence": int(recent["needed"].sum()),
        "lost_by_recent": int((recent["needed"] - recent["kept"]).sum()),
        "could_vote": len(votes.said),
        "voted_to_compress": sum(votes.said.values()),
        "labelled_compress": int(np.nansum(votes.labels)),
        "action_points": int(np.isfinite(recent["log_prob"]).sum()),
        "past_context": votes.past_context,
        "runs_seen_by_bundle": study.left_out,
    }


def _summary(study: Replay, figures: Figures, gains: Figures) -> dict[str, Any]:
    policies = {name: with_intervals(own) | _totals(study.values[name]) for name, own in figures.items()}
    facts = {"synthetic": any(run.synthetic for run in study.runs), "labels": study.source, **_counts(study)}
    return {**facts, "policies": policies, "gains": with_intervals(gains), "probe_helps": is_better(gains["vote"])}


def _finding(study: Replay, figures: Figures, gains: Figures) -> str:
    ours = figures["pamer+"]
    recent = figures["recent"]
    measured = (
        f"On held-out tasks PaMER+ uses {ours['token_share']} of the full history's tokens, its own calls included, "
        f"and keeps {ours['evidence_kept']} of the evidence. Recent2 uses {recent['token_share']} and keeps "
        f"{recent['evidence_kept']}."
    )
    if study.values["pamer+"]["compressed"].any():
        words = [_opening(ours["token_share"], gains["vote"]), measured, _about_the_probe(gains["vote"])]
    else:
        words = ["PaMER+ never compressed these runs, so it equals the full history.", measured]
    if failed := int(study.values["pamer+"]["failed"].sum()):
        words.append(f"In {failed} requests PaMER+ failed, and sent the whole history.")
    return " ".join(words + [SYNTHETIC] * any(run.synthetic for run in study.runs))


def _opening(share: Estimate, vote: Mapping[str, Estimate]) -> str:
    saves = "saves tokens" if share.high < 1 else "does not clearly save tokens"
    beats = "beats" if is_better(vote) else "does not clearly beat"
    return f"The controller {saves}, and its probe {beats} chance at choosing when to compress."


def _about_the_probe(vote: Mapping[str, Estimate]) -> str:
    change = (
        f"Against the probe's own votes, permuted, what is recovered changes by {vote['recovered']} "
        f"and the share of the tokens by {vote['token_share']}"
    )
    return f"{change}." if is_better(vote) else f"{change}: a null result."


def _parts(study: Replay, figures: Figures, gains: Figures) -> Iterator[Any]:
    shares = ("token_share", "evidence_kept", "recovered", "request_kept")
    rows: list[tuple[Any, ...]] = [(WORDS[name], *(own[key] for key in shares)) for name, own in figures.items()]
    yield table(["Policy", "share of full's tokens", "evidence kept", "recovered", "request kept"], rows, console=True)
    if scored := _counts(study)["action_points"]:
        rows = [(WORDS[name], own["action_log_prob"], own["action_log_prob_change"]) for name, own in figures.items()]
        yield table([f"The recorded action, at {scored} points", "log-probability", "minus full"], rows, console=True)
    yield METHOD
    yield _trade(figures)
    rows = [(GAINS[name][1], *one.values()) for name, one in gains.items()]
    yield table(["What a part adds", "share of full", "recovered"], rows, console=True)
    yield _by_turn(study)
    header = ["Policy", "sent", "calls", "local model", "compressions", "failures", "over the limit", "largest request"]
    yield table(header, [(WORDS[name], *_totals(own).values()) for name, own in study.values.items()])
    counts = [(name.replace("_", " "), count) for name, count in _counts(study).items()]
    yield table(["Count", "value"], [*counts, ("labels", study.source)])
    runs = [(run.task, len(run.points), clip(text_of(run.conversation.prefix[-1:]), 200)) for run in study.runs]
    yield table(["Task", "decision points", "opening"], runs[:LISTED_RUNS], fold="A sample of the runs")


def _trade(figures: Figures) -> Any:
    plot = go.Figure()
    for name, own in figures.items():
        x = own["token_share"]
        y = own["evidence_kept"]
        bars = {
            f"error_{axis}": {"array": [e.high - e.value], "arrayminus": [e.value - e.low], "thickness": 1}
            for axis, e in (("x", x), ("y", y))
        }
        marker = {"size": 11, "symbol": "diamond-open" if name.startswith(("no_", "random")) else "circle"}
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
