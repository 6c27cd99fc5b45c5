"""Mean and resample ablation, on prompts of mixed lengths."""

import warnings

import numpy as np
import pytest
import tiny
import torch

import mechplan as mp
from mechplan.engine.cluster.worker import Worker, packed_task

SITE = mp.mlp_out(1)


def by_hooks(mlp, model, tokens, change=lambda x: x):
    """An MLP's output for one prompt, and the last logits once it is changed."""
    seen = []

    def hook(module, inputs, output):
        seen.append(output[0].clone())
        return change(output[0].clone())[None]

    with mlp.register_forward_hook(hook), torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0, -1]
    return seen[0], logits


@pytest.fixture(scope="module")
def plainly(tiny_folder):
    model = tiny.reference(tiny_folder("llama"))
    return lambda example, *change: by_hooks(model.model.layers[1].mlp, model, example.tokens, *change)


def ragged(model, executor="fast"):
    """Two prompts of each of four lengths."""
    return mp.Run(model, tiny.ragged_pairs(20).base[[0, 1, 2, 3, 16, 17, 18, 19]], runtime=mp.Runtime(executor))


def means_of(outputs):
    longest = max(map(len, outputs))
    return torch.stack([torch.stack([x[k] for x in outputs if len(x) > k]).mean(0) for k in range(longest)])


@pytest.mark.parametrize("executor", ["fast", "plain"])
def test_a_mean_by_position_patches_into_ragged_prompts(executor, tiny_model, plainly):
    run = ragged(tiny_model("llama"), executor)
    expected = means_of([plainly(example)[0] for example in run.examples])
    mean = run.mean(SITE, by="position")
    torch.testing.assert_close(torch.tensor(mean.tolist()), expected, atol=1e-4, rtol=1e-4)
    logits = torch.stack([plainly(example, lambda x: expected[: len(x)])[1] for example in run.examples])
    own = mp.Edit(SITE, lambda x, rows: rows, mean)
    batched = mp.Edit(SITE, lambda x, rows: rows.expand_as(x), mean, batched=True)
    for edit in (mp.patch(SITE, mean), mp.patch(SITE, mean.double() * 1), own, batched):
        torch.testing.assert_close(run.edit(edit)[mp.logits()][:, 0], logits, atol=1e-4, rtol=1e-4)
    assert (run[mp.logits()][:, 0] - logits).abs().max() > 0.01
    shortest = run.edit(mp.patch(SITE, mean)).subset([0])
    torch.testing.assert_close(shortest[mp.logits()][0, 0], logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("site", [mp.head(1, [0, 2]), mp.resid(1, "target"), mp.resid(1, mp.span("source").onward())])
def test_a_mean_by_position_counts_from_the_sites_first_position(site, tiny_model):
    run = ragged(tiny_model("llama"))
    expected = means_of(run.read(site))
    for found in run.edit(mp.patch(site, run.mean(site, by="position"))).read(site):
        torch.testing.assert_close(found, expected[: len(found)], atol=1e-5, rtol=1e-5)


def test_a_mean_by_position_still_fits_on_a_worker(tiny_model):
    run = ragged(tiny_model("llama"))
    ablated = run.edit(mp.patch(SITE, run.mean(SITE, by="position")))
    worker = Worker(torch.get_num_threads(), 0, [])
    worker.model = run.model
    piece = worker.run(packed_task(lambda: {"logits": ablated[mp.logits()].numpy()}, run.model)).piece
    np.testing.assert_allclose(piece["logits"], ablated[mp.logits()], atol=1e-4)


def test_means_that_do_not_fit_are_refused(tiny_model):
    run = ragged(tiny_model("llama"))
    with pytest.raises(mp.InputError, match="the mean by position only 13"):
        run.edit(mp.patch(SITE, run.subset([0]).mean(SITE, by="position"))).check()
    with pytest.raises(mp.InputError, match="doesn't fit"):
        run.edit(mp.patch(SITE, torch.zeros(40, 32))).check()
    with pytest.raises(mp.InputError, match="prompts of one length"):
        run.mean(mp.pattern(1), by="position")
    with pytest.raises(mp.InputError, match='by is "position"'):
        run.mean(SITE, by="example")
    with pytest.warns(mp.MechplanWarning, match="row 4 is the only prompt that reaches the last 1"):
        run.subset(slice(4)).mean(SITE, by="position")


def test_a_mean_warns_only_where_the_first_token_swamps_it(tiny_model):
    run = ragged(tiny_model("llama"))
    huge = run.edit(mp.Edit(SITE.at(0), lambda x: x * 100))
    with pytest.warns(mp.MechplanWarning, match='first token swamps .* by="position"'):
        huge.mean(SITE)
    with warnings.catch_warnings(action="error", category=mp.MechplanWarning):
        for site in (SITE.at(slice(1, None)), SITE.at(0)):
            huge.mean(site)
        torch.testing.assert_close(run.mean(SITE), torch.cat(run.read(SITE)).mean(0))


def test_resampling_names_the_prompts_lengths_and_its_recipe_works(tiny_model, plainly):
    run = mp.Run(tiny_model("llama"), mp.ioi_pairs(7, model=tiny_model("llama")).base)
    others = run.shuffled()
    with pytest.raises(mp.InputError, match=r"has \d+ tokens and its donor, another prompt .*slice\(1, None\)"):
        run.edit(mp.patch(SITE, others)).check()
    with pytest.warns(mp.MechplanWarning, match="first token"):
        run.edit(mp.patch(SITE, others, align="last")).check()
    with warnings.catch_warnings(action="error", category=mp.MechplanWarning):
        found = run.edit(mp.patch(SITE.at(slice(1, None)), others, align="last"))[mp.logits()][:, 0]
    for example, other, logits in zip(run.examples, others.examples, found, strict=True):
        count = min(len(example.tokens), len(other.tokens)) - 1
        theirs = plainly(other)[0][-count:]
        expected = plainly(example, lambda x, theirs=theirs: torch.cat([x[: -len(theirs)], theirs]))[1]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_gpt2_keeps_its_answers_without_mlp_2_if_the_mean_is_by_position(gpt2):
    run = mp.Run(gpt2, mp.ioi_pairs(12).base)
    site = mp.mlp_out(2)
    with pytest.warns(mp.MechplanWarning, match="first token swamps"):
        swamped = run.mean(site)
    runs = [run, run.edit(mp.patch(site, run.mean(site, by="position"))), run.edit(mp.patch(site, swamped))]
    runs.append(run.edit(mp.patch(site.at(slice(1, None)), run.shuffled(), align="last")))
    whole, by_position, overall, resampled = (-np.mean(one.measure(mp.logit_diff()).values.values) for one in runs)
    print(whole, by_position, overall, resampled)
    assert min(by_position, resampled) > 0.7 * whole > 2 and overall < 0.2 * whole


@pytest.mark.parametrize("position", ["target", slice(1, None)])
def test_a_mean_by_position_is_refused_at_other_positions(position, tiny_model):
    run = mp.Run(tiny_model("llama"), tiny.ragged_pairs(32).base)
    site = mp.mlp_out(1)
    with pytest.raises(mp.InputError, match="the edit's own positions"):
        run.edit(mp.patch(site.at(position), 0.5 * run.mean(site, by="position")))[mp.logits()]
    mean = run.mean(site.at(position), by="position")
    torch.testing.assert_close(
        run.edit(mp.patch(site.at(position), mean)).read(site.at(position))[0][0], mean[0].plain()
    )
