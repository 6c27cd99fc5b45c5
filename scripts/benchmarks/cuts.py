"""Forced answers at every cut of a trace, against a pass for each cut; and memory as decisions grow."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from allocator import RETURN_MEMORY
from benchmarks.harness import Line, apart, compare, timed

import mechplan as mp
from mechplan.studies.agents.sentences import cuts_of
from mechplan.studies.reasoning import Agent, Decision, trace_decisions
from mechplan.studies.reasoning.traces import CUTS_AT_ONCE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = ("A", "B", "C", "D")
SPARE_MB = 50  # the allocator's own variation


def run(quick: bool) -> Iterator[Line]:
    agent = Agent(mp.load(MODEL, dtype="float32"), runtime=mp.Runtime(progress=False))
    for way in (_shared, _separate):
        way(agent, _decision(2))
    decision = _decision(8 if quick else 80)
    ours, theirs = (timed(lambda way=way: way(agent, decision)) for way in (_shared, _separate))
    name = (
        f"{len(cuts_of(decision.text)) - 1} cuts of a {len(agent.token_starts(decision)[1])}-token trace, SmolLM2-135M"
    )
    yield compare(name, ours, theirs, None if quick else 15)
    yield apart(_memory, "Ten times the decisions", quick)
    yield apart(_memory, "The same, with glibc set to return freed memory", quick, **RETURN_MEMORY)


def _decision(sentences: int) -> Decision:
    forms = ("From row {} the way to column {} opens.", "If row {} is shut, column {} may still do.")
    text = " ".join(forms[i % 2].format(i % 9, i % 7) for i in range(sentences))
    return Decision("Which way leads to the goal: A, B, C or D?", text, OPTIONS, "A")


def _shared(agent: Agent, decision: Decision) -> np.ndarray:
    return trace_decisions(agent, [decision])[0].probabilities


@torch.no_grad()
def _separate(agent: Agent, decision: Decision) -> np.ndarray:
    """One pass for each cut. Every option is one token, and only the last position is unembedded."""
    options = [token for (token,) in agent.option_tokens(OPTIONS, agent.format.suffix)]
    last_only = [("unembed.hook_in", lambda states, hook: states[:, -1:])]
    runs = (agent.run([decision.cut(cut)]) for cut in cuts_of(decision.text))
    scores = [agent.model.run_with_hooks(one.tokens, fwd_hooks=last_only)[0, -1, options] for one in runs]
    return torch.stack(scores).softmax(-1).cpu().numpy()


def _memory(name: str, quick: bool) -> Line:
    """The smaller set just fills one piece of work. Its sentences and suffix are short, to save time."""
    agent = Agent(mp.load(MODEL, dtype="float32"), suffix='\n"', runtime=mp.Runtime(progress=False))
    decision = replace(_decision(1), reasoning=" Interesting." * (3 if quick else 40))
    few = 1 if quick else CUTS_AT_ONCE // 41
    given = [replace(decision, prompt=f"{number}. {decision.prompt}") for number in range(10 * few)]
    trace_decisions(agent, given[:1])  # the checks that a model gets only once
    small, large = (timed(lambda count=count: trace_decisions(agent, given[:count])) for count in (few, 10 * few))
    figures = f"peak +{small.peak_mb:.0f} MB for {few}, +{large.peak_mb:.0f} MB for {10 * few}"
    return Line(name, figures, None if quick else large.peak_mb <= small.peak_mb + SPARE_MB)
