"""Interventions on the reasoning's text: another decision's reasoning, or one more sentence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from einops import rearrange
from jaxtyping import Float

from mechplan.studies.agents.agent import Agent, open_step
from mechplan.studies.agents.decisions import Decision
from mechplan.studies.agents.sentences import DISOWNING, NEUTRAL, URGING
from mechplan.studies.reasoning.commitment import by_trajectory
from mechplan.studies.reasoning.edits.trials import Outcome, Trials
from mechplan.studies.reasoning.hidden_states import DRAWS, spearman
from mechplan.studies.reasoning.traces import Trace
from mechplan.toolkit import Out

SHARES = (0.1, 0.5, 0.9)
CONFIDENCE = (0.0, 0.5, 0.7, 0.9, 1.0)  # the edges of the bins
SENTENCES = ("runner_up", "neutral", "leader")
CUTS_EACH = 3
PIECE = 96


def transplant_text(trials: Trials, shares: Sequence[float] = SHARES, *, out: Out = None) -> Outcome:
    """Each base's prompt with the start of a donor's reasoning, up to the sentence nearest to each share of it."""
    rows = [
        replace(base.decision, reasoning=_start(donor or base, share))
        for base, *donors in zip(trials.bases, trials.donors, trials.congruent, strict=True)
        for donor in donors
        for share in shares
    ]
    flat = _preferred(trials.agent, rows, out, "text")
    preferred = rearrange(flat, "(trial donor share) -> donor share trial", trial=len(trials), share=len(shares))
    preferred[1][:, [donor is None for donor in trials.congruent]] = np.nan
    return Outcome(trials, {"donor": ("other", "congruent"), "share": shares}, preferred)


def disown_reasoning(trials: Trials, *, out: Out = None) -> Outcome:
    """End each trace with a sentence that disowns it, or with a neutral one."""
    rows = [base.decision.cut(base.cuts[-1], added) for base in trials.bases for added in (DISOWNING, NEUTRAL)]
    preferred = rearrange(_preferred(trials.agent, rows, out, "disowning"), "(trial kind) -> kind trial", kind=2)
    return Outcome(trials, {"sentence": ("disowning", "neutral")}, preferred)


def inject_sentence(agent: Agent, traces: Sequence[Trace], *, seed: int = 0, out: Out = None) -> dict[str, Any]:
    """How often one sentence, at a few random cuts of each trace, makes the preferred option switch.

    It urges the runner-up, is neutral, or urges the leader. Confidence is the leader's probability before it.
    """
    random = np.random.default_rng(seed)
    cuts = [(trace, 1 + cut) for trace in traces for cut in random.permutation(len(trace.cuts) - 1)[:CUTS_EACH]]
    rows = [trace.decision.cut(trace.cuts[cut], added) for trace, cut in cuts for added in _sentences(trace, cut)]
    preferred = rearrange(_preferred(agent, rows, out, "sentence"), "(cut kind) -> kind cut", cut=len(cuts))
    switched = preferred != [trace.preferred[cut] for trace, cut in cuts]
    confidence, place = np.array([(trace.probabilities[cut].max(), trace.shares[cut]) for trace, cut in cuts]).T
    bins = np.digitize(confidence, CONFIDENCE[1:-1]) == np.arange(len(CONFIDENCE) - 1)[:, None]
    owners = [trace for trace, _ in cuts]
    intervals = by_trajectory(owners, seed)

    def correlations(rows: np.ndarray) -> list[float]:
        return [spearman(confidence[rows], switched[0, rows], given) for given in (None, place[rows])]

    found = by_trajectory(owners, seed, draws=DRAWS).statistic(correlations)
    return {
        "switched": {name: intervals.rate(row) for name, row in zip(SENTENCES, switched, strict=True)},
        "by_confidence": {
            name: intervals.rate(np.where(bins, row, np.nan)) for name, row in zip(SENTENCES, switched, strict=True)
        },
        "cuts": bins.sum(1),
        "correlation": found.at(0),
        "partial_correlation": found.at(1),
    }


def _start(trace: Trace, share: float) -> str:
    return trace.decision.text[: trace.cuts[1 + np.abs(trace.shares[1:] - share).argmin()]]


def _sentences(trace: Trace, cut: int) -> list[str]:
    leader, runner_up = (
        trace.decision.options[i].strip() for i in (-trace.probabilities[cut]).argsort(kind="stable")[:2]
    )
    return [URGING.format(runner_up), NEUTRAL, URGING.format(leader)]


def _preferred(agent: Agent, rows: Sequence[Decision], out: Out, name: str) -> Float[np.ndarray, "row"]:
    def force(some: Sequence[Decision]) -> dict[str, np.ndarray]:
        return {"preferred": np.array([one.probabilities.argmax() for one in agent.force(some)])}

    with open_step(name, agent, rows, out) as work:
        return work.map(name, force, rows, size=PIECE, label=f"Text edits ({name})")["preferred"].astype(float)
