"""The engine under a device's rules: one home for a metric's arguments, TF32, and running out of memory."""

import numpy as np
import pretend_gpu
import pytest
import tiny
import torch

import mechplan as mp

EXECUTORS = ["fast", "plain"]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("batched", [False, True])
def test_a_metrics_arguments_share_one_device(executor, batched, gpus, gpu_model, tiny_model):
    homes = set()

    def mixed(*values):
        homes.update(value.device for value in values)
        return sum(value.flatten(int(batched)).mean(-1) for value in values)

    def measure(model, *sites):
        homes.clear()
        base, _ = tiny.runs(model, executor)
        return base.measure(mp.Metric(mixed, mp.answers("base_answer"), *sites, batched=batched)).values

    model, sites = gpu_model("llama", gpus), (mp.resid(2), mp.logits(), mp.resid(0))
    np.testing.assert_allclose(measure(tiny_model("llama"), *sites), measure(model, *sites), atol=1e-5)
    assert homes == {mp.Run(model, [[1]]).tokens.device} == {torch.device("gpu:0")}
    measure(model)
    assert homes == {torch.device("cpu")}


def test_a_users_metric_costs_no_wait_for_each_example(gpu_model):
    def waits(count):
        run = mp.Run(gpu_model("llama"), [[1, 2 + index, 3] for index in range(count)])
        with pretend_gpu.counting() as counts:
            run.measure(mp.Metric(lambda x: x.norm(), mp.resid(2, -1)))
        return counts["sync"]

    waits(2)  # the self-check
    assert 0 < waits(2) == waits(100)


@pytest.mark.filterwarnings("ignore:Rounding in")
def test_tf32_runs_fast_and_gets_a_noise_floor(rules, gpu_model):
    model = gpu_model("gemma3")
    exact = mp.patch_heads(model, tiny.pairs())
    rules.tf32 = True
    found = mp.patch_heads(model, tiny.pairs())
    error = float(np.sqrt(np.square(found.values - exact.values).mean()))
    assert (found.provenance["executor"], found.provenance["precision"]) == ("fast", "TF32")
    assert 0.25 < found.provenance["noise_floor"] / error < 20 and "noise_floor" not in exact.provenance


def many_pairs(model):
    tokens = np.random.default_rng(0).integers(2, 200, size=(40, 9))
    pairs = mp.Pairs(tokens, tokens + (np.arange(9) == 4), [5] * 40, [6] * 40)
    base = mp.Run(model, pairs.base)
    return base, base.on(pairs.donor)


def sweep(metric):
    def work(base, donor):
        return base.sweep(lambda one: mp.patch(mp.head(1, one), donor), {"head": range(4)}, metric(base)).values

    return work


WORK = {
    "log_prob": sweep(lambda _: mp.log_prob()),
    "kl": sweep(mp.kl),
    "a metric that needs much": sweep(
        lambda _: mp.Metric(lambda x: x.repeat(1, 60, 1).mean((1, 2)), mp.final(), batched=True)
    ),
    "reads": lambda base, _: torch.stack([x.cpu() for x in base.read(mp.logits(None))]),
    "sampling": lambda base, _: [[len(x) for x in own] for own in base.generate(mp.Sampling(4, 8, 1.0, top_p=0.9))],
}


@pytest.mark.parametrize("name", WORK)
@pytest.mark.filterwarnings("ignore::mechplan.MechplanWarning")
def test_running_out_of_memory_anywhere_halves_and_goes_on(name, rules, gpu_model, tiny_model):
    base, donor = many_pairs(gpu_model("llama"))
    roomy = base.session.budget.bytes
    rules.largest = 80_000
    np.testing.assert_allclose(WORK[name](base, donor), WORK[name](*many_pairs(tiny_model("llama"))), atol=1e-4)
    assert base.session.budget.bytes < roomy and base.session.executors == {"fast"}


def test_the_self_check_survives_running_out_of_memory(rules, tiny_folder):
    run = mp.Run(mp.load(tiny_folder("llama"), device="gpu:0"), [[1, 2]])
    roomy = run.session.budget.bytes
    rules.largest = 24_000
    run[mp.logits()]
    assert run.session.budget.bytes < roomy and run.session.executors == {"fast"}


@pytest.mark.parametrize("largest", [100, 30_000])
def test_a_prompt_that_cannot_fit_gets_one_message_and_leaves_the_run_usable(largest, rules, tiny_folder):
    run = mp.Run(mp.load(tiny_folder("llama"), device="gpu:0"), [[5] * 600])
    roomy = run.session.budget.bytes
    rules.largest = largest
    with pytest.raises(mp.InputError, match="doesn't fit in the memory of gpu:0"):
        run[mp.logits()]
    rules.reset()
    assert run[mp.logits()].shape[:2] == (1, 1) and run.session.budget.bytes > roomy / 2
