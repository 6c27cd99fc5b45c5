"""`HookedTransformer`s, which only TransformerLens 3 has."""

from importlib.metadata import version

import pytest
import tiny
import torch
import transformer_lens as tl
import transformers as hf

AVAILABLE = version("transformer-lens").startswith("3.")
ROTARY = {"positional_embedding_type": "rotary", "rotary_dim": 8}
LLAMA = {**ROTARY, "normalization_type": "RMS", "gated_mlp": True, "n_key_value_heads": 2, "final_rms": True}
FAMILIES = {
    "hooked-gpt2": {},
    "hooked-neox": {**ROTARY, "parallel_attn_mlp": True},
    "hooked-llama": LLAMA,
    "hooked-gemma": {
        **LLAMA,
        "use_local_attn": True,
        "attn_types": ["local", "global", "local"],
        "window_size": tiny.WINDOW,
        "use_normalization_before_and_after": True,
        "use_qk_norm": True,
        "output_logits_soft_cap": 3.0,
    },
}


def _need():
    if not AVAILABLE:
        pytest.skip("HookedTransformer needs TransformerLens 3")


def tiny_model(family):
    _need()
    words = tiny.tokenizer()
    sizes = {"n_layers": 3, "d_model": 32, "d_head": 8, "d_mlp": 48, "n_ctx": 2048, "d_vocab": len(words)}
    torch.manual_seed(0)
    model = tl.HookedTransformer(tl.HookedTransformerConfig(**sizes, act_fn="gelu", device="cpu", **FAMILIES[family]))
    model.tokenizer = words
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.1
    return model.eval()


def gpt2():
    """GPT-2 small with folded weights, as `HookedTransformer.from_pretrained` gives it."""
    _need()
    from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights

    sizes = {"n_layers": 12, "d_model": 768, "d_head": 64, "n_ctx": 1024, "d_vocab": 50257}
    config = tl.HookedTransformerConfig(**sizes, act_fn="gelu_new", normalization_type="LNPre", device="cpu")
    model = tl.HookedTransformer(config)
    model.tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2")
    source = hf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    model.load_and_process_state_dict(convert_gpt2_weights(source, config))
    return model.eval()
