"""The statistics, on made-up traces with a planted answer, each beside traces without it."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from mechplan.studies.agents.sentences import commitment_index
from mechplan.studies.reasoning import Decision, read_decisiveness
from mechplan.studies.reasoning.commitment import commitment_figures, settling
from mechplan.studies.reasoning.hidden_states import (
    TooFew,
    attention_at_switches,
    cluster_sentences,
    read_action,
    spearman,
)
from mechplan.studies.reasoning.traces import Hidden, Trace, decisiveness

SENTENCE = " We think on."


def trace(first, name="1", text=None, hidden=None):
    """`first` is the probability of "A", the answer, at each cut. Each sentence is ten tokens."""
    sentences = text or [SENTENCE] * (len(first) - 1)
    decision = Decision("Which?", "".join(sentences), ("A", "B"), "A", name, best=("B",))
    cuts, first = np.cumsum([0, *map(len, sentences)]).tolist(), np.array(first)
    return Trace(decision, cuts, 10 * np.arange(len(first)), np.stack([first, 1 - first], 1), 0 * first, hidden)


def traces(hidden, count=60):
    """Traces of ten sentences that commit at a random cut. `hidden(trace, random)` gives their states."""
    random, found = np.random.default_rng(0), []
    for number in range(count):
        sure = random.uniform(0.55, 1, 11)
        first = np.where(np.arange(11) >= random.integers(1, 9), sure, 1 - sure)
        found.append(trace(first, str(number), hidden=Hidden(*hidden(trace(first), random))))
    return found


@given(st.lists(st.integers(0, 2), min_size=1, max_size=12))
def test_commitment_starts_the_last_unbroken_run(preferred):
    assert commitment_index(preferred) == min(i for i in range(len(preferred)) if len(set(preferred[i:])) == 1)


def test_decisiveness():
    assert decisiveness(np.array([[0.25] * 4, [1, 0, 0, 0], [0.5, 0.5, 0, 0]])) == pytest.approx([0, 1, 0.5])


def test_figures_worked_by_hand():
    text = [SENTENCE, SENTENCE, SENTENCE, " So the answer is A."]
    found = commitment_figures([trace([0.6, 0.2, 0.8, 0.9, 1], "1", text), trace([0.7, 0.9], "2")])
    expected = {"median": 0.25, "switches": 1, "before_reasoning": 0.5, "prefers_best": 1 / 7, "textual_lag": 0.5}
    assert {name: found[name].value for name in expected} == pytest.approx(expected)
    assert found["along"]["eventual"].value[[0, 3, 5, 10]] == pytest.approx([0.65, 0.45, 0.75, 0.95])
    assert found["along"]["switch"].value[[2, 4, 7, 9]] == pytest.approx([1, 1, 0, 0])
    assert found["around"]["eventual"].value[1:] == pytest.approx([0.6, 0.2, 0.8, 0.9, 1, np.nan], nan_ok=True)


def test_a_few_traces_that_always_prefer_the_best_option_are_no_certainty():
    made = [trace([0.2, 0.1], str(number)) for number in range(40)]
    with_no_best = [replace(one, decision=replace(one.decision, best=())) for one in made[12:]]
    found = commitment_figures(made[:12] + with_no_best)
    assert tuple(found["prefers_best"]) == pytest.approx((1, 0.7575, 1), abs=1e-4)


def test_the_control_for_commitment_is_the_mean_over_every_order_of_the_runs():
    runs, shares = [(0, 1), (1, 4), (0, 2)], np.linspace(0, 1, 8) ** 2
    orders = [[0, *(n for n, (_, size) in enumerate(order) for _ in range(size))] for order in permutations(runs)]
    own, shuffled = settling(np.array([1, *(option for option, size in runs for _ in range(size))]), shares)
    assert own == shares[6]
    assert np.mean(shuffled) == pytest.approx(np.mean([shares[commitment_index(order)] for order in orders]))


def test_the_curve_before_any_mention_stops_at_the_first_one():
    text = [SENTENCE, SENTENCE, " Option B is poor.", SENTENCE]
    found = commitment_figures([trace([0.3, 0.4, 0.7, 0.9, 1], "1", text)])
    assert found["rise_before_mention"].value == pytest.approx(0.4)
    assert found["along"]["before_mention"].value[[0, 3, 7, 8]] == pytest.approx([0.3, 0.4, 0.7, np.nan], nan_ok=True)


def test_commitment_by_answer_and_by_kind():
    early, late = trace([0.9, 0.9, 0.9]), trace([0.9, 0.9, 0.1], "2")
    late = replace(late, decision=replace(late.decision, answer="B", kind="hard"))
    found = commitment_figures([early, late])
    assert {name: own["median"].value for name, own in found["by_answer"].items()} == {"A": 0, "B": 1}
    assert {name: own["median"].value for name, own in found["by_kind"].items()} == {"hard": 1}


def test_switches_to_the_runner_up():
    rows = np.array([[0.5, 0.3, 0.2], [0.3, 0.6, 0.1], [0.1, 0.2, 0.7], [0.1, 0.2, 0.7]])
    one = trace([0.5] * 4)
    found = commitment_figures([replace(one, decision=replace(one.decision, options="ABC"), probabilities=rows)])
    assert (found["switches_to_runner_up"].value, found["chance_runner_up"].value) == (0.5, 0.5)


def test_the_curves_around_commitment_are_flat_where_no_trace_changes():
    """Decisive traces switch at once and wavering ones late, so plain means would rise at the commitment."""
    given = [trace([0.01, *[0.99] * 4], "1"), trace([*[0.4] * 4, 0.6], "2")]
    assert np.ptp(commitment_figures(given)["around"]["decisiveness"].value) < 1e-9


def test_intervals_resample_trajectories_and_not_decisions():
    def interval(names):
        found = commitment_figures([trace([0.2 + 0.6 * (i < 20), 0.9], name) for i, name in enumerate(names)])
        return found["switches"].high - found["switches"].low

    assert interval([str(i // 10) for i in range(40)]) > 2 * interval([str(i) for i in range(40)])


@pytest.mark.parametrize("planted", [True, False])
def test_a_cluster_of_commitments_is_found_and_one_of_early_sentences_is_not(planted):
    def hidden(one, random):
        marked = np.arange(1, 11) == one.commitment if planted else np.arange(10) < 8
        states = random.normal(size=(10, 16)) + 12 * marked[:, None] * np.eye(16)[0]
        return states, states, np.zeros(10)

    enriched = [x["commitment"] for x in cluster_sentences(traces(hidden)) if x["commitment"]["enriched"]]
    assert sum(x["share"].value for x in enriched) == pytest.approx(float(planted))


@pytest.mark.parametrize("ratio", [1.5, 1])
def test_attention_at_switches_is_set_against_the_same_place(ratio):
    def hidden(one, random):
        return np.zeros((10, 2)), np.zeros((10, 2)), np.linspace(0.6, 0.01, 10) * ratio**one.switches

    assert attention_at_switches(traces(hidden))["ratio"].value == pytest.approx(ratio, abs=1e-3)


@pytest.mark.parametrize("spoken", [True, False])
def test_decoding_the_answer_is_set_against_the_windows_own_tokens(spoken):
    states = {answer: np.tile(np.eye(2)[i], (1, 1)) for i, answer in enumerate("AB")}
    given = [trace([0.5, 0.9], str(i), hidden=Hidden(states["AB"[i % 2]], None, None)) for i in range(60)]
    given = [replace(one, decision=replace(one.decision, answer="AB"[i % 2])) for i, one in enumerate(given)]
    found = read_action(given, [[7, i % 2 if spoken else 3] for i in range(60)])
    assert found["window"].value == 1
    assert (found["window_minus_tokens"].low > 0) != spoken


@pytest.mark.parametrize("carried", [True, False])
def test_the_readout_beats_its_baselines_only_where_the_window_knows(carried):
    def hidden(one, random):
        states = random.normal(size=(10, 4)) + 20 * carried * one.decisiveness[1:, None] * np.eye(4)[0]
        return states, states, np.zeros(10)

    found = read_decisiveness(traces(hidden))
    assert (found["window"].low > 0.8) == (found["window_minus_length"].low > 0) == carried
    with pytest.raises(TooFew, match="needs 20"):
        read_decisiveness(traces(hidden, 2))


def test_rank_correlations():
    place, first, second = np.random.default_rng(0).normal(size=(3, 400)).round(1)
    first, second = first + 2 * place, second + 2 * place
    xy, xz, yz = spearmanr([first, second, place], axis=1).statistic[np.triu_indices(3, 1)]
    assert spearman(first, second) == pytest.approx(xy)
    assert spearman(first, second, place) == pytest.approx((xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2)))
    assert np.isnan(spearman(first, np.ones(400)))
