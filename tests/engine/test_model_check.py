"""Models that break an assumption: each is right by another way, or refused with the reason."""

import contextlib
import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import families
import family_oracle
import numpy as np
import peft
import pytest
import tiny
import torch
from family_oracle import BASES, PAIRS, verdict

import mechplan as mp
from mechplan.engine.models.parts import Unsplittable

pytestmark = pytest.mark.filterwarnings("ignore:Using the plain executor")
on_4 = pytest.mark.skipif(families.ON_3, reason="TransformerLens 3.9 bridges these wrongly")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """`family(name, **changes)` is our model and the untouched one."""

    def build(name, **changes):
        folder = families.save(name, tmp_path_factory.mktemp("model"), **changes)
        return mp.load(folder, device="cpu"), tiny.reference(folder)

    return functools.cache(build)


@on_4
@pytest.mark.parametrize("name", ["cohere", "granite"])
def test_attribution_sums_to_logits_that_are_scaled(name, family):
    model, reference = family(name)
    parts = mp.attribute_heads(model, PAIRS, parts="all", within="base")
    scores = [family_oracle.Plain(reference, pair).score().item() for pair in range(len(BASES))]
    np.testing.assert_allclose(parts.values.sum("part"), scores, rtol=1e-3)
    assert verdict("attribution", model, reference) == "right"


@pytest.mark.skipif(not families.ON_3, reason="later bridges pass gradients here")
def test_a_hook_point_that_passes_no_gradient_is_refused(family):
    assert "gradient" in verdict("attribution", *family("granite"))


def test_latent_attention_has_whole_heads(family):
    model, reference = family("deepseek_v3")
    assert mp.Run(model, BASES)[mp.head(1, pos=-1)].shape[2:] == (families.HEADS, reference.config.v_head_dim)
    assert verdict("heads", model, reference) == "right"


def test_the_middle_of_a_block_that_scales_its_stream_is_read_and_not_edited(family):
    model, _ = family("gemma4_text")
    run = mp.Run(model, BASES)
    middle = mp.Site("blocks.1.hook_resid_mid", pos=-1)
    with pytest.raises(mp.InputError, match="hook_resid_mid"):
        run.edit(mp.steer(middle, torch.ones(32)))[mp.logits()]
    assert not run.edit(mp.steer(mp.resid(1), torch.ones(32)))[mp.logits()].equal(run[mp.logits()])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_edges_through_an_unmerged_adapter_are_refused(tiny_folder):
    torch.manual_seed(1)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(tiny.reference(tiny_folder("llama")), settings)
    unmerged = mp.load(tuned)
    heads = mp.patch_heads(unmerged, PAIRS).values
    with pytest.raises(mp.InputError, match="Merge it"):
        mp.score_edges(unmerged, PAIRS)
    merged = tuned.merge_and_unload().requires_grad_()
    np.testing.assert_allclose(heads, mp.patch_heads(mp.load(merged), PAIRS).values, atol=1e-4)
    assert verdict("edges", mp.load(merged), merged) == "right"


def test_no_cell_is_a_known_zero_under_bidirectional_attention(family):
    model, reference = family("gemma3_text", use_bidirectional_attention=True)
    plain = family_oracle.Plain(reference, 0)
    layer = plain.layers[2]
    given = plain.inputs(plain.donor, [layer])[layer]
    expected = plain.score([(layer, lambda x: torch.cat([given[:, :1], x[:, 1:]], 1))]).item()
    found = mp.patch_residual(model, PAIRS[:1], layers=[2], positions=[0])
    assert abs(expected - plain.score().item()) > 1e-3
    assert found.values.item() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(mp.InputError, match="attend to later"):
        mp.Run(model, mp.Prompts(["The cat"], columns={"answer": [" zebra"]})).measure(mp.log_prob("answer"))


@pytest.mark.parametrize("name", ["bloom", "gptj", "gpt_neo", "falcon"])
def test_blocks_that_return_tuples_run_fast(name, family):
    model, reference = family(name)
    assert mp.patch_heads(model, PAIRS).provenance["executor"] == "fast"
    assert verdict("heads", model, reference) == "right"


def test_a_model_that_fails_under_transformerlenss_hooks_is_refused(family):
    model, _ = family("opt", word_embed_proj_dim=16, do_layer_norm_before=False)  # as in OPT-350m
    with pytest.raises(ValueError, match="unpack"):
        model.run_with_cache(torch.tensor(BASES[:1]))
    with pytest.raises(mp.InputError, match="run_with_cache"):
        mp.patch_heads(model, PAIRS)


