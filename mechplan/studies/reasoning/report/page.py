"""The study in words and figures."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from mechplan import toolkit
from mechplan.studies.reasoning.commitment import AROUND, PLACES
from mechplan.studies.reasoning.findings import Findings
from mechplan.studies.reasoning.report import edits
from mechplan.studies.reasoning.screening import REASONS
from mechplan.studies.reasoning.traces import Trace
from mechplan.toolkit import Estimate, brief

DRAWN_TRACES = 40
FEW_TRAJECTORIES = 10
WORDS = {reason: reason.replace("_", " ") for reason in REASONS}
WORDS |= {"past_context": "past the context", "cut_off": "cut off by the limit of tokens"}
PLACE = "share of the reasoning's tokens"


def finding(found: Findings) -> str:
    counts = Counter(WORDS[one.reason] for one in found.skipped)
    reasons = ", ".join(f"{reason}: {count}" for reason, count in counts.items())
    left_out = f"{len(found.skipped)} of {len(found.skipped) + len(found.traces)} decisions were left out ({reasons})."
    if not found.traces:
        return f"Nothing could be measured: {left_out}"
    figures, trajectories = found.parts["commitment"], len({trace.decision.trajectory for trace in found.traces})
    sentences = [
        f"Over {len(found.traces)} decisions, the model commits at a median of {figures['median']} of its reasoning",
        f"({figures['shuffled_median']} if its preferences came in random order).",
        *edits.claims(found),
        *([left_out] if counts else []),
    ]
    if figures["outside"].value > 0.5:
        sentences.append("Most of the probability after the suffix lies outside the options: check the suffix.")
    if trajectories < FEW_TRAJECTORIES:
        sentences.append(f"Intervals from {trajectories} trajectories are unreliable: use at least {FEW_TRAJECTORIES}.")
    return " ".join(sentences)


def parts(found: Findings, seed: int) -> Iterator[Any]:
    yield from edits.overview(found)
    yield from _skipped(found)
    if found.traces:
        yield from _commitment(found.parts["commitment"])
        yield from edits.text(found)
        yield from edits.window(found)
        yield from _hidden(found)
        yield from _traces(found, seed)


def _skipped(found: Findings) -> Iterator[Any]:
    if found.skipped:
        yield toolkit.heading("Decisions that were left out")
        rows = [(one.decision.name, WORDS[one.reason], one.found) for one in found.skipped]
        fold = f"All {len(rows)}" if len(rows) > 12 else ""
        yield toolkit.table(["Decision", "Why", "Found"], rows, console=not fold, fold=fold)
    if found.unmeasured:
        yield toolkit.heading("Not measured")
        yield toolkit.table(["Part", "Why"], [(name.replace("_", " "), why) for name, why in found.unmeasured.items()])


def _commitment(figures: Mapping[str, Any]) -> Iterator[Any]:
    yield toolkit.heading("Commitment")
    yield (
        "The reasoning is cut after each sentence and the answer is forced. The model has committed at the first cut "
        "from which its preferred option never changes. Intervals are 95%, from resampling whole trajectories."
    )
    rows = {
        "median": f"Commitment, median {PLACE}",
        "shuffled_median": "  control: the same preferences in random order",
        "before_reasoning": "Committed before any reasoning",
        "switches": "Switches before commitment, for each decision",
        "agreement": "The last cut prefers the answer that was given",
        "outside": "Probability outside the options",
        "prefers_best": "Cuts that prefer a best option",
        "chance_best": "  control: chance",
        "textual_found": "Traces that state their answer in a concluding sentence",
        "textual_median": "Textual commitment in those, median share",
        "textual_lag": "Textual minus forced commitment, mean",
    }
    yield toolkit.table(["", "Value"], [(words, figures[name]) for name, words in rows.items()])
    along, around = figures["along"], figures["around"]
    names = {"eventual": "P(eventual answer)", "decisiveness": "decisiveness", "committed": "share committed"}
    names |= {"prefers_best": "prefers a best option", "chance": "chance of any one option"}
    lines = {words: along[name] for name, words in names.items() if np.isfinite(along[name].value).any()}
    yield toolkit.curves(
        list(PLACES), lines, title="Along the trace", x_title=PLACE, y_title="", controls=[names["chance"]]
    )
    lines = {names[name]: line for name, line in around.items()}
    title = "Around commitment, in traces that switch"
    yield toolkit.curves(list(AROUND), lines, title=title, x_title="cuts after commitment", y_title="")
    tenths, lines = list((PLACES[1:] - 0.05).round(2)), {"switch": along["switch"]}
    yield toolkit.curves(tenths, lines, title="The chance of a switch at a cut", x_title=PLACE, y_title="")


def _hidden(found: Findings) -> Iterator[Any]:
    yield toolkit.heading(f"Hidden states at layer {found.layer}")
    rows = {
        ("decoding", "window"): "The answer from the last window, held-out accuracy",
        ("decoding", "shuffled"): "  control: a probe fitted to shuffled answers",
        ("readout", "window"): "Decisiveness from the window, held-out Spearman",
        ("readout", "length"): "  baseline: knows the position and the trace's length",
        ("readout", "position"): "  baseline: knows only the position",
        ("readout", "window_minus_length"): "  the window minus the first baseline",
        ("attention", "switch"): "The answer's attention to the newest sentence at switches (all layers)",
        ("attention", "matched"): "  control: other cuts of like place and sentence length",
        ("attention", "difference"): "  the difference",
    }
    cells = [(words, found.parts.get(part, {}).get(name, Estimate())) for (part, name), words in rows.items()]
    yield toolkit.table(["", "Value"], [(words, format(figure, ".3f")) for words, figure in cells])
    if clusters := found.parts.get("clusters"):
        yield (
            "Sentences are clustered by their mean activation. Each cluster's share of the commitments and of the "
            "switches stands beside the shares expected from sentences at the same place, and from sentences of the "
            "same trace. * marks a share above both, at a false discovery rate of 5%."
        )
        header = ["Sentences", "Most typical", "Commitments", "Expected", "Switches", "Expected"]
        cells_of = [[*_enriched(one["commitment"]), *_enriched(one["switch"])] for one in clusters]
        yield toolkit.table(
            header, [[x["sentences"], brief(x["typical"]), *y] for x, y in zip(clusters, cells_of, strict=True)]
        )


def _enriched(event: Mapping[str, Any]) -> tuple[str, str]:
    share: Estimate = event["share"]
    expected = f"{event['matched']:.2f}, {event['shuffled']:.2f}" if np.isfinite(share.value) else ""
    return f"{share}{' *' * bool(event['enriched'])}", expected


def _traces(found: Findings, seed: int) -> Iterator[Any]:
    drawn = sorted(np.random.default_rng(seed).permutation(len(found.traces))[:DRAWN_TRACES])
    yield toolkit.heading("Traces")
    yield (
        f"{len(drawn)} of {len(found.traces)}, drawn at random. Each sentence is coloured by the probability of the "
        "eventual answer just after it, from white (0) to blue (1); hover for the figure. ◆ marks the commitment."
    )
    for trace in (found.traces[i] for i in drawn):
        yield _caption(trace)
        yield toolkit.coloured_tokens(*_pieces(trace))
    rows = [(found.traces[i].decision.name, brief(found.traces[i].decision.prompt, 2000)) for i in drawn]
    yield toolkit.table(["Decision", "Prompt"], rows, fold="Their prompts")


def _caption(trace: Trace) -> str:
    decision = trace.decision
    best = f" (best: {', '.join(decision.best)})" if decision.best else ""
    share = trace.shares[trace.commitment]
    return f"{decision.name}: answered {decision.answer}{best}; commits to {trace.final} at {share:.2f}."


def _pieces(trace: Trace) -> tuple[list[str], list[float]]:
    """Word by word, so that lines can wrap."""
    words: list[str] = []
    values: list[float] = []
    for cut, (start, stop) in enumerate(pairwise([0, *trace.cuts])):
        pieces = re.findall(r"\s*\S+", trace.decision.text[start:stop]) if cut else ["[start] "]
        words += [*pieces, *[" ◆ "] * (cut == trace.commitment)]
        values += [trace.eventual[cut]] * (len(words) - len(values))
    return words, values
