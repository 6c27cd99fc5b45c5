"""Noise, edits that draw their own random numbers, and edits of generated tokens."""

import itertools
import random

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import mechplan as mp

AFTER = (mp.span("target") + 1).onward()
EXECUTORS = ["fast", "plain"]


def added(run, site, scale=1.0, seed=0):
    """Each example's noise, as the change at its site."""
    noised = run.edit(mp.noise(site, scale, seed))
    return [ours - theirs for ours, theirs in zip(noised.read(site), run.read(site), strict=True)]


def test_noise_is_gaussian_and_independent_between_places(tiny_model):
    run = mp.Run(tiny_model("llama"), tiny.ragged_pairs(16).base)
    rows = torch.cat([*added(run, mp.resid(1), 3), *added(run, mp.resid(2), 3), *added(run, mp.resid(1), 3, seed=1)])
    assert stats.kstest(rows.flatten(), "norm", (0, 3)).pvalue > 0.01
    assert torch.pdist(rows).min() > 8  # 24 is usual
    assert torch.cat(added(run, mp.resid(1), 0)).abs().max() < 1e-5  # the two passes may round differently


@given(st.lists(st.integers(0, 2), min_size=1, unique=True), st.sampled_from(EXECUTORS), st.integers(-5, -1))
def test_noise_is_the_same_in_any_subset_head_position_and_executor(tiny_model, which, executor, position):
    whole = added(tiny.runs(tiny_model("llama"))[0], mp.head(1))
    part = tiny.runs(tiny_model("llama"), executor, memory_gb=0.002)[0].subset(which)
    for index, found in zip(which, added(part, mp.head(1, [3, 1], position)), strict=True):
        torch.testing.assert_close(found[0], whole[index][position, [3, 1]], atol=1e-5, rtol=0)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_under_noise_a_patch_that_cannot_reach_the_metric_scores_zero(executor, tiny_model):
    clean = tiny.runs(tiny_model("llama"), executor)[0]
    noised = clean.edit(mp.noise(mp.resid(0, "source"), 1.0))
    sites = {"unreachable": mp.mlp_out(2, "source"), "all": mp.resid(0, "source")}
    result = noised.sweep(lambda name: mp.patch(sites[name], clean), {"site": sites}, mp.logit_diff(), donor=clean)
    np.testing.assert_allclose(result.effect, [0, 1], atol=1e-4)


def test_a_saved_run_knows_its_noise(tiny_model, tmp_path):
    run = tiny.runs(tiny_model("llama"))[0]

    def saved(*settings):
        return run.edit(mp.noise(mp.resid(1), *settings)).measure(mp.logit_diff(), out=tmp_path).values

    assert saved(1.0).equals(saved(torch.tensor(1.0)))
    for other in ([1.0, 1], [2.0]):
        with pytest.raises(mp.InputError, match="different run"):
            saved(*other)


@pytest.mark.parametrize(
    ("site", "scale", "seed"),
    [
        (mp.resid(0), -1, 0),
        (mp.resid(0), np.nan, 0),
        (mp.resid(0), "1", 0),
        (mp.resid(0), 1, 0.5),
        (mp.pattern(0), 1, 0),
    ],
)
def test_bad_noise_is_refused(site, scale, seed, tiny_model):
    with pytest.raises(mp.InputError):
        tiny.runs(tiny_model("llama"))[0].edit(mp.noise(site, scale, seed)).check()


def states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


OWN = np.random.default_rng(0)
COUNT = itertools.count()
IMPURE = {
    "torch": lambda x: x + 1e-4 * torch.randn_like(x),
    "in place": lambda x: x.normal_(),
    "numpy": lambda x: x * np.random.rand(),
    "now and then": lambda x: x * (random.random() < 0.7),
    "own generator": lambda x: x + OWN.normal(),
    "counter": lambda x: x + next(COUNT),
    "dropout": torch.nn.Dropout(0.1),
}


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", IMPURE)
def test_an_impure_function_is_refused_and_pointed_to_noise(name, executor, tiny_model):
    run = tiny.runs(tiny_model("llama"), executor)[0]
    run.measure(mp.logit_diff())
    random.seed(0)
    before = states()
    for batched in (False, True):
        with pytest.raises(mp.InputError, match=r"two different values .* mp\.noise"):
            run.edit(mp.Edit(mp.resid(1), IMPURE[name], batched=batched)).measure(mp.logit_diff())
    assert states() == before


def test_random_numbers_that_one_source_hides_are_caught_with_another(tiny_model):
    run = tiny.runs(tiny_model("llama"))[0]

    def noisy(x, scale):
        return x + scale * torch.randn_like(x)

    run.edit(mp.Edit(mp.resid(1), noisy, 0.0)).measure(mp.logit_diff())
    with pytest.raises(mp.InputError, match="draws random numbers"):
        run.edit(mp.Edit(mp.resid(1), noisy, 1.0)).measure(mp.logit_diff())


