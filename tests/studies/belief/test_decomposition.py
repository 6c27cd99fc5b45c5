import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mechplan as mp
from mechplan.studies.belief import decompose


@st.composite
def cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    states, actions = draw(st.integers(1, 12)), draw(st.integers(2, 5))
    beliefs = rng.dirichlet(np.full(states, draw(st.sampled_from([0.05, 1, 20]))), size=8)
    values = rng.normal(size=(states, actions)) * draw(st.sampled_from([1e-3, 1, 1e3]))
    return beliefs, values.round(draw(st.sampled_from([0, 9]))), rng.integers(actions, size=8)


@given(cases())
def test_parts_are_not_negative_and_sum_to_the_regret_as_defined(case):
    beliefs, values, actions = case
    found = decompose(*case)
    assert (found.gap >= 0).all() and (found.information >= 0).all()
    np.testing.assert_allclose(found.gap + found.information, found.regret, atol=1e-9)
    for i, (belief, action) in enumerate(zip(beliefs, actions, strict=True)):
        utility = [sum(p * q for p, q in zip(belief, column, strict=True)) for column in values.T]
        knowing = sum(p * max(row) for p, row in zip(belief, values, strict=True))
        assert found.gap[i] == pytest.approx(max(utility) - utility[action], abs=1e-8)
        assert found.information[i] == pytest.approx(knowing - max(utility), abs=1e-8)
        assert found.random_gap[i] == pytest.approx(max(utility) - np.mean(utility), abs=1e-8)


@given(cases())
def test_a_point_belief_has_no_information_value(case):
    beliefs, values, actions = case
    states = beliefs.argmax(-1)
    found = decompose(np.eye(len(values))[states], values, actions)
    assert not found.information.any() and not found.entropy.any()
    np.testing.assert_allclose(found.gap, values[states].max(-1) - values[states, actions])


@given(cases())
def test_the_best_action_under_the_belief_has_no_gap(case):
    beliefs, values, _ = case
    utility = beliefs @ values
    np.testing.assert_allclose(decompose(beliefs, values, utility.argmax(-1)).gap, 0, atol=1e-9)
    np.testing.assert_allclose(decompose(beliefs, values, utility.argmin(-1)).gap, np.ptp(utility, -1), atol=1e-8)


@given(cases(), st.floats(-1e3, 1e3))
def test_adding_a_constant_changes_nothing_and_scaling_scales(case, constant):
    beliefs, values, actions = case
    found, shifted, doubled = (decompose(beliefs, q, actions) for q in (values, values + constant, 2 * values))
    for name, part in vars(found).items():
        np.testing.assert_allclose(getattr(shifted, name), part, atol=1e-8)
    np.testing.assert_allclose(doubled.regret, 2 * found.regret)


def test_the_worked_example():
    found = decompose([0.5, 0.5], [[2.47, 6.0, 1.0], [2.47, 1.9, 4.68]], 0)
    assert (found.gap, found.information, found.regret) == pytest.approx((1.48, 1.39, 2.87))
    assert found.entropy == pytest.approx(np.log(2))


def test_belief_on_undefined_states_is_dropped_and_counted():
    values = [[1, 0], [0, 3], [np.nan, 9]]
    found = decompose([[0.2, 0.2, 0.6], [0, 0, 1]], values, [0, 0])
    assert (found.gap[0], found.information[0]) == pytest.approx((1, 0.5))
    assert found.dropped.tolist() == [0.6, 1] and np.isnan(found.regret[1])


@pytest.mark.parametrize(
    ("belief", "action", "words"),
    [([0.5, 0.4], 0, "sum to 1"), ([1.5, -0.5], 0, "negative"), ([1, 0], -1, "index"), ([1, 0, 0], 0, "shape")],
)
def test_bad_input(belief, action, words):
    with pytest.raises(mp.InputError, match=words):
        decompose(belief, np.eye(2), action)
