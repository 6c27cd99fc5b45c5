"""How often each verdict is given where it is false for the most tempting reason, and where it is true."""

import numpy as np
import pytest
import tiny

import mechplan as mp
from mechplan.core.intervals import Intervals
from mechplan.methods.circuits.discovery import beats_controls, faithfulness_figures
from mechplan.methods.handoff.steps import handoff_layer
from mechplan.methods.ioi import PLACES
from mechplan.methods.probes.held_out import against_controls
from mechplan.methods.task import is_clear

WORLDS = 400
pytestmark = pytest.mark.filterwarnings("ignore::mechplan.MechplanWarning")


def share(world, *arguments):
    random = np.random.default_rng(0)
    return np.mean([world(random, *arguments) for _ in range(WORLDS)])


def handoff(random, pairs, layers, source, target, noise):
    """The source has this effect in the first half of the layers, and the target that one in the second."""
    intervals, gaps = Intervals(pairs), random.normal(1, 0.2, pairs)
    early = (np.arange(layers) < layers // 2)[:, None]
    curves = [size * gaps + random.normal(0, noise, (layers, pairs)) for size in (source * early, target * ~early)]
    return handoff_layer(*(intervals.ratio(curve, gaps) for curve in curves), intervals) is not None


@pytest.mark.parametrize("noise", [0.01, 0.5, 3])
@pytest.mark.parametrize(("pairs", "layers"), [(8, 12), (24, 62)])
@pytest.mark.parametrize(("source", "target"), [(0, 1), (0, 0), (1, 0)])
def test_no_handoff_without_both_a_source_and_a_target(source, target, pairs, layers, noise):
    assert share(handoff, pairs, layers, source, target, noise) <= 0.05


def test_a_clear_but_tiny_source_is_no_handoff_and_a_real_one_is():
    assert share(handoff, 24, 12, 0.05, 1, 0.01) == 0
    assert share(handoff, 8, 12, 1, 1, 0.3) > 0.95


def circuit(random, pairs, shuffled, noise):
    whole = random.normal(1, 0.2, pairs)
    shares = {"circuit": 0.9, "shuffled": shuffled, "random": 0}
    gains = {name: size * whole + random.normal(0, noise, pairs) for name, size in shares.items()}
    return beats_controls(faithfulness_figures(gains, whole, Intervals(pairs)))


@pytest.mark.parametrize("noise", [0.02, 0.5])
@pytest.mark.parametrize("pairs", [6, 24])
def test_no_circuit_where_any_heads_would_do(pairs, noise):
    assert share(circuit, pairs, 0.9, noise) <= 0.05


def test_a_circuit_must_lead_its_shuffled_control_by_enough():
    assert share(circuit, 24, 0.8, 0.02) == 0
    assert share(circuit, 24, 0.3, 0.3) > 0.95


def task(random, pairs, gap):
    gaps = random.normal(gap, 1, pairs // 2).repeat(2)  # a mirror image has the same gap
    return is_clear(Intervals([i // 2 for i in range(pairs)]).mean(gaps), either_sign=False)


@pytest.mark.parametrize("pairs", [8, 24])
def test_no_task_without_a_gap(pairs):
    assert share(task, pairs, 0) <= 0.05 and share(task, pairs, 4) > 0.95


def probe(random, accuracy):
    rates = {"probe": accuracy, "shuffled": 0.5, "baseline": 0.5}
    scores = {name: (random.random(30) < rate) * 1.0 for name, rate in rates.items()}
    return against_controls(scores, Intervals(30), is_accuracy=True)["gain"].low > 0


def test_no_label_is_read_by_chance():
    assert share(probe, 0.5) <= 0.05 and share(probe, 0.98) > 0.9


@pytest.mark.slow
def test_random_weights_have_no_circuit_on_the_pairs_that_happen_to_work(tiny_model):
    model, pairs = tiny_model("llama"), tiny.ragged_pairs(96)
    base, donor = (mp.Run(model, side).measure(mp.logit_diff()).values for side in (pairs.base, pairs.donor))
    report = mp.discover_circuit(model, pairs[(donor > base).values], steps=1)
    assert report.faithfulness > 0.5 and report.verdict == "no circuit"
    assert f"{report.shuffled_faithfulness:.2f}" in report.finding


@pytest.mark.slow
def test_on_gpt2_the_place_word_hands_nothing_off(gpt2):
    made = mp.ioi_pairs(24)
    base, donor = ([row.content for row in side.rows] for side in (made.base, made.donor))
    answers = [[row.columns[name] for row in made.base.rows] for name in ("base_answer", "donor_answer")]
    places = [next(f" {place}" for place in PLACES if place in text) for text in base]
    report = mp.find_handoff(gpt2, mp.Pairs(base, donor, *answers, source=places))
    assert report.verdict == "no handoff" and "the source has no clear and sizeable effect" in report.finding


@pytest.mark.slow
def test_an_arbitrary_set_of_heads_is_seldom_a_circuit(tiny_model, full):
    model, pairs, random = tiny_model("llama"), tiny.ragged_pairs(96), np.random.default_rng(0)
    base, donor = (mp.Run(model, side).measure(mp.logit_diff()).values for side in (pairs.base, pairs.donor))
    circuits = [mp.Circuit([divmod(int(x), 4) for x in random.permutation(12)[:4]]) for _ in range(100 if full else 20)]
    reports = [mp.evaluate_circuit(model, pairs[(donor > base).values], one, adds=False) for one in circuits]
    assert np.mean([report.verdict == "circuit" for report in reports]) <= 0.05
