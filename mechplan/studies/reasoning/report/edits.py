"""The report's interventions, each beside its control."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mechplan import toolkit
from mechplan.studies.reasoning.edits.text import CONFIDENCE
from mechplan.studies.reasoning.edits.window import STRENGTHS
from mechplan.studies.reasoning.findings import Edits, Findings
from mechplan.toolkit import Estimate

# Each edit's name and its control's, as keys of the summary and in words.
PAIRS = (
    ("text", "Late text transplant", "text_congruent", "a donor that agrees"),
    ("window", "Window transplant", "window_congruent", "a donor that agrees"),
    ("low_rank", "Low-rank transplant, answers", "low_rank_random", "a random subspace"),
    ("rank_one", "Low-rank transplant, decisiveness", "rank_one_random", "a random direction"),
    ("steering", "Steering", "random", "random directions"),
    ("disowning", "Disowning sentence", "neutral", "a neutral sentence"),
)
CLAIMED = ("text", "window", "steering")


def claims(found: Findings) -> Iterator[str]:
    """An edit is said to redirect only where its advantage over its control is clearly above 0."""
    outcomes = found.outcomes
    for edit, name, control, other in PAIRS:
        if edit in CLAIMED and edit in outcomes:
            ours, theirs = outcomes[edit].redirected, outcomes[control].redirected
            if not np.isfinite(ours.value):
                continue
            if found.advantage(edit, control).low > 0:
                yield f"{name} redirects {ours} of answers, against {theirs} for {other}."
            else:
                yield f"{name} is not clearly above its control: it redirects {ours}, against {theirs} for {other}."
    if "window_edits" in found.unmeasured:
        yield f"The window was not edited: {found.unmeasured['window_edits']}"


def overview(found: Findings) -> Iterator[Any]:
    outcomes, rows = found.outcomes, []
    for edit, name, control, other in PAIRS:
        for key, words in {edit: name, control: f"  control: {other}"}.items() if edit in outcomes else ():
            measured = int(np.isfinite(outcomes[key].preferred).sum())
            rows.append((words, outcomes[key].redirected, outcomes[key].changed, measured))
    if rows:
        yield toolkit.table(["Edit", "Redirected", "Changed", "Decisions"], rows, console=True)
        yield (
            "Each decision has a donor that gave another answer. Redirected: after the edit, the forced answer is the "
            "donor's. Changed: it is no longer what it was. Both are 0 with no edit."
        )


def text(found: Findings) -> Iterator[Any]:
    yield toolkit.heading("Changing the text")
    if outcome := found.parts.get("text_transplant"):
        lines = {
            "another answer's reasoning": outcome.redirected.at(0),
            "a donor that agrees": outcome.redirected.at(1),
        }
        yield _curves(outcome.axes["share"], lines, "Text transplants", "share of the donor's reasoning", "redirected")
    figures = found.parts["sentence"]
    bins = list(pairwise(CONFIDENCE))
    counts = ", ".join(f"{n} from {low:g} to {high:g}" for (low, high), n in zip(bins, figures["cuts"], strict=True))
    names = {"runner_up": "urges the runner-up", "leader": "urges the leader", "neutral": "neutral"}
    lines = {words: figures["by_confidence"][name] for name, words in names.items()}
    yield _curves(
        np.mean(bins, 1).round(2).tolist(),
        lines,
        "One added sentence",
        "the leader's probability before it",
        "switched",
    )
    yield (
        f"Urging the runner-up switches {figures['switched']['runner_up']} of cuts, and a neutral sentence "
        f"{figures['switched']['neutral']}. The rank correlation of those switches with confidence is "
        f"{figures['correlation']}, and {figures['partial_correlation']} with the position partialled out. "
        f"Cuts in each bin: {counts}."
    )


def window(found: Findings) -> Iterator[Any]:
    if not (edits := found.parts.get("window_edits")):
        return
    yield toolkit.heading("Changing the window")
    yield (
        f"Chosen on {len(edits.chosen_on)} other trajectories: layer {edits.layer} for transplants, and layer "
        f"{edits.steering_layer} at {edits.strength:.0%} of the residual's norm for steering. The answers' subspace "
        f"has rank {edits.ranks['actions']}. At layer 0, a transplant amounts to swapping the window's text."
    )
    layers, whole, low = edits.window.axes["layer"], edits.window, edits.low_rank.redirected
    lines = {"redirected": whole.redirected.at(0), "changed": whole.changed.at(0)}
    yield _curves(layers, lines | {"changed by a donor that agrees": whole.changed.at(1)}, "Window transplants")
    lines = {"answers": low.at((0, 0)), "decisiveness": low.at((1, 0)), "random, of the answers' rank": low.at((0, 1))}
    yield _curves(layers, lines, "Low-rank transplants", y_title="redirected")
    yield from _steering(edits)
    lines = {"attention": edits.deletion.changed.at(0), "MLP": edits.deletion.changed.at(1)}
    yield toolkit.curves(
        layers, lines, title="Control: deleting a sublayer's output", x_title="layer", y_title="changed"
    )


def _steering(edits: Edits) -> Iterator[Any]:
    steering, layers = edits.steering, edits.steering.axes["layer"]
    here = steering.at(layer=edits.steering_layer).redirected
    lines = {"towards the donor's answer": here.at(0), "random directions": here.at(1)}
    yield _curves(STRENGTHS, lines, f"Steering at layer {edits.steering_layer}", "share of the norm", "redirected")
    there = steering.at(strength=edits.strength).redirected
    lines = dict(zip(lines, (there.at(0), there.at(1)), strict=True))
    yield _curves(layers, lines, f"Steering at {edits.strength:.0%} of the norm", y_title="redirected")
    lines = {name.replace("_", " "): edits.decisiveness[name] for name in ("more_decisive", "less_decisive", "random")}
    yield _curves(layers, lines, "Steering along decisiveness, at the full norm", y_title="change in decisiveness")
    shares = steering.redirected, steering.changed
    rows = [
        (
            steering.axes["direction"][i].replace("_", " "),
            layers[j],
            f"{STRENGTHS[k]:g}",
            *(x.at((i, j, k)) for x in shares),
        )
        for i, j, k in np.ndindex(steering.preferred.shape[:-1])
    ]
    yield toolkit.table(
        ["Direction", "Layer", "Strength", "Redirected", "Changed"], rows, fold="Every layer and strength"
    )


def _curves(
    x: Sequence[Any], lines: Mapping[str, Estimate], title: str, x_title: str = "layer", y_title: str = "share"
) -> Any:
    """The last line is the control."""
    return toolkit.curves(x, lines, title=title, x_title=x_title, y_title=y_title, controls=list(lines)[-1:])
