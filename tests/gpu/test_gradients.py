"""Gradients, circuits and direct attribution on the pretend GPU."""

import linecache
from collections import Counter
from pathlib import Path

import numpy as np
import pretend_gpu
import pytest
import ragged
import torch

import mechplan as mp
from mechplan.engine.gradients.passes import Batch
from mechplan.engine.planning.budget import Budget
from mechplan.methods.circuits.edges import paired_with_edges, run_circuits

pytestmark = pytest.mark.filterwarnings("ignore:.*an answer goes on")
ROOMY = mp.Runtime(memory_gb=64, progress=False)
KINDS = ("launch", "sync", "upload")
OURS = ("engine/gradients/", "engine/models/wiring", "methods/", "core/metrics")


def circuits(model, pairs, metric=None, runtime=None):
    paired, graph = paired_with_edges(model, pairs, metric, 0, runtime)
    return run_circuits(paired, graph, [np.arange(len(graph)), np.flatnonzero(np.arange(len(graph)) % 5)])


METHODS = {
    "edges": lambda *given, **options: mp.score_edges(*given, steps=2, **options).values.values,
    "nodes": lambda *given, **options: mp.attribute_heads(*given, method="patching", **options).values.values,
    "direct": lambda *given, **options: mp.attribute_heads(*given, parts="all", **options).values.values,
    "circuits": circuits,
}
METRICS = {
    "logit_diff": lambda run: mp.logit_diff(),
    "log_prob": lambda run: mp.log_prob(),
    "token_mass": lambda run: mp.token_mass([3, 5]),
    "kl": lambda run: mp.kl(run.edit(mp.patch(mp.head(0), 0))),
    "batched": lambda run: mp.Metric(lambda x, y: x[:, :, 3].sum(1) * y[:, 0], *BOTH, batched=True),
    "own": lambda run: mp.Metric(lambda x, y: x[:, 3].sum() * y[0], *BOTH),
}
BOTH = mp.logits(None), mp.answers("base_answer")


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
@pytest.mark.parametrize("method", METHODS)
def test_the_values_are_the_cpus(gpu_model, tiny_model, gpus, family, method):
    found, expected = (METHODS[method](one, ragged.pairs(20)) for one in (gpu_model(family, gpus), tiny_model(family)))
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("name", METRICS)
def test_every_kind_of_metric_gives_the_cpus_values(gpu_model, tiny_model, gpus, name):
    pairs = ragged.pairs(9)
    models = gpu_model("llama", gpus), tiny_model("llama")
    found, expected = (METHODS["nodes"](one, pairs, metric=METRICS[name](mp.Run(one, pairs.base))) for one in models)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(("reads", "device"), [(BOTH, "gpu:0"), (BOTH[1:], "cpu")])
def test_a_metrics_arguments_lie_on_the_documented_device(gpu_model, reads, device):
    seen = set()

    def score(*values):
        seen.update(str(value.device) for value in values)
        return values[-1][0]

    METHODS["nodes"](gpu_model("llama", 2), ragged.pairs(3), metric=mp.Metric(score, *reads))
    assert seen == {device}


def work(method, model, count, name):
    """Launches, waits and uploads: in all, and in the gradients' own code."""
    pairs = ragged.pairs(count)
    metric = METRICS[name](mp.Run(model, pairs.base, runtime=ROOMY))
    with pretend_gpu.counting(blame="mechplan/") as counts:
        METHODS[method](model, pairs, metric=metric, runtime=ROOMY)
    own = Counter()
    for key, amount in counts.items():
        if key[0] in KINDS and key[1].startswith(OURS) and not is_the_backward_pass(key[1]):
            own[key[0]] += amount
    return {kind: counts[kind] for kind in KINDS}, own


def is_the_backward_pass(place):
    """It undoes the executor's operations too."""
    file, line = place.split(":")
    return "autograd.grad" in linecache.getline(str(Path(mp.__file__).parent / file), int(line))


