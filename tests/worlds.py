"""A second environment, and simulated agents whose beliefs and habits are known."""

import numpy as np
from scipy.special import softmax

from mechplan.core.metrics import Sample
from mechplan.studies.agents.decisions import Decision
from mechplan.studies.belief.regret.visits import Visits


class Corridor:
    """Walk to the far end and have the lamp on there."""

    actions = ("back", "on", "flip")
    starts = ((0, False),)

    def __init__(self, length=6):
        self.last = length - 1

    def step(self, state, action):
        cell, lit = state
        if action == "flip":
            return cell, not lit
        return min(self.last, max(0, cell + (1 if action == "on" else -1))), lit

    def done(self, state):
        return state == (self.last, True)

    def prompt(self, state):
        return f"Reach cell {self.last} with the lamp lit. Cell {state[0]}, lamp {'lit' if state[1] else 'dark'}."

    def factors(self, state):
        return {"position": state[0], "lit": state[1]}


class Talkative(Corridor):
    def questions(self, state):
        facts = {"lit": state[1], "blocked_back": state[0] == 0}
        return [(name, "status", f"{name}?", ("yes", "no"), "yes" if fact else "no") for name, fact in facts.items()]


def decision(world, state, answer, trajectory="1", reasoning=""):
    best = tuple(np.array(world.actions)[world.optimal[world.index[state]]].tolist())
    return Decision(world.environment.prompt(state), reasoning, world.actions, answer, trajectory, 0, best, state=state)


def scripted(decisions):
    """In place of a random model's text: mostly good moves, some random ones and some that are no answer."""
    for one in decisions:
        rng = np.random.default_rng([int(one.trajectory), one.step])
        answer = rng.choice([*one.best * 5, *one.options, "<b>jump</b>"])
        text = Sample(f'Let me think. I go {answer}. {one.prompt[-18:]}\n\n{{"action": "{answer}"}}')
        text.finished = True
        yield text


def code(world, states):
    """Activations that spell out each factor."""
    return np.hstack([np.eye(classes.max() + 1)[classes[states]] for classes in world.factors.values()])


def visits(activations, states, actions, steps=4):
    rows = np.arange(len(states))
    return Visits(activations, states, actions, [str(row // steps) for row in rows], rows, len(rows))


def simulate(world, *, blur, careless, count=600, seed=0):
    """An agent on a grid sees its position with Gaussian noise, and its activations hold its exact posterior.

    It takes the move with the fewest expected steps left, but for a `careless` share of random moves.
    """
    rng, states = np.random.default_rng(seed), np.array([world.index[state] for state in world.open])
    true = np.resize(rng.permutation(states), count)
    points = np.array([[*state.position, 99 * state.has_key, 99 * state.door_open] for state in world.states])
    seen = points[true] + blur * rng.normal(size=(count, 4))
    belief = softmax(-np.square(seen[:, None] - points).sum(-1) / (2 * blur**2), axis=1)
    steps = np.where(world.optimal.any(1), 1e3, 0)
    for _ in world.states:
        steps = np.minimum(steps, 1 + steps[world.successors].min(1))
    cost = belief @ steps[world.successors]
    actions = (cost + 1e-3 * rng.random(cost.shape)).argmin(1)
    actions = np.where(rng.random(count) < careless, rng.integers(len(world.actions), size=count), actions)
    factors = code(world, np.arange(len(world.states)))
    # Values are no sum over the factors, so each state also has a faint vector of its own.
    vectors = factors @ rng.normal(size=(factors.shape[1], 96)) + 0.3 * rng.normal(size=(len(factors), 96))
    return visits(belief @ vectors, true, actions)