def test_a_model_without_heads_has_a_residual_stream(family):
    model, reference = family("mamba")
    assert verdict("residual", model, reference) == "right"
    assert "heads" in verdict("heads", model, reference)


def test_inference_mode_runs_fast(tiny_folder, tiny_model):
    expected = mp.patch_heads(tiny_model("llama"), PAIRS).values
    model = mp.load(tiny_folder("llama"), device="cpu")
    with torch.inference_mode():
        found = mp.patch_heads(model, PAIRS)
        edges = mp.score_edges(model, PAIRS)
    assert found.provenance["executor"] == "fast"
    np.testing.assert_allclose(found.values, expected, atol=1e-5)
    np.testing.assert_allclose(edges.values, mp.score_edges(tiny_model("llama"), PAIRS).values, atol=1e-5)


def test_a_model_loaded_in_inference_mode_has_gradients(tiny_folder):
    with torch.inference_mode():
        model = mp.load(tiny_folder("llama"), device="cpu")
    assert verdict("edges", model, tiny.reference(tiny_folder("llama"))) == "right"


def test_threads_take_turns(tiny_model):
    def steered(strength):
        edit = mp.steer(mp.resid(1), torch.arange(32.0), strength)
        return mp.Run(tiny_model("gpt2"), BASES).edit(edit)[mp.logits()]

    strengths = [1, -1] * 20
    expected = {strength: steered(strength) for strength in (1, -1)}
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(steered, strengths))
    assert not torch.allclose(expected[1], expected[-1], atol=0.1)
    torch.testing.assert_close(found, [expected[strength] for strength in strengths])


def test_another_threads_pass_gets_none_of_our_edits(tiny_model):
    model = tiny_model("llama")
    own_pass = functools.partial(model, torch.tensor(BASES[:1]))
    seen = []

    def meanwhile(x):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(own_pass).result())
        return -x

    edited = mp.Run(model, BASES[:1]).edit(mp.Edit(mp.resid(1), meanwhile))[mp.logits(None)]
    assert seen and all(logits.equal(own_pass()) for logits in seen)
    assert not torch.allclose(edited, own_pass(), atol=0.1)


@pytest.mark.parametrize("executor", ["fast", "plain"])
def test_an_edit_may_call_the_models_own_norm_and_unembedding(executor, tiny_model, tiny_folder):
    model, reference = tiny_model("llama"), tiny.reference(tiny_folder("llama"))

    def lens(norm, unembed, x):
        return x + unembed(norm(x[None]))[0][..., :32]

    edit = mp.Edit(mp.resid(1), functools.partial(lens, model.ln_final, model.unembed))
    found = mp.Run(model, BASES[:1], runtime=mp.Runtime(executor)).edit(edit)[mp.logits()][0, 0]
    plain = family_oracle.Plain(reference, 0)
    hook = plain.layers[1], functools.partial(lens, reference.model.norm, reference.lm_head)
    torch.testing.assert_close(found, plain.logits(plain.base, [hook]), atol=1e-4, rtol=0)


def native(**changes):
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge

    if not hasattr(TransformerBridge, "boot_native"):
        pytest.skip("needs TransformerLens 4")
    sizes = {"n_layers": 2, "d_model": 16, "d_head": 4, "n_heads": 4, "d_mlp": 32, "n_ctx": 16, "d_vocab": 20}
    torch.manual_seed(0)
    config = TransformerBridgeConfig(**{**sizes, "act_fn": "gelu", "normalization_type": "LN", **changes})
    model = TransformerBridge.boot_native(config, device="cpu")
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return model


TOYS = [{}, {"n_ctx": 3}, {"normalization_type": None}, {"attn_only": True}, {"d_vocab_out": 5}]


