"""Preaction features: one pass for each run, against TransformerLens's pass for each decision point."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from benchmarks.harness import Line, compare, timed

import mechplan as mp
from mechplan.studies.memory import generate_runs
from mechplan.studies.memory.probes.contexts import Points, full_states
from mechplan.studies.memory.probes.features import Features

FINAL = "unembed.hook_in"


def one_pass(features: Features, runs: list[Any]) -> np.ndarray:
    """Every layer is read and pooled, and the state after the final norm is compared."""
    return np.array(full_states(Points.of(runs, features), features)[:, -1])


def pass_for_each(features: Features, runs: list[Any]) -> np.ndarray:
    """It stops at the final norm, so that it is not charged for logits."""
    states = []

    def read(state: torch.Tensor, hook: Any) -> None:
        states.append(torch.stack([state[0, -1], state[0].mean(0)]).float().cpu())
        raise _Read

    for point in (point for run in runs for point in run.points):
        tokens = torch.tensor([features.encode(point.history.messages)], device=features.model.cfg.device)
        with torch.no_grad(), suppress(_Read):
            features.model.run_with_hooks(tokens, fwd_hooks=[(FINAL, read)])
    return torch.stack(states, 1).numpy()


class _Read(Exception):
    pass


def run(quick: bool) -> Iterator[Line]:
    features = Features(
        mp.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"), False, mp.Runtime(progress=False)
    )
    count, turns = (1, 6) if quick else (2, 24)
    for way in (one_pass, pass_for_each):
        way(features, generate_runs(1, 2, seed=1))
    runs = generate_runs(count, turns)
    ours, theirs = timed(lambda: one_pass(features, runs)), timed(lambda: pass_for_each(features, runs))
    yield compare(f"Preaction features, {count} runs of {turns} turns", ours, theirs, None if quick else 7)
