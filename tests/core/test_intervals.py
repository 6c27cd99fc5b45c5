"""Seeded simulations: how often an interval covers the truth, and how often noise is marked."""

import numpy as np
import pytest
import scipy.stats

import mechplan as mp
from mechplan.core.intervals import Intervals
from mechplan.core.stats import Estimate

WORLDS = 4000
VALUES = np.random.default_rng(0).normal(1, 1, size=80)


def result(values, base=None, donor=None, **facts):
    """A cell for each row."""
    axes = {"cell": range(len(values)), "example": range(values.shape[1])}
    return mp.Result.from_arrays(values, axes, base, donor, facts)


def coverage(estimate, truth):
    share = ((estimate.low <= truth) & (truth <= estimate.high)).mean()
    print(f"covers {truth} in {share:.3f}")
    return share


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_eight_normal_pairs(random):
    values = random.normal(size=(WORLDS, 8))
    found = result(values).estimate
    students = 2 * scipy.stats.t.ppf(0.975, 7) * scipy.stats.sem(values, axis=1)
    assert coverage(found, 0) >= 0.93
    width = np.median((found.high - found.low) / students)
    print(f"{width:.2f} times as wide as Student's")
    assert 1 <= width <= 1.25
    assert coverage(found, 1.5) < 0.1


@pytest.mark.parametrize("sign", [1, -1])
def test_twelve_exponential_pairs(sign, random):
    assert coverage(result(sign * random.exponential(size=(WORLDS, 12))).estimate, sign) >= 0.92


