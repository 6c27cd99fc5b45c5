"""Edits, metrics and the verbs of a run."""

import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close

import mechplan as mp
from mechplan.engine.executors.sampling import choose

SITE = mp.resid(1, "target")


@pytest.fixture
def runs(tiny_model):
    return tiny.runs(tiny_model("gemma3"))


def test_ablations_put_in_what_they_say(runs):
    base, _ = runs
    own = base[SITE]
    assert (base.edit(mp.patch(SITE, 0))[SITE] == 0).all()
    assert_close(base.edit(mp.patch(SITE, base.mean(SITE)))[SITE], own.mean(0).expand_as(own))
    resampled = base.edit(mp.patch(SITE, base.shuffled(seed=1)))[SITE]
    nearest = torch.cdist(resampled[:, 0], own[:, 0]).argmin(1)
    assert sorted(nearest.tolist()) == [0, 1, 2] and (nearest != torch.arange(3)).all()
    assert_close(base[SITE], own)


def test_values_for_each_example_go_to_their_own(runs):
    base, donor = runs
    expected = base.edit(mp.patch(SITE, donor))[mp.logits()]
    for values in (donor[SITE], donor.read(SITE), donor.at(mp.resid(1, -1))):
        run = base.edit(mp.patch(SITE, values))
        assert_close(run[mp.logits()], expected, atol=1e-5, rtol=0)
        assert_close(run.subset([2, 0])[mp.logits()], expected[[2, 0]], atol=1e-5, rtol=0)
    with pytest.raises(mp.InputError, match="pass a list of tensors"):
        base.edit(mp.steer(SITE, torch.ones(3, 32)))[SITE]


def test_steering_adds_and_zero_strength_changes_nothing(runs):
    base, vector = runs[0], torch.arange(32.0)
    assert_close(base.edit(mp.steer(SITE, vector, 0))[mp.logits()], base[mp.logits()], atol=1e-5, rtol=0)
    assert_close(base.edit(mp.steer(SITE, vector, 2))[SITE], base[SITE] + 2 * vector)


def test_a_subspace_patch_moves_only_that_subspace(runs):
    base, donor = runs
    directions = torch.eye(32)[[0, 1, 1]] * 5 + torch.eye(32)[0]  # neither unit length nor independent
    found = base.edit(mp.patch(SITE, donor, subspace=directions))[SITE]
    assert_close(found, torch.cat([donor[SITE][..., :2], base[SITE][..., 2:]], -1), atol=1e-5, rtol=0)


def test_a_source_with_its_own_edits_makes_a_path(runs):
    base, donor = runs
    stage = base.edit(mp.patch(mp.head(0, 1), donor))
    found = base.edit(mp.patch(mp.query(2, 0), stage))[mp.logits()]
    assert_close(found, base.edit(mp.patch(mp.query(2, 0), stage.read(mp.query(2, 0))))[mp.logits()], atol=1e-5, rtol=0)
    assert not torch.allclose(found, base[mp.logits()], atol=1e-5)


def test_a_users_edit_and_metric_run_fast_and_may_write_to_their_arguments(runs):
    base, donor = runs
    metric = mp.Metric(lambda x: x.mul_(2).norm(), mp.resid(2, -1))

    def blend(layer):
        return mp.Edit(mp.resid(1), lambda x, other: x.add_(other.div_(2)), donor)

    result = base.sweep(blend, {"repeat": range(3)}, metric)
    mixed = [a + b / 2 for a, b in zip(base.read(mp.resid(1)), donor.read(mp.resid(1)), strict=True)]
    expected = 2 * base.edit(mp.patch(mp.resid(1), mixed))[mp.resid(2, -1)].norm(dim=(1, 2))
    assert result.provenance["executor"] == "fast"
    np.testing.assert_allclose(result.values, expected.expand(3, 3), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:Using the plain")
def test_a_raw_hook_is_an_edit_and_sees_each_rows_real_end(runs):
    def clear_last(x, hook):
        x[:, -1] = 0
        return x

    base, expected = runs[0], runs[0].edit(mp.patch(SITE, 0))[mp.logits()]
    for name in ("blocks.1.hook_resid_pre", lambda name: name == "blocks.1.hook_resid_pre"):
        assert_close(base.edit((name, clear_last))[mp.logits()], expected, atol=1e-5, rtol=0)


def test_edits_export_as_transformer_lens_hooks(runs):
    base, donor = runs
    run = base.edit(mp.patch(mp.head(1, [0, 2], "source"), donor), mp.steer(mp.Site("hook_resid_mid", 0), 0.3))
    logits = run.model.run_with_hooks(run.tokens, fwd_hooks=run.fwd_hooks())
    last = [len(one.tokens) - 1 for one in run.examples]
    assert_close(logits[range(3), last], run[mp.logits()][:, 0], atol=1e-4, rtol=0)


def test_the_built_in_metrics(runs):
    base, donor = runs
    ours, theirs = (run[mp.logits()][:, 0].log_softmax(-1) for run in runs)
    expected = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="none").sum(-1)
    np.testing.assert_allclose(base.measure(mp.kl(donor)).values, expected, atol=1e-5)
    np.testing.assert_allclose(base.measure(mp.token_mass([5, 9, 9])).values, ours[:, [5, 9]].exp().sum(-1), rtol=1e-4)
    np.testing.assert_allclose(
        base.measure(mp.token_mass("donor_answer")).values, np.exp(base.measure(mp.log_prob()).values), rtol=1e-4
    )


