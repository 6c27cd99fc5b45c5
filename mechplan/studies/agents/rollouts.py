"""Decisions sampled from a model: answers to questions, or moves in an environment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import mechplan as mp
from mechplan.core.errors import InputError
from mechplan.methods.analysis import Analysis, Trials
from mechplan.studies.agents.agent import Agent
from mechplan.studies.agents.decisions import Decision
from mechplan.studies.agents.environment import Environment, Planner

PIECE = 64
CHECKED_TOKENS = 8
TEMPERATURE = 0.7


def sample(
    agent: Agent, asked: Sequence[Decision], sampling: mp.Sampling, work: Analysis | None = None, name: str = "sample"
) -> list[Decision]:
    """The decisions with the model's own reasoning and answers. With `work`, they are saved as they come."""

    def respond(first: int) -> dict[str, Any]:
        samples = agent.respond(asked[first : first + PIECE], sampling)
        return {"responses": [str(one) for one in samples], "finished": [one.finished for one in samples]}

    def again(task: Any, piece: dict[str, Any]) -> Trials:
        short = replace(sampling, max_tokens=min(sampling.max_tokens, CHECKED_TOKENS))
        for decision, saved in zip(asked[task.args[0] :], piece["responses"], strict=False):
            start = agent.respond([decision], short)[0].rstrip("\ufffd")  # it may end within a character
            yield {"start": saved[: len(start)]}, {"start": start}

    tasks = {f"{name}-{first}": partial(respond, first) for first in range(0, len(asked), PIECE)}
    check = None if name.startswith("step-") and name != "step-0" else again  # a game's first step will do
    pieces = work.pieces(tasks, f"Sampling ({name})", check) if work else [task() for task in tasks.values()]
    responses, finished = ([entry for piece in pieces for entry in piece[name]] for name in ("responses", "finished"))
    rows = zip(asked, responses, finished, strict=True)
    return [replace(agent.answered(decision, response), finished=ended) for decision, response, ended in rows]


def roll_out(
    agent: Agent,
    environment: Environment,
    trajectories: int = 20,
    *,
    max_steps: int = 30,
    max_tokens: int = 512,
    temperature: float = TEMPERATURE,
    starts: Sequence[Any] | None = None,
    seed: int = 0,
    _work: Analysis | None = None,
) -> list[Decision]:
    """Play until the task is solved or the steps run out. Decisions come in order of trajectory, then step.

    Trajectories go through the starts (the environment's, unless given) in a seeded order.
    An invalid answer is recorded as such, uses up a step, and leaves the state as it was.
    """
    if trajectories < 1 or max_steps < 1:
        raise InputError(f"Play at least 1 trajectory of 1 step: found {trajectories} of {max_steps}.")
    planner, options = Planner(environment), tuple(environment.actions)
    sampling = mp.Sampling(max_tokens=max_tokens, temperature=temperature, seed=seed)
    starts = starts or environment.starts
    order = np.resize(np.random.default_rng(seed).permutation(len(starts)), trajectories).tolist()
    states = {str(number): starts[index] for number, index in enumerate(order, 1)}
    played: list[Decision] = []
    for step in range(max_steps):
        asked = [
            Decision(environment.prompt(state), None, options, None, name, step, planner.best(state), state=state)
            for name, state in states.items()
            if not environment.done(state)
        ]
        for decision in sample(agent, asked, sampling, _work, f"step-{step}"):
            played.append(decision)
            if decision.answer is not None:
                states[decision.trajectory] = environment.step(decision.state, decision.answer)
    return sorted(played, key=lambda decision: (int(decision.trajectory), decision.step))
