from types import SimpleNamespace

import numpy as np
import pytest
import tiny

import mechplan as mp
from mechplan.methods.handoff.heads import random_heads
from mechplan.toolkit import Estimate, Handoff, HandoffReport

HEADS = [(0, 1), (1, 2)]


def effects(model, pairs):
    return mp.find_handoff(model, pairs, heads=HEADS, force=True).effects


def test_two_stage_equals_simple_only_where_the_source_is_the_one_difference(tiny_model):
    same = effects(tiny_model("llama"), tiny.pairs())
    assert same["two_stage"] == pytest.approx(same["simple"], abs=1e-4) != pytest.approx(same["strict"], abs=1e-3)
    donors = [text.replace("gave", "sat") for text in tiny.DONORS]
    spans = {"source": ["John", "Tom", "Sid"], "donor_source": ["Mary", "James", "Dan"]}
    apart = effects(tiny_model("llama"), tiny.pairs(donor=donors, **spans))
    assert abs(apart["two_stage"] - apart["simple"]) > 0.01


def test_a_model_that_fails_the_task_is_not_swept(tiny_model):
    model = tiny_model("llama")
    report = mp.find_handoff(model, mp.ioi_pairs(12, model=model))
    assert report.verdict == "cannot do task" and report.heads == [] and report.handoff_layer is None
    assert set(report.results) == {"base", "donor"} and report.recovered["simple"] is None


def toward_the_donor(model, pairs):
    """A metric on which any model does the task: nearness to the donor's output."""
    reference = mp.Run(model, pairs.donor)
    return mp.Metric(lambda ours, theirs: -(ours - theirs).norm(), mp.logits(), reference.at(mp.logits()))


def test_a_target_before_the_source_gets_no_handoff(tiny_model):
    model, pairs = tiny_model("llama"), tiny.pairs(target=["and"] * 3)
    report = mp.find_handoff(model, pairs, metric=toward_the_donor(model, pairs), force=True)
    assert report.verdict == "no handoff" and report.target_effect == [0, 0, 0]
    assert report.source_effect[0] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("last", "is_said"), [(0.5, True), (0.0, False)])
def test_a_move_in_the_last_layer_is_named_as_unseen(last, is_said):
    curves = np.array([[1, 1, last], [0, 0, 0]])[..., None] + np.linspace(-0.01, 0.01, 12)
    axes = {"position": ["source", "target"], "layer": range(3), "example": range(12)}
    results = {"residual": mp.Result.from_arrays(curves, axes, np.zeros(12), np.ones(12))}
    search = SimpleNamespace(either_sign=False)
    found = Handoff(search, Estimate(1, 1, 1), verdict="no handoff", source_matters=True, results=results)
    assert ("entering the last layer" in HandoffReport(found).finding()) == is_said


@pytest.mark.parametrize(("gap", "high"), [(2 / 3, 0.2425 * 3 / 2), (np.pi, 0)])
def test_a_test_that_moved_no_sample_is_less_certain_than_one_that_moved_no_logit(gap, high):
    ends = {"base": np.zeros(12), "donor": np.full(12, gap)}
    results = {name: mp.Result.from_arrays(values, {"example": range(12)}) for name, values in ends.items()}
    search = SimpleNamespace(base=SimpleNamespace(subset=lambda rows: SimpleNamespace(groups=rows)))
    found = Handoff(search, reported=np.arange(12), results=results)
    found.add_test("idle", np.zeros(12))
    assert tuple(found.figures["effects"]["idle"]) == pytest.approx((0, -high, high), abs=1e-4)


def test_a_metric_that_reads_another_run_works_on_held_out_pairs(tiny_model):
    model = tiny_model("gemma3")
    pairs = mp.ioi_pairs(12, model=model)
    report = mp.find_handoff(model, pairs, metric=toward_the_donor(model, pairs))
    assert report.verdict == "handoff" and len(report.reported_pairs) == 6
    assert not set(report.reported_pairs) & set(report.results["heads"].values.example.values)


def test_random_heads_are_never_the_chosen_and_widen_their_layers(tiny_model):
    base, _ = tiny.runs(tiny_model("llama"))
    assert {head for draw in random_heads(base, [(0, 1)], 0) for head in draw} == {(0, 0), (0, 2), (0, 3)}
    crowded = [(0, 0), (0, 1), (0, 2)]
    drawn = {head for draw in random_heads(base, crowded, 0) for head in draw}
    assert {layer for layer, _ in drawn} == {0, 1} and not drawn & set(crowded)


@pytest.mark.parametrize("heads", [[(0, 9)], [(7, 0)], [(0, 1), (0, 1)], [], "0.1"])
def test_bad_heads_are_refused(heads, tiny_model):
    with pytest.raises(mp.InputError):
        mp.find_handoff(tiny_model("llama"), tiny.pairs(), heads=heads)


CAPITALS = {
    **{"France": "Paris", "Italy": "Rome", "Germany": "Berlin", "Japan": "Tokyo", "Spain": "Madrid"},
    **{"Russia": "Moscow", "China": "Beijing", "Greece": "Athens", "Egypt": "Cairo", "Poland": "Warsaw"},
    **{"Ireland": "Dublin", "Austria": "Vienna"},
}


@pytest.mark.slow
def test_heads_are_sought_up_to_the_layer_that_they_are_measured_against(gpt2):
    prompts = [f"The capital of {country} is" for country in CAPITALS]
    answers = [f" {city}" for city in CAPITALS.values()]
    pairs = mp.Pairs(prompts, prompts[1:] + prompts[:1], answers, answers[1:] + answers[:1])
    report = mp.find_handoff(gpt2, pairs)
    below = mp.find_handoff(gpt2, pairs, head_layers=range(report.handoff_layer - 2, report.handoff_layer))
    print(report.finding, below.finding, sep="\n")
    best = int(np.argmax(report.target_effect))
    assert best > report.handoff_layer and report.results["heads"].effect.layer.values.tolist() == list(range(best))
    assert [10, 0] in map(list, report.heads) and report.recovered["simple"] > below.recovered["simple"] + 0.1
    swept = report.results["heads"].values.sel(layer=below.results["heads"].values.layer)
    np.testing.assert_allclose(swept, below.results["heads"].values, atol=1e-3)


@pytest.mark.acceptance
def test_the_default_pairs_find_the_s_inhibition_heads(gpt2):
    pairs = mp.ioi_pairs()
    assert len(pairs) >= 32 and len({len(one.tokens) for one in mp.Run(gpt2, pairs.base).examples}) > 2
    report = mp.find_handoff(gpt2, pairs)
    print(report)
    heads = set(map(tuple, report.heads))
    assert report.verdict == "handoff" and len(heads) <= 6 and len(heads & {(7, 3), (7, 9), (8, 6), (8, 10)}) >= 3
    assert report.recovered["simple"] >= 0.8 and abs(report.recovered["random_heads"]) <= 0.15
    assert report.necessity["heads"] > 0.5 > np.abs(report.necessity["random_heads"]) + 0.35