@pytest.mark.parametrize(
    ("method", "name"),
    [*((method, "logit_diff") for method in METHODS), *(("nodes", name) for name in list(METRICS)[1:-1])],
)
def test_gradients_do_as_much_for_many_pairs_as_for_few(gpu_model, full, method, name):
    model = gpu_model("gemma3")
    work(method, model, 1, name)  # the model's own checks run once
    (_, few), (_, many) = (work(method, model, count, name) for count in (8, 256 if full else 40))
    assert few == many and few["launch"] > 0


@pytest.mark.parametrize("method", METHODS)
def test_many_pairs_cost_what_few_do_in_all(gpu_model, full, method):
    model = gpu_model("gemma3")
    work(method, model, 1, "logit_diff")
    (few, _), (many, _) = (work(method, model, count, "logit_diff") for count in (8, 256 if full else 40))
    assert many["launch"] <= 1.1 * few["launch"] and many["sync"] == few["sync"]


def test_a_function_for_one_example_does_cost_more(gpu_model):
    (_, few), (_, many) = (work("nodes", gpu_model("gemma3"), count, "own") for count in (8, 24))
    assert many["launch"] > few["launch"]


def test_one_batch_finishes_many_pieces_and_skips_those_that_are_saved(gpu_model, tmp_path, monkeypatch):
    sizes = []
    by_pair = Batch.by_pair
    monkeypatch.setattr(Batch, "by_pair", lambda self, x: sizes.append(len(self.scores.run)) or by_pair(self, x))
    first = METHODS["edges"](gpu_model("llama"), ragged.pairs(56), out=tmp_path, runtime=ROOMY)
    assert sizes == [56] and len(list(tmp_path.glob("pieces/*"))) == 4
    for path in tmp_path.glob("pieces/*-[13].safetensors"):
        path.unlink()
    again = METHODS["edges"](gpu_model("llama"), ragged.pairs(56), out=tmp_path, runtime=ROOMY)
    assert sizes == [56, 4, 16 + 8]  # a few saved pairs are spot-checked
    np.testing.assert_allclose(again, first, atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_tf32_is_not_mistaken_for_a_model_that_cannot_be_split(gpu_model, tiny_model, rules, method):
    expected = METHODS[method](tiny_model("gemma3"), ragged.pairs(8))
    rules.tf32 = True
    error = np.nanmax(np.abs(METHODS[method](gpu_model("gemma3"), ragged.pairs(8)) - expected))
    assert 1e-4 < error < 0.1


@pytest.mark.parametrize(("method", "name"), [*((method, "logit_diff") for method in METHODS), ("nodes", "batched")])
def test_running_out_of_memory_halves_the_batch(gpu_model, tiny_model, rules, monkeypatch, method, name):
    pairs = ragged.pairs(128 if method == "direct" else 24)
    expected = METHODS[method](tiny_model("llama"), pairs, metric=METRICS[name](None))
    sizes = []
    halving = Budget.halving
    monkeypatch.setattr(Budget, "halving", lambda self, *given: sizes.append(self.bytes) or halving(self, *given))
    rules.largest = 60_000
    found = METHODS[method](gpu_model("llama"), pairs, metric=METRICS[name](None), runtime=ROOMY)
    assert min(sizes) < max(sizes)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("place", ["Wiring.written", "Adapter.unembed"])
def test_what_never_fits_ends_in_one_message(gpu_model, monkeypatch, method, place):
    def too_large(*_):
        raise torch.OutOfMemoryError("gpu out of memory")

    if (method, place) == ("nodes", "Wiring.written"):
        place = "Wiring.watching"
    METHODS[method](gpu_model("llama"), ragged.pairs(1))  # the model's own checks have run
    monkeypatch.setattr(
        f"mechplan.engine.models.wiring.{place}".replace("wiring.Adapter", "adapter.Adapter"), too_large
    )
    with pytest.raises(mp.InputError, match="doesn't fit in the memory"):
        METHODS[method](gpu_model("llama"), ragged.pairs(4))