def test_twelve_mirrored_pairs_are_six(random):
    values = random.normal(size=(WORLDS, 6)).repeat(2, axis=1)
    assert coverage(result(values, groups=[i // 2 for i in range(12)]).estimate, 0) >= 0.93
    assert coverage(result(values).estimate, 0) < 0.87


@pytest.mark.parametrize("sizes", [[8] * 6, [1, 1, 2, 4, 8, 16], [12, 12], [8] * 3])
def test_correlated_groups(sizes, random):
    groups = np.repeat(range(len(sizes)), sizes)
    shared = random.normal(size=(WORLDS, len(sizes)))[:, groups]
    values = 0.45 * shared + 0.9 * random.normal(size=shared.shape)
    assert coverage(result(values, groups=groups.tolist()).estimate, 0) >= 0.93


@pytest.mark.parametrize("copies", [1, 4])
def test_twelve_at_a_high_rate(copies, random):
    values = (random.random((WORLDS, 12)) < 0.95).repeat(copies, axis=1).astype(float)
    found = result(values, groups=[i // copies for i in range(12 * copies)]).estimate
    assert coverage(found, 0.95) >= 0.93 and (found.low < 0.8).all() and (found.high <= 1).all()


@pytest.mark.parametrize("right", [0, 5, 11, 12])
def test_a_rate_has_wilsons_interval(right):
    expected = scipy.stats.binomtest(right, 12).proportion_ci(method="wilson")
    np.testing.assert_allclose(Intervals(12).rate(np.arange(12) < right)[1:], expected, atol=1e-9)


def test_shares_of_samples(random):
    shares = random.binomial(4, random.beta(9, 1, (WORLDS, 12))) / 4
    assert coverage(Intervals(12).rate(shares), 0.9) >= 0.93


@pytest.mark.parametrize("donor", [None, np.ones(12)])
def test_outcomes_that_all_flip_are_not_certain(donor, random):
    values = (random.random((WORLDS, 12)) < 0.95).astype(float)
    found = result(values, np.zeros(12), donor).estimate
    assert coverage(found, 0.95) >= 0.93 and (found.low < 0.8).all()


@pytest.mark.parametrize("base", [None, np.zeros(10)])
@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5, 0.98])
def test_a_sweep_of_sampled_shares_covers(rate, base, random):
    shares = (random.binomial(3, rate, (WORLDS, 10)) / 3).astype(np.float32)
    assert coverage(result(shares, base).estimate, rate) >= 0.93


@pytest.mark.parametrize("samples", [3, 20, 1000])
@pytest.mark.parametrize("ends", [(), (np.zeros(10),), (np.zeros(10), np.ones(10))])
def test_a_cell_that_no_sample_hit_is_not_certain_beside_other_cells(ends, samples, random):
    shares = (np.stack([random.binomial(samples, 0.5, 10), np.zeros(10)]) / samples).astype(np.float32)
    found = result(shares, *ends).estimate
    wilson = scipy.stats.binomtest(0, 10).proportion_ci(method="wilson")
    assert (found.low[1], found.high[1]) == pytest.approx(wilson)
    assert (found.low[0], found.high[0]) == pytest.approx(Intervals(10).mean(shares[0])[1:])


def test_sampled_shares_that_agree_in_two_results_may_still_differ(random):
    first, second = (result(np.stack([random.binomial(3, 0.5, 10) / 3, np.zeros(10)])) for _ in range(2))
    found = (first - second).estimate
    assert (found.low[1], found.high[1]) == pytest.approx((-0.2775, 0.2775), abs=1e-4)


def test_a_difference_of_effects_is_widened_in_the_units_of_the_gap():
    idle = result(np.zeros((1, 10)), np.zeros(10), np.full(10, 1 / 3))
    none = idle - idle
    assert none.estimate.high[0] == pytest.approx(3 * 0.2775, abs=1e-3) == idle.estimate.high[0]
    assert (none - none).estimate.high[0] == pytest.approx(6 * 0.2775, abs=1e-3)


@pytest.mark.parametrize("others", [[0, 1], [0, 1 / 3, 2 / 3]])
def test_only_the_examples_that_were_measured_rule_out_an_unseen_outcome(others):
    few = np.where(np.arange(48) < 4, 0, np.nan)
    found = result(np.stack([np.resize(others, 48), few]), np.zeros(48))
    wilson = scipy.stats.binomtest(0, 4).proportion_ci(method="wilson").high
    assert found.estimate.high[1] == pytest.approx(wilson) == (found - found).estimate.high[1]
    assert Intervals(48).within(Intervals(48).mean(few), 0, 1, few).high == pytest.approx(wilson)


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_a_probability_that_an_edit_cannot_reach_is_certain(scale, random):
    base, edited = scale * random.random((2, 10))
    found = result(np.stack([edited, base]), base).estimate
    assert found.low[0] < found.high[0]
    assert found.low[1] == found.high[1] == 0


@pytest.mark.parametrize("gain", [0.05, 0.5, 0.95])
def test_a_difference_of_rates_covers_and_stays_possible(gain, random):
    intervals = Intervals(12)
    plain = intervals.mean(random.random((WORLDS, 12)) < gain)
    found = intervals.within(plain, -1, 1)
    assert coverage(found, gain) >= 0.93
    assert (found.low < found.high).all() and (found.high <= 1).all()
    assert gain == 0.5 or coverage(plain, gain) < 0.6


def test_an_effect_over_an_uncertain_gap(random):
    gaps = random.normal(3, 1, size=(WORLDS, 8))
    assert coverage(Intervals(8).ratio(gaps / 2 + random.normal(size=gaps.shape), gaps), 0.5) >= 0.93


def test_a_ratio_skips_what_was_not_measured():
    top = np.where(np.arange(80) % 2, VALUES / 2, np.nan)
    np.testing.assert_allclose(Intervals(80).ratio(top, VALUES), [0.5, 0.5, 0.5])


def test_a_ratio_over_something_near_zero_has_no_interval():
    assert np.isnan(Intervals(80).ratio(VALUES, VALUES - VALUES.mean() + 0.01).low)


def test_copies_within_a_group_add_no_certainty():
    copies, groups = np.repeat(VALUES, 10), np.repeat(np.arange(80), 10)
    np.testing.assert_allclose(Intervals(groups).mean(copies), Intervals(80).mean(VALUES))


def test_any_statistic_is_bootstrapped_and_allows_for_few_groups(random):
    expected = scipy.stats.bootstrap((VALUES,), np.mean, method="percentile", rng=0).confidence_interval
    np.testing.assert_allclose(Intervals(80).statistic(lambda rows: VALUES[rows].mean())[1:], expected, atol=0.02)
    values = random.normal(size=(1000, 8))
    assert coverage(Intervals(8).statistic(lambda rows: values[:, rows].mean(1)), 0) >= 0.93


@pytest.mark.parametrize("cells", [144, 1984])
@pytest.mark.parametrize("pairs", [8, 24])
def test_pure_noise_is_seldom_marked(cells, pairs, random):
    marked = [result(random.normal(size=(cells, pairs)), seed=seed).clear.any() for seed in range(200)]
    assert np.mean(marked) <= 0.07


def test_a_real_effect_is_marked_in_the_table_and_on_the_map(random):
    values = random.normal(size=(12, 12, 24))
    axes = {"layer": range(12), "head": range(12), "example": range(24)}
    noise = mp.Result.from_arrays(values.copy(), axes)
    assert (noise.interval.prod("bound") > 0).sum() > 2 and "None of these effects is clear" in repr(noise)
    values[8, 6] += 2
    found = mp.Result.from_arrays(values, axes)
    assert np.argwhere(found.clear.values).tolist() == [[8, 6]]
    assert [line.split()[:2] for line in repr(found).splitlines() if line.endswith("*")] == [["8", "6"]]
    dots = mp.Report("Heads", [found]).blocks[0]["figure"]["data"][0]["text"]
    assert np.argwhere(np.array(dots) != "").tolist() == [[8, 6]]


def test_a_rate_is_not_marked_for_being_above_zero(random):
    rates = result(random.random((5, 24)))
    assert not rates.clear.any() and "clear" not in repr(rates)


@pytest.mark.parametrize(
    ("figure", "text"),
    [
        (Intervals(1).mean([2.0]), "2.00 [no interval]"),
        (Estimate(0.92, 0.88, 0.95), "0.92 [0.88, 0.95]"),
        (Estimate(-0.00213, -0.0031, -0.0012), "-0.0021 [-0.0031, -0.0012]"),
        (Estimate(0.9984, 0.9971, 0.9993), "0.998 [0.997, 0.999]"),
        (Estimate(1e-9, -1e-9, 3e-9), "0.00 [0.00, 0.00]"),
    ],
)
def test_a_figure_has_enough_digits_to_be_read(figure, text):
    assert f"{figure}" == text