def test_a_branch_keeps_edits_on_the_tokens_that_remain(runs):
    base, donor = runs
    edits = [mp.patch(mp.resid(1, "source"), donor), mp.patch(SITE, 0)]
    found = base.edit(edits).branch(at="source", text=" sat on the")
    assert found.examples[0].text == "When John and Mary went to the shops, John sat on the"
    fresh = base.on([one.text for one in found.examples])
    expected = fresh.edit(mp.patch(mp.resid(1, -4), donor.at(mp.resid(1, "source"))))[mp.logits()]
    assert_close(found[mp.logits()], expected, atol=1e-5, rtol=0)
    assert not torch.allclose(fresh[mp.logits()], expected, atol=1e-3)


def test_ragged_slices_are_listed_and_never_padded(runs):
    assert len({len(one) for one in runs[0].read(mp.resid(0))}) > 1
    with pytest.raises(mp.InputError, match="run.read"):
        runs[0][mp.resid(0)]


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5", "hooked-llama"])
def test_samples_belong_to_the_example_and_not_to_the_batch(family, tiny_model):
    sampling = mp.Sampling(8, samples=4, temperature=1.0, stop=("e",), seed=3)

    def edited(*args, **runtime):
        base, donor = tiny.runs(tiny_model(family), *args, **runtime)
        return base.edit(mp.patch(mp.resid(1, "source"), donor))

    together = edited().generate(sampling)
    assert together == edited(memory_gb=1e-5).generate(sampling) == edited("plain").generate(sampling)
    assert together[2] == edited().subset([2]).generate(sampling)[0]
    assert len(set(together[0])) > 1 and together != edited().generate(mp.Sampling(8, 4, 1.0, stop=("e",), seed=4))
    assert all("e" not in sample for samples in together for sample in samples)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.5, 0.3, 0.1, 0.06, 0.04]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0, 0]),
        ({"top_p": 0.85}, [5 / 9, 3 / 9, 1 / 9, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(settings, expected):
    scores, random = torch.tensor([0.5, 0.3, 0.1, 0.06, 0.04]).log() * 0.7, np.random.default_rng(0)
    draws = choose(scores[None], np.zeros(4000, dtype=int), mp.Sampling(temperature=0.7, **settings), [random] * 4000)
    np.testing.assert_allclose(np.bincount(draws, minlength=5) / 4000, expected, atol=0.025)


def test_a_checkpoints_own_sampling_settings_are_ignored(tiny_folder):
    model = mp.load(tiny_folder("llama"))
    model.original_model.generation_config.top_k = 1
    assert len(set(mp.Run(model, ["When"]).generate(mp.Sampling(1, samples=20, temperature=1))[0])) > 3


def test_any_function_of_text_is_a_metric_in_a_sweep(runs):
    base, donor = runs
    sampling = mp.Sampling(6, samples=3, temperature=0.5)
    metric = mp.Metric(lambda texts: [len(text) for text in texts], sampling)
    result = base.sweep(lambda layer: mp.patch(mp.resid(layer, "source"), donor), {"layer": [0, 2]}, metric)
    np.testing.assert_allclose(result.values[0], [np.mean([len(x) for x in one]) for one in donor.generate(sampling)])
    assert result.provenance["sampling"][0]["temperature"] == 0.5
