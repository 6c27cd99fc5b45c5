"""Hugging Face and PEFT models as a user holds them, and adapters' files."""

import copy
import json
import shutil
import sys

import peft
import pytest
import tiny
import torch
import transformers as hf

import mechplan as mp

TOKENS = [[1, 40, 77, 120, 9, 200, 31]]
TARGETS = {"llama": ["q_proj", "v_proj", "down_proj"], "gpt2": ["c_attn"], "neox": ["query_key_value"]}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def plain(model):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(torch.tensor(TOKENS)).logits[0]


def ours(bridge):
    return mp.Run(bridge, TOKENS)[mp.logits(None)][0]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def state(model):
    modules = [(name, type(one), one.training, len(one._forward_hooks)) for name, one in model.named_modules()]
    weights = {name: (weight.dtype, float(weight.double().sum())) for name, weight in model.state_dict().items()}
    return modules, weights, model.config.to_dict(), model.config._attn_implementation


@pytest.fixture
def tuned(tiny_folder):
    def make(family, **settings):
        torch.manual_seed(1)
        settings = {"target_modules": TARGETS[family], "init_lora_weights": False, "lora_dropout": 0.5, **settings}
        return peft.get_peft_model(tiny.reference(tiny_folder(family)), peft.LoraConfig(r=2, **settings))

    return make


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_in_memory_gives_its_own_logits_and_is_left_as_it_was(family, tiny_folder):
    model = tiny.reference(tiny_folder(family)).train()
    before = state(model)
    assert_close(ours(mp.load(model, tokenizer=tiny.tokenizer())), plain(model))
    assert state(model) == before


def test_it_patches_as_its_folder_does_whatever_its_attention(tiny_folder, tiny_model):
    model = hf.AutoModelForCausalLM.from_pretrained(tiny_folder("llama"), attn_implementation="sdpa")
    bridge = mp.load(model)  # with the tokenizer that lies in its folder
    found, expected = (mp.patch_heads(one, tiny.pairs()) for one in (bridge, tiny_model("llama")))
    assert found.provenance["executor"] == "fast" and abs(expected.effect).max() > 0.01
    assert abs(found.effect - expected.effect).max() < 1e-4
    assert_close(*(mp.Run(one, TOKENS)[mp.pattern(1)] for one in (bridge, tiny_model("llama"))))
    assert model.config._attn_implementation == "sdpa"
    assert bridge.unembed.original_component.weight is model.lm_head.weight


def test_a_model_with_no_tokenizer_works_on_ids():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=256))
    bridge = mp.load(model)
    assert_close(ours(bridge), plain(model))
    with pytest.raises(mp.InputError, match="no tokenizer.*tokenizer=tokenizer"):
        mp.Run(bridge, ["text"])


def test_the_tokenizer_is_used_as_it_was_given_and_left_alone(tiny_folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_folder("llama"))
    tokenizer.add_tokens(["zebra"])
    tokenizer.pad_token = None
    model = tiny.reference(tiny_folder("llama"))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    assert mp.Run(mp.load(model, tokenizer=tokenizer), ["zebra"]).examples[0].tokens == (1, len(tokenizer) - 1)
    assert tokenizer.pad_token is None


def test_a_toy_tokenizer_with_no_special_tokens_gets_no_first_token(tiny_folder):
    bare = hf.PreTrainedTokenizerFast(tokenizer_object=tiny.tokenizer().backend_tokenizer)
    bridge = mp.load(tiny.reference(tiny_folder("gpt2")), tokenizer=bare)
    assert list(mp.Run(bridge, ["When John"]).examples[0].tokens) == bare.encode("When John")


def test_another_dtype_is_a_copy(tiny_folder):
    model = tiny.reference(tiny_folder("llama"))
    before = state(model)
    bridge = mp.load(model, dtype="double")
    assert next(bridge.parameters()).dtype == torch.float64 and state(model) == before
    assert_close(ours(bridge), plain(model))


