"""A model's real limit on tokens, and overriding it."""

import copy

import pytest
import tiny
import torch
import transformers as hf

import mechplan as mp
from mechplan.engine.models.outline import Outline

pytestmark = pytest.mark.filterwarnings("ignore:Using the plain executor")


def built(config):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def llama(**rope):
    sizes = tiny.GROUPED | {"max_position_embeddings": 16, "initializer_range": 0.3}
    return hf.LlamaConfig(**sizes, vocab_size=64, rope_parameters={"rope_theta": 100.0, **rope})


def ids(count):
    return [i * i % 61 for i in range(count)]


def assert_reads(bridge, model, *lengths):
    found = mp.Run(bridge, [ids(length) for length in lengths])[mp.logits()][:, 0]
    with torch.no_grad():  # a fresh copy each time, since dynamic scaling remembers its longest text
        expected = [copy.deepcopy(model)(torch.tensor([ids(length)])).logits[0, -1] for length in lengths]
    torch.testing.assert_close(found, torch.stack(expected), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["yarn", "linear", "dynamic"])
def test_a_rope_factor_stretches_the_context(kind):
    model = built(llama(rope_type=kind, factor=4.0))
    bridge = mp.load(model)
    assert_reads(bridge, model, 64, 30, 8)
    with pytest.raises(mp.InputError, match="65 tokens.*holds 64.*n_ctx="):
        mp.Run(bridge, [ids(65)])


def test_a_model_without_position_embeddings_has_no_limit():
    model = built(hf.BloomConfig(hidden_size=8, n_layer=1, n_head=1, vocab_size=64, initializer_range=0.3))
    assert_reads(mp.load(model), model, 2100)
    with pytest.raises(mp.InputError, match="holds 2048"):
        mp.Run(mp.load(model, n_ctx=2048), [ids(2100)])


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
GEMMA3 = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_type": "default"}}


@pytest.mark.parametrize(
    ("kind", "stated", "rope", "published"),
    [
        (hf.LlamaConfig, 131072, LLAMA3 | {"original_max_position_embeddings": 8192}, 131072),  # Llama 3.2
        (hf.Qwen3Config, 40960, YARN, 131072),
        (hf.GptOssConfig, 131072, YARN | {"factor": 32.0, "original_max_position_embeddings": 4096}, 131072),
        (hf.Gemma3TextConfig, 131072, GEMMA3, 131072),
    ],
)
def test_real_configurations_give_their_published_lengths(kind, stated, rope, published):
    config = kind(max_position_embeddings=stated, rope_parameters=rope, architectures=["LlamaForCausalLM"])
    assert Outline.of("model", config, None).context == published


def test_mamba_has_no_limit():
    assert Outline.of("model", hf.MambaConfig(), None).context > 10**6


def test_the_limit_can_be_raised_where_positions_are_computed():
    model = built(llama(rope_type="default"))
    bridge = mp.load(model)
    with pytest.raises(mp.InputError, match="holds 16.*n_ctx="):
        mp.Run(bridge, [ids(40)])
    assert_reads(mp.load(model, n_ctx=40), model, 40)
    bridge.cfg.n_ctx = 40  # as TransformerLens's users do
    assert_reads(bridge, model, 40)


def test_it_cannot_be_raised_past_a_table_of_positions(tiny_folder):
    with pytest.raises(mp.InputError, match="only 2048 positions"):
        mp.load(tiny_folder("gpt2"), n_ctx=2049)
    bridge = mp.load(tiny_folder("gpt2"))
    bridge.cfg.n_ctx = 4096
    with pytest.raises(mp.InputError, match="holds 2048. Shorten it, or use a model"):
        mp.Run(bridge, [ids(2049)])
