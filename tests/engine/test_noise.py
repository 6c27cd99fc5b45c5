"""The noise floor, and the unembedding in float32."""

import warnings

import numpy as np
import pytest
import tiny
import torch

import mechplan as mp


def real_error(half, exact):
    return float(np.sqrt(np.square(half.values - exact.values).mean()))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
@pytest.mark.filterwarnings("ignore:Rounding in")
def test_the_floor_is_about_the_real_error(family, dtype, tiny_folder, tiny_model):
    models = mp.load(tiny_folder(family), dtype=dtype), tiny_model(family)
    half, exact = (mp.patch_heads(model, tiny.pairs(), metric=mp.log_prob()) for model in models)
    assert 0.25 < half.provenance["noise_floor"] / real_error(half, exact) < 20
    assert half.provenance["precision"] == dtype and "noise_floor" not in exact.provenance


def test_a_sweep_warns_only_where_rounding_rivals_its_effects(tiny_folder):
    base, _ = tiny.runs(mp.load(tiny_folder("llama"), dtype="bfloat16"))
    vectors = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))

    def sweep(strength):
        return base.sweep(lambda i: mp.steer(mp.resid(1), vectors[i], strength), {"i": range(6)}, mp.kl(base))

    with pytest.warns(mp.MechplanWarning, match="Rounding in bfloat16 .* signs may be wrong.*float32"):
        sweep(0.003)
    with warnings.catch_warnings(action="error", category=mp.MechplanWarning):
        assert sweep(3).provenance["noise_floor"] > 0


@pytest.mark.filterwarnings("ignore::mechplan.MechplanWarning")
def test_an_analysis_prints_its_floor(tiny_folder, tiny_model):
    half = mp.find_handoff(mp.load(tiny_folder("llama"), dtype="bfloat16"), tiny.pairs(), force=True)
    assert half.noise_floor[mp.logit_diff().name] > 0 and "Rounding in bfloat16" in repr(half)
    assert "noise_floor" not in mp.find_handoff(tiny_model("llama"), tiny.pairs(), force=True).summary


def test_estimates_record_the_floor_of_their_metric(tiny_folder):
    half, pairs = mp.load(tiny_folder("llama"), dtype="bfloat16"), tiny.pairs()
    assert mp.score_edges(half, pairs).provenance["noise_floor"] > 0
    assert "noise_floor" not in mp.attribute_heads(half, pairs, method="attention").provenance


@pytest.mark.parametrize("executor", ["fast", "plain"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_both_executors_unembed_in_float32(family, executor, tiny_folder):
    model = mp.load(tiny_folder(family), dtype="bfloat16")
    base, _ = tiny.runs(model, executor, memory_gb=1e-4)
    for state, found in base.stream(mp.final(), mp.logits()):
        expected = state @ model.unembed.original_component.weight.detach().float().T
        expected = 3 * torch.tanh(expected / 3) if family == "gemma2" else expected
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
        assert (found - found.bfloat16().float()).abs().max() > 1e-3


def as_on_a_gpu(multiply):
    """A GPU sums a product in float32 and rounds once. Many CPUs' own way with bfloat16 is far slower."""
    return lambda *parts: multiply(*(x if x is None else x.float() for x in parts)).to(parts[0].dtype)


@pytest.mark.slow
def test_on_gpt2_in_bfloat16_the_floor_is_real_and_the_sweep_warns(gpt2, full, monkeypatch):
    for module, name in [(torch, "addmm"), (torch, "matmul"), (torch.nn.functional, "linear")]:
        monkeypatch.setattr(module, name, as_on_a_gpu(getattr(module, name)))
    half, pairs = mp.load("openai-community/gpt2", device="cpu", dtype="bfloat16"), mp.ioi_pairs(24 if full else 12)
    for metric in (mp.log_prob(), mp.logit_diff()):
        with pytest.warns(mp.MechplanWarning, match="Rounding in bfloat16"):
            rounded = mp.patch_heads(half, pairs, layers=[8, 9], metric=metric)
        floor = rounded.provenance["noise_floor"]
        error = real_error(rounded, mp.patch_heads(gpt2, pairs, layers=[8, 9], metric=metric))
        print(f"{metric.name}: floor {floor:.3f}, real error {error:.3f}")
        assert 0.25 < floor / error < 20


def test_a_step_function_gets_a_floor_or_none_and_never_zero(tiny_folder):
    run = mp.Run(mp.load(tiny_folder("gpt2"), dtype="bfloat16"), tiny.ragged_pairs(48).base)
    sampling = mp.Sampling(4, 8, 0.7, top_p=0.9)
    assert run.measure(mp.Metric(lambda texts: ["e" in text for text in texts], sampling)).provenance["noise_floor"] > 0
    constant = run.subset([0, 1]).measure(mp.Metric(len, sampling))
    assert constant.provenance["noise_floor"] is None and "its size is unknown" in repr(constant)


def test_a_patch_of_the_last_state_leaves_a_floor(tiny_folder, tiny_model):
    def patched(model):
        base, donor = tiny.runs(model)
        return base.edit(mp.patch(mp.Site("blocks.2.hook_resid_post", pos=-1), donor)).measure(mp.log_prob())

    half = patched(mp.load(tiny_folder("gpt2"), dtype="bfloat16"))
    assert 0.25 < half.provenance["noise_floor"] / real_error(half, patched(tiny_model("gpt2"))) < 20
