from dataclasses import replace

import numpy as np
import pytest
import worlds

from mechplan.studies.agents.grid import DoorKey
from mechplan.studies.belief.regret.decoding import blind
from mechplan.studies.belief.regret.stage import BETAS, measure
from mechplan.studies.belief.world import World

GRID, CORRIDOR = World(DoorKey()), World(worlds.Corridor())


def means(scores):
    return {name: np.nanmean(values, -1) for name, values in scores.items()}


@pytest.fixture(scope="module")
def careless():
    return measure(GRID, worlds.simulate(GRID, blur=0.05, careless=0.5))


@pytest.fixture(scope="module")
def unsure():
    return measure(GRID, worlds.simulate(GRID, blur=0.7, careless=0))


@pytest.mark.parametrize("values", ["own", "planner"])
def test_knowing_and_acting_badly_is_gap(careless, values):
    parts = means(careless.parts[values])
    print(parts)
    assert parts["gap"] > 3 * parts["information"]
    assert parts["gap"] > 0.4 * parts["random_gap"]  # half of its moves are random


@pytest.mark.parametrize("values", ["own", "planner"])
def test_being_unsure_and_acting_well_is_information(unsure, careless, values):
    parts = means(unsure.parts[values])
    print(parts)
    assert parts["information"] > 3 * parts["gap"]
    assert parts["entropy"] > 3 * means(careless.parts[values])["entropy"]


def test_controls_sit_where_they_should(careless):
    accuracy, decoded = means(careless.accuracy), {name: means(x) for name, x in careless.decoded.items()}
    assert accuracy["own_chance"] == 0.25 and 0.35 < accuracy["own"] < 0.625
    assert accuracy["planner_one_hot"] >= 0.99 > 0.5 > accuracy["planner_chance"]
    assert decoded["probes"]["whole_state"] > 0.8 > 0.1 > decoded["blind"]["whole_state"]
    assert decoded["blind"]["position"] <= decoded["blind"]["position_within_1"] < decoded["blind"]["position_within_2"]
    assert means(careless.parts["blind"])["information"] > 3 * means(careless.parts["own"])["information"]


def test_the_values_scale_follows_beta(careless):
    scaled = means(careless.sweep)["gap"] * BETAS
    np.testing.assert_allclose(scaled, means(careless.parts["own"])["gap"], rtol=0.3)


def test_a_trajectorys_own_actions_and_activations_do_not_shape_its_values():
    rng = np.random.default_rng(0)
    visited = np.resize([CORRIDOR.index[state] for state in CORRIDOR.open], 80)
    visits = worlds.visits(rng.normal(size=(80, 12)), visited, rng.integers(3, size=80))
    action, activations = visits.action.copy(), visits.activations.copy()
    action[1:4], activations[1:4] = (action[1:4] + 1) % 3, 5
    before, after = (
        measure(CORRIDOR, one, decode=lambda _, *rest: blind(*rest[:3])).sweep["log_likelihood"]
        for one in (visits, replace(visits, action=action, activations=activations))
    )
    assert np.isfinite(before[:, 0]).all() and (before[:, 0] == after[:, 0]).all()
    assert not np.allclose(before[:, 4:], after[:, 4:], equal_nan=True)


def test_it_says_how_much_more_it_needs():
    states = np.array([CORRIDOR.index[cell, lit] for cell in range(4) for lit in (False, True)])

    def played(passes):
        visited = np.tile(states, passes)
        return measure(CORRIDOR, worlds.visits(worlds.code(CORRIDOR, visited), visited, 0 * visited, steps=8))

    # Cell 3 leads to a cell that nobody visits, which leaves six usable steps in each pass.
    assert played(0).needs == played(1).needs == {"states": 5, "steps": 30, "trajectories": 5}
    short = played(3)
    assert short.needs == {"steps": 12, "trajectories": 2} and short.decoded and not short.parts
    assert np.isfinite(played(5).parts["own"]["gap"]).sum() == 30
