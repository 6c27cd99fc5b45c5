"""What is read from the model at each decision: activations and an action, before reasoning and after it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float, Int

import mechplan as mp
from mechplan.studies.agents.agent import Agent
from mechplan.studies.agents.decisions import Decision
from mechplan.studies.belief.world import World
from mechplan.toolkit import Analysis

TOKENS = 3


@dataclass(frozen=True)
class Visits:
    """One stage's decisions that have an action. `rows` are their places among all `total` decisions."""

    activations: Float[np.ndarray, "visit feature"]
    state: Int[np.ndarray, "visit"]
    action: Int[np.ndarray, "visit"]
    trajectory: Sequence[str]
    rows: Int[np.ndarray, "visit"]
    total: int

    def spread(self, values: Any) -> Float[np.ndarray, "... decision"]:
        """Values for each visit as values for each decision, with NaN for the others."""
        whole = np.full((*np.shape(values)[:-1], self.total), np.nan)
        whole[..., self.rows] = values
        return whole


def before_reasoning(
    agent: Agent, world: World, decisions: Sequence[Decision], layer: int, temperature: float, seed: int, work: Analysis
) -> tuple[Visits, Float[np.ndarray, "decision"]]:
    """Every decision with a forced action, and the probability that fell outside the actions.

    The action is drawn at the rollouts' temperature. The likeliest one would make this stage look
    more consistent than the sampled answers that it is compared with.
    """
    state = world.visited(decisions)
    _, firsts, which = np.unique(state, return_index=True, return_inverse=True)  # a state has one prompt
    found = work.map("reading-prompts", partial(_forced, agent, layer), [decisions[i].cut(0) for i in firsts])
    logs = np.log(found["probabilities"][which] + 1e-300)
    noise = np.random.default_rng(seed).gumbel(size=logs.shape)
    action = (logs + temperature * noise).argmax(-1)
    names, rows = [decision.trajectory for decision in decisions], np.arange(len(decisions))
    return Visits(found["activations"][which], state, action, names, rows, len(rows)), found["outside"][which]


def after_reasoning(agent: Agent, world: World, decisions: Sequence[Decision], layer: int, work: Analysis) -> Visits:
    """The decisions with a valid answer."""
    rows = np.flatnonzero([decision.answer is not None for decision in decisions])
    valid = [decisions[row] for row in rows.tolist()]
    found = work.map("reading-traces", partial(_activations, agent, layer), valid)
    action = np.array([world.actions.index(decision.answer) for decision in valid], dtype=int)
    names, activations = [decision.trajectory for decision in valid], found.get("activations", np.zeros((0, 0)))
    return Visits(activations, world.visited(decisions)[rows], action, names, rows, len(decisions))


def _activations(agent: Agent, layer: int, decisions: Sequence[Decision]) -> dict[str, Any]:
    last = mp.resid(layer, slice(-TOKENS, None))
    return {"activations": mp.read_features(agent.run(decisions, ""), [last], "concat")[:, 0]}


def _forced(agent: Agent, layer: int, decisions: Sequence[Decision]) -> dict[str, Any]:
    probabilities, outside = map(np.array, zip(*agent.force(decisions), strict=True))
    return {**_activations(agent, layer, decisions), "probabilities": probabilities, "outside": outside}