def test_a_pure_function_is_tried_once(tiny_model):
    run = tiny.runs(tiny_model("llama"))[0]
    calls = []

    def halve(x):
        calls.append(len(x))
        return x.div_(2)

    result = run.sweep(lambda layer: mp.Edit(mp.resid(layer, -1), halve), {"layer": range(3)}, mp.logit_diff())
    assert len(calls) == 3 * len(run) + 2
    halved = run.edit(mp.patch(mp.resid(0, -1), run[mp.resid(0, -1)] / 2)).measure(mp.logit_diff())
    np.testing.assert_allclose(result.values[0], halved.values, atol=1e-5)


VECTOR = torch.linspace(-3, 3, 32)


def greedy(model, tokens, start):
    """Six tokens, with the vector added to all that enters the second layer from `start` on."""

    def hook(module, inputs, output):
        return output + VECTOR * (torch.arange(output.shape[1]) >= start)[:, None]

    found = list(tokens)
    with model.model.layers[0].register_forward_hook(hook), torch.no_grad():
        while len(found) < len(tokens) + 6 and found[-1] != 0:
            found.append(int(model(torch.tensor([found])).logits[0, -1].argmax()))
    return [token for token in found[len(tokens) :] if token]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("offset", [1, 3])
def test_an_open_span_past_the_prompt_edits_the_generated_tokens_alone(offset, executor, tiny_model, tiny_folder):
    reference = tiny.reference(tiny_folder("llama"))
    run = tiny.runs(tiny_model("llama"), executor)[0]
    site = mp.resid(1, (mp.span("target") + offset).onward())
    expected = [greedy(reference, one.tokens, len(one.tokens) - 1 + offset) for one in run.examples]
    assert expected != [greedy(reference, one.tokens, 99) for one in run.examples]
    for edit in (mp.steer(site, VECTOR), mp.Edit(site, lambda x: x + VECTOR)):
        samples = run.edit(edit).generate(mp.Sampling(6))
        assert [[token for token in sample.tokens if token] for (sample,) in samples] == expected
        torch.testing.assert_close(run.edit(edit)[mp.logits()], run[mp.logits()])


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5"])
@pytest.mark.parametrize("executor", EXECUTORS)
def test_noise_on_new_tokens_is_what_they_would_get_in_a_prompt(family, executor, tiny_model):
    prompts = mp.Prompts(tiny.BASES, columns={"answer": [" Mary and John went"] * 3})
    run = mp.Run(tiny_model(family), prompts, runtime=mp.Runtime(executor))
    noised = run.edit(mp.noise(mp.resid(1, AFTER), 2.0))
    answer = run.examples[0].answers("answer")[0]
    longer = run.on([one.tokens + answer[:-1] for one in run.examples]).edit(
        mp.noise(mp.resid(1, slice(-3, None)), 2.0)
    )
    expected = longer[mp.logits(slice(-4, None))].log_softmax(-1)[:, range(4), answer].sum(-1)
    np.testing.assert_allclose(noised.measure(mp.log_prob("answer")).values, expected, atol=1e-3)
    assert np.abs(run.measure(mp.log_prob("answer")).values - expected.numpy()).min() > 0.01
    written = [sample.tokens for (sample,) in noised.generate(mp.Sampling(4))]
    again = run.on([one.tokens + own[:3] for one, own in zip(run.examples, written, strict=True)])
    last = again.edit(mp.noise(mp.resid(1, slice(-3, None)), 2.0))[mp.logits()][:, 0].argmax(-1)
    assert last.tolist() == [own[3] for own in written]


def test_nothing_is_read_or_patched_from_a_run_past_the_prompt(tiny_model):
    base, donor = tiny.runs(tiny_model("llama"))
    site = mp.resid(1, AFTER)
    for attempt in (lambda: base[site], base.edit(mp.patch(site, donor)).check):
        with pytest.raises(mp.InputError, match="starts after the prompt's 15 tokens"):
            attempt()
    with pytest.raises(mp.InputError, match="doesn't fit"):
        base.edit(mp.steer(site, torch.ones(5))).check()


def test_a_function_that_draws_only_for_some_sources_is_refused(tiny_model):
    def noisy(x, scale):
        return x + scale * torch.randn_like(x) if scale > 0 else x

    base, _ = tiny.runs(tiny_model("llama"))
    base.edit(mp.Edit(mp.resid(1), noisy, 0.0))[mp.logits()]
    with pytest.raises(mp.InputError, match="mp.noise"):
        base.edit(mp.Edit(mp.resid(1), noisy, 1.0))[mp.logits()]


def test_a_raw_hook_that_draws_gets_a_warning(tiny_model, recwarn):
    base, _ = tiny.runs(tiny_model("llama"), "plain")
    base.edit(("blocks.1.hook_resid_pre", lambda x, hook: x + 1))[mp.logits()]
    assert not recwarn
    with pytest.warns(mp.MechplanWarning, match="A hook draws random numbers"):
        base.edit(("blocks.1.hook_resid_pre", lambda x, hook: x + torch.randn_like(x)))[mp.logits()]