def test_an_adapter_stays_apart_and_the_bridge_follows_its_switch(tuned, tmp_path, recwarn):
    model = tuned("llama", modules_to_save=["lm_head"])
    before, with_it = state(model), plain(model)
    bridge = mp.load(model)
    assert_close(ours(bridge), with_it)
    with model.disable_adapter():
        assert_close(ours(bridge), plain(model))
        assert (ours(bridge) - with_it).abs().max() > 0.1
    assert state(model) == before and not [one for one in recwarn if one.category is mp.MechplanWarning]
    model.save_pretrained(tmp_path)
    assert_close(plain(peft.PeftModel.from_pretrained(tiny.reference(model.name_or_path), tmp_path)), with_it)


@pytest.mark.parametrize("family", ["gpt2", "neox"])
def test_an_adapter_on_a_fused_projection_is_merged_into_a_copy_and_we_say_so(family, tuned):
    model = tuned(family)
    before = state(model)
    with pytest.warns(mp.MechplanWarning, match="copy with the adapter merged"):
        bridge = mp.load(model)
    run = mp.Run(bridge, TOKENS)
    assert_close(ours(bridge), plain(model))
    assert state(model) == before
    with model.disable_adapter():
        with pytest.raises(mp.InputError, match="adapter has been switched.*Load it again"):
            run[mp.logits()]
        with pytest.warns(mp.MechplanWarning):
            assert_close(ours(mp.load(model)), plain(model))


def test_a_later_change_reaches_the_bridge_or_is_refused(tiny_folder):
    model = tiny.reference(tiny_folder("gpt2"))
    bridge, first = mp.load(model), plain(model)
    model.transformer.h[0].mlp.c_fc.weight.data[3] += 1
    assert (plain(model) - first).abs().max() > 0.01
    assert_close(ours(bridge), plain(model))
    with model.transformer.h[1].mlp.register_forward_hook(lambda *call: call[2] * 0):
        with pytest.raises(mp.InputError, match="hooks have changed"):
            ours(bridge)
        assert_close(ours(mp.load(model)), plain(model))
    model.transformer.h[0].attn.c_attn.weight.data[3] += 1
    with pytest.raises(mp.InputError, match="weights have changed"):
        ours(bridge)


@pytest.mark.parametrize("part", ["parameter", "module"])
def test_a_part_that_is_replaced_later_is_refused(part, tiny_folder):
    model = tiny.reference(tiny_folder("llama"))
    bridge = mp.load(model)
    mlp = model.model.layers[0].mlp
    if part == "parameter":
        mlp.down_proj.weight = torch.nn.Parameter(mlp.down_proj.weight * 2)
    else:
        mlp.act_fn = torch.nn.Tanh()
    with pytest.raises(mp.InputError, match="has been replaced"):
        ours(bridge)
    assert_close(ours(mp.load(model)), plain(model))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.rotary_emb.inv_freq.mul_(2),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
        lambda model: setattr(model.config, "num_hidden_layers", 2),
    ],
)
def test_a_later_change_of_a_buffer_or_a_setting_is_refused(change, tiny_folder, tmp_path):
    model = tiny.reference(tiny_folder("llama"))
    bridge, first = mp.load(model), plain(model)
    model.train().generate(torch.tensor(TOKENS), max_new_tokens=2)
    model.save_pretrained(tmp_path)
    assert_close(ours(bridge), first)
    change(model)
    assert (plain(model) - first).abs().max() > 0.01
    with pytest.raises(mp.InputError, match="has changed.*Load it again"):
        ours(bridge)


@pytest.mark.parametrize("change", [lambda x: x.mul_(2), lambda x: x.neg_(), lambda x: x.copy_(x.roll(1, 0))])
def test_no_edit_of_a_fused_weight_cancels_out(change, tiny_folder):
    model = tiny.reference(tiny_folder("neox"))
    bridge = mp.load(model)
    change(model.gpt_neox.layers[0].attention.query_key_value.weight.data[:48])
    with pytest.raises(mp.InputError, match="weights have changed"):
        ours(bridge)


