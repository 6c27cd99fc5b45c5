"""Aliases, revisions and adapters on the hub."""

import json

import huggingface_hub
import peft
import pytest
import tiny
import torch
from hub import Hub
from transformer_lens.utilities import hf_utils

import mechplan as mp
from mechplan.cli.main import main
from mechplan.engine.models.checkpoint import hub_name

PYTHIA = "EleutherAI/pythia-160m"
TOKENS = [[1, 40, 77, 120]]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return Hub(tmp_path / "hub", monkeypatch)


@pytest.fixture
def early(hub):
    """As Pythia's, the early checkpoint is pickled. It has fewer layers and other words too."""
    tiny.save("neox", hub.snapshot(PYTHIA))
    folder = tiny.save("neox", hub.snapshot(PYTHIA, "step1000"), tiny.tokenizer("zebra"), num_hidden_layers=2)
    model = tiny.reference(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return model


def assert_same(bridge, model):
    expected = model(torch.tensor(TOKENS)).logits[:, -1:]
    torch.testing.assert_close(mp.Run(bridge, TOKENS)[mp.logits()], expected, atol=1e-4, rtol=0)


def test_aliases_stand_for_hub_names():
    names = {
        "gpt2-small": "openai-community/gpt2",
        "gpt2": "openai-community/gpt2",
        "distill-gpt2": "distilbert/distilgpt2",
        "Pythia-160M": PYTHIA,
        "gemma-2-2b": "google/gemma-2-2b",
        "gelu-2l": "NeelNanda/GELU_2L512W_C4_Code",
        "owner/name": "owner/name",
    }
    assert {alias: hub_name(alias) for alias in names} == names


def test_a_folder_wins_over_an_alias(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_same(mp.load(tiny.save("llama", "gpt2-small")), tiny.reference(tmp_path / "gpt2-small"))


def test_a_revision_reaches_the_configuration_the_tokenizer_and_the_weights(early, hub):
    bridge = mp.load("pythia-160m", revision="step1000", trust_pickle=True)
    assert_same(bridge, early)
    assert mp.Run(bridge, ["zebra"]).examples[0].words[-1] == "zebra"
    latest = mp.load("pythia-160m")
    assert latest.cfg.n_layers == 3 and mp.Run(latest, ["zebra"]).examples[0].words[-1] != "zebra"
    with pytest.raises(mp.InputError, match='revision "step7"'):
        mp.load("pythia-160m", revision="step7")


def test_a_command_records_the_revision_and_gives_it_a_folder_of_its_own(early, hub, tmp_path, monkeypatch, capsys):
    def handoff(*flags):
        with pytest.raises(SystemExit) as stop:
            main(["handoff", "--model", "pythia-160m", *flags])
        return stop.value.code

    monkeypatch.chdir(tmp_path)
    assert handoff("--revision", "step1000") == 2 and "--trust-pickle" in capsys.readouterr().err
    assert handoff("--revision", "step1000", "--heads", "2.0") == 2 and "no layer 2" in capsys.readouterr().err
    assert handoff("--revision", "step1000", "--trust-pickle") == handoff() == 0
    summaries = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/summary.json")]
    expected = {"step1000": hub.snapshot(PYTHIA, "step1000").name, None: hub.snapshot(PYTHIA).name}
    assert {one.get("revision_name"): one["revision"] for one in summaries} == expected


def test_an_adapters_revision_is_its_own_and_it_names_its_bases(hub):
    tiny.save("gpt2", hub.snapshot("owner/base"))
    base = tiny.reference(tiny.save("llama", hub.snapshot("owner/base", "old")))
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False), revision="old")
    model.peft_config["default"].base_model_name_or_path = "owner/base"
    model.save_pretrained(hub.snapshot("owner/tuned", "v2"), save_embedding_layers=False)
    bridge = mp.load("owner/tuned", revision="v2")
    assert_same(bridge, model)
    assert bridge.cfg.mechplan_revision == hub.snapshot("owner/tuned", "v2").name


def test_transformerlenss_own_small_models_load_on_request(hub, monkeypatch):
    """One attention layer that writes nothing, so the logits are the embeddings through the unembedding."""
    folder = hub.snapshot(hub_name("attn-only-1l"))
    sizes = {"d_model": 8, "n_layers": 1, "d_mlp": 32, "d_head": 4, "n_heads": 2, "n_ctx": 32, "d_vocab": 128}
    tiny.save("gpt2", hub.snapshot("owner/words"))
    kinds = {"act_fn": "gelu", "attn_only": True, "normalization": "LN", "tokenizer_name": "owner/words"}
    (folder / "config.json").write_text(json.dumps(sizes | kinds))
    shapes = {"embed.W_E": (128, 8), "pos_embed.W_pos": (32, 8), "unembed.W_U": (8, 128), "unembed.b_U": (128,)}
    shapes |= {f"{norm}.{part}": (8,) for norm in ("ln_final", "blocks.0.ln1") for part in "wb"}
    weights = {name: torch.randn(shape, generator=torch.Generator().manual_seed(0)) for name, shape in shapes.items()}
    attention = {
        "W_O": (2, 4, 8),
        "b_O": (8,),
        **{f"W_{x}": (2, 8, 4) for x in "QKV"},
        **{f"b_{x}": (2, 4) for x in "QKV"},
    }
    weights |= {f"blocks.0.attn.{name}": torch.zeros(shape) for name, shape in attention.items()}
    torch.save(weights, folder / "model_final.pth")
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_files", lambda *_, **__: ["model_final.pth"])
    # TransformerLens 3 fixes its cache when it is imported.
    monkeypatch.setattr(hf_utils, "hf_hub_download", lambda filename, **_: str(folder / filename), raising=False)
    with pytest.raises(mp.InputError, match="trust_pickle=True"):
        mp.load("attn-only-1l")
    state = weights["embed.W_E"][TOKENS[0]] + weights["pos_embed.W_pos"][:4]
    normed = torch.layer_norm(state, (8,), weights["ln_final.w"], weights["ln_final.b"])
    found = mp.load("attn-only-1l", trust_pickle=True)(torch.tensor(TOKENS))[0]
    torch.testing.assert_close(found, normed @ weights["unembed.W_U"] + weights["unembed.b_U"], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_gpt2_small_is_gpt2(gpt2):
    assert mp.load("gpt2-small").cfg.mechplan_revision == gpt2.cfg.mechplan_revision is not None
