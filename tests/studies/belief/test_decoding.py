import numpy as np
import pytest
import worlds
from hypothesis import given
from hypothesis import strategies as st

from mechplan.methods.probes.probe import Probe
from mechplan.studies.agents.grid import DoorKey
from mechplan.studies.belief.regret import decoding
from mechplan.studies.belief.world import World

GRID = World(DoorKey())
OPEN = np.array([GRID.index[state] for state in GRID.open])


def test_no_state_is_on_both_sides_of_a_split(monkeypatch):
    """Each activation is its state's number, and a spy notes what every probe is fitted on and asked about."""
    sides = []

    class Spy:
        def __init__(self, features, labels, **_):
            self.trained, self.classes = set(features[:, 0]), len(set(labels))

        def probabilities(self, features):
            sides.append((self.trained, set(features[:, 0])))
            return np.full((len(features), self.classes), 1 / self.classes)

    monkeypatch.setattr(Probe, "fit", Spy)
    visited = np.repeat(OPEN, 3)
    folds = decoding.state_folds(GRID.factors, visited)
    found = decoding.decode(visited[:, None], visited, GRID.factors, folds)
    assert len(sides) == 3 * decoding.FOLDS and all(tested and not trained & tested for trained, tested in sides)
    read = set(visited[np.isfinite(found["position"][:, 0])])
    assert read == set().union(*(tested for _, tested in sides))
    assert {GRID.states[state].position[0] for state in read} == {5, 6, 7} and len(read) == 56


@given(st.sets(st.sampled_from(OPEN.tolist()), min_size=1), st.integers(0, 99))
def test_every_class_stays_in_training(visited, seed):
    visited = np.array(sorted(visited))
    folds = decoding.state_folds(GRID.factors, visited, seed)
    assert (np.delete(folds, visited) == decoding.NEVER).all()
    for fold in range(decoding.FOLDS):
        for classes in GRID.factors.values():
            assert set(classes[visited[folds[visited] != fold]]) == set(classes[visited])


def test_the_belief_is_the_product_over_reachable_states():
    factors = {"key": np.array([0, 1, 1]), "door": np.array([0, 0, 1])}
    found = decoding.joint({"key": np.array([[0.2, 0.8]]), "door": np.array([[0.75, 0.25]])}, factors)
    np.testing.assert_allclose(found, np.array([[0.15, 0.6, 0.2]]) / 0.95)


@pytest.mark.parametrize("factored", [True, False])
def test_probes_read_a_code_that_is_shared_between_states_and_cannot_memorise(factored):
    world = World(worlds.Corridor(12))
    visited = np.repeat(np.arange(len(world.states)), 4)
    arbitrary = np.random.default_rng(0).normal(size=(len(world.states), 40))[visited]
    folds = decoding.state_folds(world.factors, visited)
    found = decoding.decode(worlds.code(world, visited) if factored else arbitrary, visited, world.factors, folds)
    accuracy = (found["position"].argmax(1) == world.factors["position"][visited]).mean()
    assert accuracy > 0.9 if factored else accuracy < 0.3


def test_calibration_makes_a_wrong_probe_unsure():
    world = World(worlds.Corridor(12))
    visited = np.repeat(np.arange(len(world.states)), 4)
    given = np.eye(len(world.states))[visited] @ np.random.default_rng(0).normal(size=(len(world.states), 10))
    folds = decoding.state_folds(world.factors, visited)
    raw, scaled = (decoding.decode(given, visited, world.factors, folds, 0, on)["position"] for on in (False, True))
    assert (raw.argmax(1) == scaled.argmax(1)).all()
    assert raw.max(1).mean() > 0.5 > 0.15 > scaled.max(1).mean()
