import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import mechplan as mp
from mechplan.core.stats import Bootstrap, split

VALUES = np.random.default_rng(0).normal(1, 1, size=80)


def test_the_interval_agrees_with_scipys():
    expected = scipy.stats.bootstrap((VALUES,), np.mean, method="percentile", rng=0).confidence_interval
    np.testing.assert_allclose(Bootstrap(80).mean(VALUES)[1:], expected, atol=0.02)
    np.testing.assert_allclose(Bootstrap(80).statistic(lambda rows: VALUES[rows].mean()), Bootstrap(80).mean(VALUES))


def test_copies_within_a_group_add_no_certainty():
    copies, groups = np.repeat(VALUES, 10), np.repeat(np.arange(80), 10)
    np.testing.assert_allclose(Bootstrap(groups).mean(copies), Bootstrap(80).mean(VALUES))
    assert np.ptp(Bootstrap(800).mean(copies)) < np.ptp(Bootstrap(80).mean(VALUES)) / 2


def test_a_ratio_shares_its_resamples_and_skips_what_was_not_measured():
    top = np.where(np.arange(80) % 2, VALUES / 2, np.nan)
    np.testing.assert_allclose(Bootstrap(80).ratio(top, VALUES), [0.5, 0.5, 0.5])


def test_a_ratio_over_something_near_zero_has_no_interval():
    assert np.isnan(Bootstrap(80).ratio(VALUES, VALUES - VALUES.mean() + 0.01).low)


def test_one_example_has_no_interval():
    assert f"{Bootstrap(1).mean([2.0])}" == "2.00 [no interval]"


@given(st.lists(st.integers(0, 9), min_size=3, max_size=40).filter(lambda g: len(set(g)) >= 3), st.integers(0, 99))
def test_a_split_covers_everything_and_keeps_groups_whole(groups, seed):
    parts = split(groups, (0.7, 0.15, 0.15), seed)
    assert sorted(np.concatenate(parts)) == list(range(len(groups))) and all(map(len, parts))
    assert sum(len({groups[i] for i in part}) for part in parts) == len(set(groups))


def test_too_few_groups_says_how_many_more():
    with pytest.raises(mp.InputError, match="Add 1 more"):
        split(["a", "b", "a"], (1, 1, 1))
