"""Tiny models on the pretend GPU. They are loaded once and shared: leave them as you found them."""

import functools
from pathlib import Path

import pretend_gpu
import pytest
import tiny
import torch
import transformers as hf

import mechplan as mp


def pytest_collection_modifyitems(items):
    if any(Path(__file__).parent not in item.path.parents for item in items):
        raise pytest.UsageError("tests/gpu registers a backend for good. Run it apart from the other tests.")


@pytest.fixture(autouse=True)
def rules():
    """The device's `float64`, `tf32` and `largest`, which are reset after each test."""
    yield pretend_gpu.rules
    pretend_gpu.rules.reset()


def split_map(folder):
    """The first half of the layers on gpu:0 with the embeddings; the others and the final norm on gpu:1."""
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
    tied = model.config.tie_word_embeddings
    places = {
        name: "gpu:0" if tied else "gpu:1" for name, part in model.named_children() if part is not model.base_model
    }
    for name, part in model.base_model.named_children():
        path = f"{model.base_model_prefix}.{name}"
        if isinstance(part, torch.nn.ModuleList):
            places |= {f"{path}.{layer}": f"gpu:{2 * layer // len(part)}" for layer in range(len(part))}
        else:
            places[path] = "gpu:1" if "Norm" in type(part).__name__ else "gpu:0"
    return places


@pytest.fixture(scope="session")
def load_on():
    """`load_on(folder, gpus=1, dtype=None)` is the model on the CPU (0), on one GPU, or split between two."""

    def load(folder, gpus=1, dtype=None):
        if gpus == 2:
            return mp.load(folder, device_map=split_map(folder), dtype=dtype)
        return mp.load(folder, device="gpu:0" if gpus else "cpu", dtype=dtype)

    return functools.cache(load)


@pytest.fixture(scope="session")
def gpu_model(tiny_folder, load_on):
    """`gpu_model(family, gpus=1, dtype=None)` has the weights of `tiny_model(family)`."""
    return lambda family, gpus=1, dtype=None: load_on(tiny_folder(family), gpus, dtype)


@pytest.fixture(scope="session")
def shaped_model(tmp_path_factory, load_on):
    """`shaped_model(12, 12)` has GPT-2's layers and heads, and a tiny width. It takes `gpus` and `dtype` too."""
    folder = functools.cache(lambda layers, heads: tiny.save_shaped(layers, heads, tmp_path_factory.mktemp("model")))
    return lambda layers, heads, gpus=1, dtype=None: load_on(folder(layers, heads), gpus, dtype)


@pytest.fixture(
    params=[
        pytest.param((1, True), id="one GPU", marks=pytest.mark.acceptance),
        pytest.param((1, False), id="one GPU without float64", marks=pytest.mark.acceptance),
        pytest.param((2, True), id="two GPUs", marks=pytest.mark.acceptance),
        pytest.param((2, False), id="two GPUs without float64"),  # the strictest, which stands for the others in CI
    ]
)
def gpus(request, rules):
    """Runs a test on each kind of machine. Pass it on to `gpu_model` or `load_on`."""
    count, rules.float64 = request.param
    return count