def test_an_adapter_that_merges_by_swapping_a_layer_loads_from_its_folder(tiny_folder, tiny_model, tmp_path):
    model = peft.get_peft_model(tiny.reference(tiny_folder("llama")), peft.LNTuningConfig())
    for weight in model.parameters():
        weight.data *= 1.5 if weight.requires_grad else 1
    model.save_pretrained(tmp_path)
    assert_close(ours(mp.load(tmp_path)), plain(model))
    assert (plain(model) - ours(tiny_model("llama"))).abs().max() > 0.1


def test_a_module_that_the_bridge_would_pass_by_is_refused(tiny_folder):
    model = tiny.reference(tiny_folder("gpt2"))
    model.transformer.h[0].attn.c_attn.register_forward_hook(lambda *call: call[2] * 2)
    with pytest.raises(mp.InputError, match="other logits"):
        mp.load(model)


def test_what_is_not_a_language_model_is_refused(tiny_folder, tiny_model):
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    cases = {
        "AutoModelForCausalLM": hf.AutoModel.from_pretrained(tiny_folder("gpt2")),
        "Hugging Face or PEFT model": torch.nn.Linear(2, 2),
        "Give that bridge": tiny_model("gpt2").original_model,
        "adds tokens": peft.get_peft_model(tiny.reference(tiny_folder("gpt2")), prompted),
    }
    for message, model in cases.items():
        with pytest.raises(mp.InputError, match=message):
            mp.load(model)


def test_a_transformerlens_model_passes_through(tiny_model):
    bridge = tiny_model("llama")
    assert mp.load(bridge) is mp.load(bridge, device="cpu", dtype="fp32", tokenizer=tiny.tokenizer()) is bridge
    for option in ({"dtype": "bf16"}, {"revision": "main"}, {"tokenizer": tiny.tokenizer("zebra zebra")}):
        with pytest.raises(mp.InputError, match=next(iter(option))):
            mp.load(bridge, **option)


def test_a_run_says_how_to_bring_a_hugging_face_model(tiny_folder):
    with pytest.raises(mp.InputError, match=r"a GPT2LMHeadModel.*mp\.load\(model, tokenizer=tokenizer\)"):
        mp.Run(tiny.reference(tiny_folder("gpt2")), TOKENS)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"target_modules": ["c_fc", "lm_head"]}),  # whose weight is the embedding's too
        ("llama", {"use_dora": True, "modules_to_save": ["norm"]}),
    ],
)
def test_an_adapters_folder_loads_onto_its_base(family, settings, tuned, tiny_model, tmp_path):
    model = tuned(family, **settings)
    model.save_pretrained(tmp_path)
    bridge = mp.load(tmp_path)
    assert_close(ours(bridge), plain(model))
    assert (ours(bridge) - ours(tiny_model(family))).abs().max() > 0.1
    assert mp.Run(bridge, tiny.BASES).tokens.equal(mp.Run(tiny_model(family), tiny.BASES).tokens)


def test_an_adapter_in_its_bases_own_folder_is_applied_once(tuned, tiny_folder, tmp_path):
    model = tuned("gpt2")
    model.save_pretrained(shutil.copytree(tiny_folder("gpt2"), tmp_path / "both"))
    assert_close(ours(mp.load(tmp_path / "both")), plain(model))


def test_a_pickled_adapter_needs_trust(tuned, tmp_path):
    model = tuned("llama")
    model.save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(mp.InputError, match="trust_pickle=True"):
        mp.load(tmp_path)
    assert_close(ours(mp.load(tmp_path, trust_pickle=True)), plain(model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "/moved/away"}, "base_model_name_or_path"),
        ({"target_modules": ["q_proj", "k_proj"]}, "lacks weights"),
        ({}, "pip install peft"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(change, message, tuned, tmp_path, monkeypatch):
    tuned("llama").save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    if not change:
        monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(mp.InputError, match=message):
        mp.load(tmp_path)
