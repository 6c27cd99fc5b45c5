"""A tiny random model of every decoder family that both TransformerLens and transformers ship."""

import dataclasses
from importlib.metadata import version

import tiny
import torch
import transformers as hf
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = sorted(name for name, kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if kind in SUPPORTED_ARCHITECTURES)
NAMES.remove("gemma3n")  # which can't be built without timm
ON_3 = version("transformer-lens").startswith("3.")
LAYERS = 3
HEADS = 4

# Each size, with all that configurations call it. A family takes those that it has.
SIZES = [
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers"),
    (HEADS, "num_attention_heads n_head n_heads num_heads attention_heads linear_num_value_heads"),
    (2, "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k"),
    (32, "hidden_size n_embd d_model word_embed_proj_dim lru_width"),
    (48, "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp"),
    (24, "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    (24, "shared_intermediate_size q_lora_rank"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (4, "sliding_window window_size attention_window_size attention_chunk_size qk_rope_head_dim rotary_dim"),
    (1, "first_k_dense_replace n_group topk_group n_groups num_dense_layers"),
    (8, "head_dim kv_channels qk_nope_head_dim linear_key_head_dim linear_value_head_dim"),
    (8, "state_size mamba_d_state ssm_state_size hidden_size_per_layer_input"),
    (16, "kv_lora_rank v_head_dim chunk_size mamba_chunk_size"),
    (128, "max_position_embeddings n_positions max_seq_len context_length"),
]
HYBRID = ["linear_attention", "full_attention", "full_attention"]
SLIDING = ["sliding_attention", "full_attention", "full_attention"]
LATENT = {"num_key_value_heads": HEADS, "head_dim": 4}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
# What a family needs besides, to be valid at that size or to show what is special about it.
OWN = {
    "bamba": {**MAMBA, "attn_layer_indices": [1, 2]},
    "bert": {"is_decoder": True},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 64, "attention_out_multiplier": 0.5, "lm_head_multiplier": 0.25},
    "gemma3": {"vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma4_unified_text": {"layer_types": SLIDING, "global_head_dim": 16},
    "gemma3_text": {"layer_types": SLIDING},
    "gemma4_text": {"layer_types": SLIDING, "global_head_dim": 16},
    "glm4_moe_lite": LATENT,
    "glm_moe_dsa": LATENT,
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "granite": {"logits_scaling": 8.0, "residual_multiplier": 0.4, "embedding_multiplier": 3.0},
    "granitemoe": {"logits_scaling": 6.0, "residual_multiplier": 0.4},
    "granitemoehybrid": {
        **MAMBA,
        "position_embedding_type": "rope",
        "layer_types": ["mamba", "attention", "attention"],
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "laguna": {"num_attention_heads_per_layer": [4, 6, 4]},
    "lfm2": {"layer_types": ["conv", "full_attention", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "full_attention"]},
    "llama4": {"vision_config": VISION},
    "llama4_text": {"no_rope_layers": [1, 0, 1]},
    "mamba2": {"num_heads": 8},
    "minicpm3": LATENT,
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp"], "mamba_num_heads": 8, "mamba_head_dim": 8},
    "olmo_hybrid": {"layer_types": HYBRID},
    "qwen3_5_moe_text": {"layer_types": HYBRID},
    "qwen3_5_text": {"layer_types": HYBRID},
    "qwen3_next": {"layer_types": HYBRID},
    "youtu": LATENT,
    "zamba2": {"layers_block_type": ["mamba", "hybrid", "mamba"], "use_mamba_kernels": False},
}


def config(name, **changes):
    kind = hf.CONFIG_MAPPING[name]
    known = {field.name for field in dataclasses.fields(kind)}
    vocab = len(tiny.tokenizer())
    sizes = {setting: size for size, settings in SIZES for setting in settings.split()}
    sizes |= {"vocab_size_per_layer_input": vocab}
    ids = {"vocab_size": vocab, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    if "text_config" in kind.sub_configs:
        text = config(type(kind().text_config).model_type, **changes)
        return kind(text_config=text, **OWN.get(name, {}))
    return kind(**{key: size for key, size in sizes.items() if key in known} | ids | OWN.get(name, {}) | changes)


def save(name, folder, **changes):
    """A Hugging Face folder, with biases and gains that are not 0 or 1. `changes` go to the configuration."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config(name, **changes))
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.15 if weight.ndim > 1 else 0.1)
        for key, buffer in model.named_buffers():
            if key.endswith("layer_scalar"):
                buffer.fill_(0.5)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
