"""Launches and waits, which decide the speed on a GPU. They are counted, so they hold on any machine."""

import gpu_costs
import pytest
import tiny

import mechplan as mp
from mechplan.methods.handoff.heads import attention_between


def assert_cheap(model, count, sweep):
    pairs = tiny.ragged_pairs(count)
    values, ours = gpu_costs.our_sweep(model, pairs, sweep)
    sampled, theirs = gpu_costs.their_sweep(model, pairs, sweep, sample=3)
    if sweep == "heads":  # the others' cells are not TransformerLens's
        assert {cell: values[cell] for cell in sampled} == pytest.approx(sampled, abs=1e-4)
    assert 0 < ours["launches"] <= gpu_costs.LAUNCH_SHARE * theirs["launches"]
    assert 0 < ours["sync"] <= gpu_costs.WAITS_PER_CELL * theirs["cells"]


@pytest.mark.parametrize(("count", "lengths"), [(8, 8), (64, 16)])
def test_the_pairs_are_ragged_and_all_differ(count, lengths, tiny_model):
    tokens = [one.tokens for one in mp.Run(tiny_model("gpt2"), tiny.ragged_pairs(count).base).examples]
    assert (len(set(tokens)), len(set(map(len, tokens)))) == (count, lengths)


def test_a_sample_of_transformer_lens_cells_scales_to_all(shaped_model):
    few, every = (gpu_costs.their_sweep(shaped_model(3, 4), tiny.pairs(), "heads", size)[1] for size in (3, 12))
    assert few["launches"] == pytest.approx(every["launches"], rel=0.01)


@pytest.mark.parametrize("count", [8, 64, pytest.param(256, marks=pytest.mark.acceptance)])
@pytest.mark.parametrize("sweep", gpu_costs.SWEEPS)
def test_a_sweep_of_gpt2s_shape(sweep, count, shaped_model):
    assert_cheap(shaped_model(12, 12), count, sweep)


@pytest.mark.slow
@pytest.mark.parametrize("count", [8, *(pytest.param(size, marks=pytest.mark.acceptance) for size in (64, 256))])
@pytest.mark.parametrize("sweep", gpu_costs.SWEEPS)
@pytest.mark.parametrize(("layers", "heads"), [(26, 8), pytest.param(62, 32, marks=pytest.mark.acceptance)])
def test_a_sweep_of_a_large_shape(layers, heads, sweep, count, shaped_model):
    assert_cheap(shaped_model(layers, heads), count, sweep)


@pytest.mark.parametrize(("prompts", "samples"), [(256, 1), (8, 32)])
def test_sampling_costs_no_more_for_more_rows(prompts, samples, shaped_model):
    few = gpu_costs.steered_sampling(shaped_model(12, 12), 8, 1)
    many = gpu_costs.steered_sampling(shaped_model(12, 12), prompts, samples)
    assert 0 < many["launches"] <= gpu_costs.SAMPLING_GROWTH * few["launches"]
    for counts in (few, many):
        assert 0 < counts["bytes down"] <= gpu_costs.BYTES_PER_TOKEN * counts["tokens"]


@pytest.mark.parametrize(
    "read",
    [
        lambda run: mp.read_features(run, [mp.resid(0), mp.resid(2)], "mean"),
        lambda run: attention_between(run, [0, 2], "target", "source"),
    ],
    ids=["features", "attention"],
)
def test_reading_does_not_wait_for_each_example(read, gpu_model):
    run = mp.Run(gpu_model("llama"), tiny.ragged_pairs(64).base, runtime=gpu_costs.RUNTIME)
    read(run.subset([0]))  # the checks that a model gets only once
    _, counts = gpu_costs.measured(lambda: read(run))
    assert 0 < counts["sync"] < len(run) / 2