@pytest.mark.parametrize("changes", TOYS, ids=str)
def test_a_toy_model_matches_its_own_hooks(changes):
    model = native(**changes)
    base, donor = torch.tensor([[3, 7, 19]]), torch.tensor([[3, 9, 19]])
    pairs = mp.Pairs(base.tolist(), donor.tolist(), [1], [4])
    _, given = model.run_with_cache(donor)

    def patched(layer, head):
        def put(z, hook):
            z = z.clone()
            z[:, :, head] = given[f"blocks.{layer}.attn.hook_z"][:, :, head]
            return z

        scores = model.run_with_hooks(base, fwd_hooks=[(f"blocks.{layer}.attn.hook_z", put)])[0, -1]
        return (scores[4] - scores[1]).item()

    expected = [[patched(layer, head) for head in range(4)] for layer in range(2)]
    assert np.std(expected) > 1e-3
    np.testing.assert_allclose(mp.patch_heads(model, pairs).values[..., 0], expected, atol=1e-4)
    parts = mp.attribute_heads(model, pairs, parts="all", within="base").values
    scores = model(base)[0, -1]
    assert parts.sum().item() == pytest.approx((scores[4] - scores[1]).item(), abs=1e-4)
    edges = mp.score_edges(model, pairs, steps=1)
    whole = mp.attribute_heads(model, pairs, method="patching", parts="all")
    np.testing.assert_allclose((edges.values - edges.base).sum("receiver"), whole.values - whole.base, atol=1e-4)


class Quantised(torch.nn.Linear):
    """As bitsandbytes does it: a linear layer whose `weight` is packed integers."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        self.bias = linear.bias
        self.weight = torch.nn.Parameter((linear.weight * 100).round().to(torch.int8).view(-1, 1), False)

    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight.view(self.out_features, -1) / 100, self.bias)


def test_a_quantised_bridge_is_patched_and_not_split(tiny_folder):
    model, reference = mp.load(tiny_folder("llama"), device="cpu"), tiny.reference(tiny_folder("llama"))
    for block, layer in zip(model.blocks, reference.model.layers, strict=True):
        for letter in "qkvo":
            linear = getattr(layer.self_attn, f"{letter}_proj")
            getattr(block.attn, letter).set_original_component(Quantised(linear))
            linear.weight.data = (linear.weight * 100).round() / 100
    assert verdict("heads", model, reference) == verdict("paths", model, reference) == "right"
    assert "quantised" in verdict("edges", model, reference)


def test_a_hook_that_expects_its_own_prompts_shape_is_kept_out_of_our_checks(tiny_folder):
    """As SAELens's `add_sae(exclude_special_tokens=True)` does."""
    model = mp.load(tiny_folder("llama"), device="cpu")
    scale = torch.linspace(1, 2, len(BASES[0]))[:, None]
    model.add_hook("blocks.1.hook_resid_pre", lambda x, hook: x * scale)
    with warnings.catch_warnings(action="ignore"):
        found = mp.Run(model, BASES[:1])[mp.logits()][0, 0]
    torch.testing.assert_close(found, model(torch.tensor(BASES[:1]))[0, -1].detach(), atol=1e-4, rtol=0)


def tripled(module, inputs, output):
    return 3 * output


def steering_the_last(forward, x):
    output = forward(x).clone()
    output[:, -1, :8] += 1
    return output


def replace_forward(module, wrapper):
    vars(module)["forward"] = functools.partial(wrapper, module.forward)


LATER_CHANGES = {
    "a hook on the unembedding": lambda model: model.unembed.original_component.register_forward_hook(tripled),
    "a hook on the model": lambda model: model.register_forward_hook(tripled),
    "a hook on the logits": lambda model: model.add_hook("unembed.hook_out", lambda x, hook: 3 * x),
    "the logits' scale": lambda model: setattr(model.original_model, "logit_scale", 1.0),
    "an MLP's forward": lambda model: replace_forward(model.blocks[1].mlp, steering_the_last),
}


@on_4
@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_change_after_the_first_use_is_followed(change, tmp_path):
    model = mp.load(families.save("cohere", tmp_path), device="cpu")
    methods = [mp.patch_heads, functools.partial(mp.attribute_heads, method="patching")]
    first = [method(model, PAIRS).base.values for method in methods]
    LATER_CHANGES[change](model)
    scores = [model(torch.tensor([tokens]))[0, -1].detach() for tokens in BASES]
    expected = [float(own[donor] - own[base]) for own, (base, donor) in zip(scores, family_oracle.ANSWERS, strict=True)]
    assert not np.allclose(first[0], expected, rtol=0.01)
    np.testing.assert_allclose(methods[0](model, PAIRS).base, expected, atol=1e-4)
    with contextlib.suppress(Unsplittable):
        np.testing.assert_allclose(methods[1](model, PAIRS).base, expected, atol=1e-4)


def test_float64_on_ragged_prompts(tiny_folder, tiny_model):
    models = mp.load(tiny_folder("gemma2"), dtype="float64"), tiny_model("gemma2")
    torch.testing.assert_close(*(mp.Run(model, tiny.BASES)[mp.logits()] for model in models), atol=1e-4, rtol=0)
