"""The check of a model, from its parts to its report."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from mechplan import views
from mechplan.core.errors import InputError, MechplanWarning
from mechplan.core.metrics import logit_diff
from mechplan.core.pairs import Pairs
from mechplan.core.store.folder import Out
from mechplan.engine import noise, progress
from mechplan.engine.run import Run
from mechplan.engine.session import Session
from mechplan.methods.analysis import Analysis
from mechplan.methods.check import comparisons
from mechplan.methods.check.findings import findings
from mechplan.methods.check.speed import THEIR_CELLS, Speed, timed_sweep
from mechplan.results.report import Report

COMPARED_LENGTHS = (9, 12)
TIMED_LENGTHS = (15,) * 8


class Verdict(NamedTuple):
    word: str  # "wrong" would be a fault of ours
    error: float | None = None
    reason: str | None = None


def check_model(model: Any, out: Out = None, seed: int = 0) -> Report:
    """Nothing is taken from an earlier run in `out`: the point is to see this machine do it."""
    with Analysis.open("check", model, None, {"seed": seed}, out=out) as work, warnings.catch_warnings():
        warnings.simplefilter("ignore", MechplanWarning)  # of random pairs, or of what the table says
        pairs = comparisons.random_pairs(work._session, COMPARED_LENGTHS, seed)
        run = Run(model, pairs.base, runtime=comparisons.QUIET)
        assumptions = findings(run)
        verdicts = _verdicts(work._session, pairs)
        floor = noise.floor(run, logit_diff()) if verdicts["residual"].word == "right" else None
        speed = _speed(work._session, verdicts, seed)
        work._session.executors |= run.session.executors
        precision = work._session.survey.precision.name
        summary = {
            "methods": {name: verdict.word for name, verdict in verdicts.items()},
            "reasons": {name: verdict.reason for name, verdict in verdicts.items() if verdict.reason},
            "errors": {name: verdict.error for name, verdict in verdicts.items()},
            "assumptions": assumptions,
            "precision": precision,
            "noise_floor": {logit_diff().name: floor},
            "speed": speed and speed._asdict(),
        }
        parts = [
            views.table(["Method", "Verdict", "Error in logits, or reason"], map(_row, verdicts.items()), console=True),
            views.table(["Assumption", "Holds"], assumptions.items(), console=True),
            views.table(["Measure", "Here"], _measures(work._session, floor, speed).items(), console=True),
        ]
        return work.report(f"A check of {work.model_name}", _finding(work.model_name, verdicts), summary, parts)


def _verdicts(session: Session, pairs: Pairs) -> dict[str, Verdict]:
    model = session.adapter.model
    allowed = session.survey.precision.tolerance * comparisons.spread(model, pairs)
    verdicts = {}
    with progress.bar(session.runtime, "Checking methods", len(comparisons.METHODS)) as bar:
        for name, compare in comparisons.METHODS.items():
            try:
                error = compare(model, pairs)
                reason = f"It is off by {error:.2g}, and rounding explains {allowed:.2g}. Don't use it on this set-up."
                verdicts[name] = Verdict("right", error) if error <= allowed else Verdict("wrong", error, reason)
            except InputError as refusal:
                verdicts[name] = Verdict("refused", reason=str(refusal))
            bar.update()
    return verdicts


def _speed(session: Session, verdicts: Mapping[str, Verdict], seed: int) -> Speed | None:
    if verdicts["heads" if session.survey.attention_layers else "residual"].word != "right":
        return None
    try:
        return timed_sweep(session.adapter.model, comparisons.random_pairs(session, TIMED_LENGTHS, seed))
    except InputError:  # such as a model whose output ignores the token that differs
        return None


def _row(named: tuple[str, Verdict]) -> tuple[str, str, str]:
    name, verdict = named
    return name, verdict.word, verdict.reason or f"{verdict.error:.1e}"


def _measures(session: Session, floor: float | None, speed: Speed | None) -> dict[str, str]:
    facts = session.adapter.describe()
    rows = {"Device and dtype": f"{facts['device']}, {facts['dtype']}"}
    if floor is not None:
        rows["Rounding noise"] = f"{floor:.2g} in one example's logit difference, in {session.survey.precision.name}"
    if speed is not None:
        theirs = speed.transformer_lens_seconds
        rows[f"{speed.sweep}, {speed.cells} cells, {speed.pairs} pairs"] = f"{speed.seconds:.2f} s"
        rows[f"TransformerLens, scaled up from {THEIR_CELLS} cells"] = (
            "it can't run this model" if theirs is None else f"{theirs:.2f} s, {theirs / speed.seconds:.1f} times ours"
        )
    return rows


def _finding(name: str, verdicts: Mapping[str, Verdict]) -> str:
    groups: dict[str, list[str]] = {"wrong": [], "right": [], "refused": []}
    for method, verdict in verdicts.items():
        groups[verdict.word].append(method)
    if len(groups["right"]) == len(verdicts):
        return f"Every method is right on {name}."
    return f"On {name}, " + "; ".join(f"{word}: {', '.join(some)}" for word, some in groups.items() if some) + "."
