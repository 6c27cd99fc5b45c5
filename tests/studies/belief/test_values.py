import numpy as np
import pytest
import torch
from scipy.special import softmax

import mechplan as mp
from mechplan.studies.agents.grid import DoorKey
from mechplan.studies.belief import fit_values
from mechplan.studies.belief.regret.values import state_features
from mechplan.studies.belief.world import World

GRID = World(DoorKey())
ONE_HOT = np.eye(len(GRID.states))


def planted(width, visits, beta=1.0, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(len(GRID.states), width))
    q = (features @ rng.normal(size=width) / np.sqrt(width))[GRID.successors]
    return features, q, rng.multinomial(visits, softmax(beta * q, axis=1))


def ordering_kept(fitted, true):
    fitted, true = (q[:, :, None] - q[:, None, :] for q in (fitted, true))
    return (np.sign(fitted) == np.sign(true))[true != 0].mean()


@pytest.mark.parametrize(("width", "beta"), [(8, 1.0), (8, 0.5), (200, 1.0)])
def test_planted_values_and_their_action_ordering_are_recovered(width, beta):
    features, q, counts = planted(width, 1000, beta)
    found = fit_values(features, GRID.successors, counts, beta=beta)
    assert ordering_kept(found.q, q) > 0.97
    centred = [x - x.mean(1, keepdims=True) for x in (found.q, q)]
    assert np.abs(centred[0] - centred[1]).mean() < 0.05
    unrelated = fit_values(features, GRID.successors, planted(width, 1000, seed=1)[2])
    assert ordering_kept(unrelated.q, q) < 0.8


def test_the_planner_on_one_hot_states_gives_optimal_actions():
    everyone, playing = np.arange(len(GRID.states)), GRID.optimal.any(1)
    features = state_features(ONE_HOT, everyone, len(everyone))
    found = fit_values(features, GRID.successors, GRID.planner_policy)
    assert (found.choice * GRID.optimal).sum(1)[playing].mean() >= 0.99


def test_the_fit_is_the_optimum_that_autograd_finds():
    features, _, counts = planted(100, 5)
    theta = torch.zeros(100, dtype=torch.float64, requires_grad=True)
    phi, solver = torch.tensor(features), torch.optim.LBFGS([theta], max_iter=500, line_search_fn="strong_wolfe")

    def loss():
        solver.zero_grad()
        fit = (torch.tensor(counts) * (2 * (phi @ theta)[GRID.successors]).log_softmax(1)).sum()
        total = 0.3 / 2 * theta.square().sum() * phi.square().sum(1).mean() - fit
        total.backward()
        return total

    solver.step(loss)
    found = fit_values(features, GRID.successors, counts, beta=2, l2=0.3)
    np.testing.assert_allclose(found.of_state, (phi @ theta).detach(), atol=1e-3)


def test_a_state_beside_one_without_features_has_no_values_and_its_steps_are_left_out():
    features, _, counts = planted(8, 20)
    features[5] = np.nan
    beside = (GRID.successors == 5).any(1)
    found = fit_values(features, GRID.successors, counts)
    assert (found.defined == ~beside).all() and np.isnan(found.choice[beside]).all()
    counts[beside, 0] += 1000
    np.testing.assert_allclose(fit_values(features, GRID.successors, counts).q, found.q)


def test_features_are_means_of_standardised_activations():
    found = state_features(np.array([[0, 7.0], [2, 7], [4, 7], [10, 7]]), np.array([0, 0, 0, 2]), 3)
    np.testing.assert_allclose(found, np.array([[-2, 0], [np.nan, np.nan], [6, 0]]) / np.sqrt(14))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"l2": 0}, "above 0"),
        ({"counts": np.zeros(GRID.optimal.shape)}, "Visit more states"),
        ({"counts": -GRID.planner_policy}, "negative"),
        ({"successors": GRID.successors - 1}, "index"),
        ({"features": ONE_HOT[1:]}, "shape"),
    ],
)
def test_bad_input(changes, words):
    with pytest.raises(mp.InputError, match=words):
        fit_values(**{"features": ONE_HOT, "successors": GRID.successors, "counts": GRID.planner_policy, **changes})
