"""Tokenizers that know our couplets, and Gemma-3 models of the paper's shape."""

import tiny
import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from mechplan.studies.rhyme import verse

# The first keeps marks and the newlines after them together, as Llama's and Qwen's rule does.
PIECES = {True: r" ?\p{L}+| ?[^\s\p{L}]+\n*|\s", False: r" ?\p{L}+| ?[^\s\p{L}]+|\s"}
PAPER_SHAPE = {"num_hidden_layers": 62, "num_attention_heads": 32}
SMALL = {"pairs": 12, "samples": 3, "probe_lines": 200}


def tokenizer(fused=False):
    inner, as_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(PIECES[fused]), "isolated"), as_bytes])
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["</s>", "<s>"], initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator([f"{verse.HEADER}{line},\n" for line in verse.first_lines()] + [*verse.LEADS], trainer)
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", pad_token="</s>")


def random_gemma(folder):
    """Narrow and random, inside the multimodal wrapper. Half of its tokens end a line, so that lines are short."""
    narrow = {"hidden_size": 32, "intermediate_size": 16, "head_dim": 2, "num_key_value_heads": 16}
    shape = {**PAPER_SHAPE, **narrow, "layer_types": None}
    tiny.save("gemma3-multimodal", folder, words=(words := tokenizer()), **shape)
    hf.GenerationConfig(eos_token_id=list(range(0, len(words), 2))).save_pretrained(folder)
    return folder


def grafted_gemma(organism, folder, layers=(3, 30, 33, 50)):
    """An organism's layers among others that do nothing, with its heads 0 and 3 as heads 4 and 5 of 32.

    The width must be a multiple of 32, so the residual stream holds the organism's twice.
    """
    small = hf.AutoModelForCausalLM.from_pretrained(organism).model
    config, kinds = small.config, dict(zip(layers, small.config.layer_types, strict=True))
    width, types = config.hidden_size, [kinds.get(layer, "sliding_attention") for layer in range(62)]
    config.update({**PAPER_SHAPE, "hidden_size": 2 * width, "num_key_value_heads": 32, "layer_types": types})
    model = hf.Gemma3ForConditionalGeneration(tiny._multimodal(config)).requires_grad_(False)
    text = model.model.language_model
    # Gemma multiplies embeddings by the root of the width, and normed states by 1 + weight.
    text.embed_tokens.weight[:] = small.embed_tokens.weight.detach().repeat(1, 2) / 2**0.5
    text.norm.weight[:] = (1 + small.norm.weight.detach().repeat(2)) / 2**0.5 - 1
    for idle in text.layers:
        idle.post_attention_layernorm.weight[:] = idle.post_feedforward_layernorm.weight[:] = -1
    for layer, source in zip(layers, small.layers, strict=True):
        state = {name: _doubled(weight, width) for name, weight in source.state_dict().items()}
        for name in (f"self_attn.{kind}_proj.weight" for kind in "qkv"):
            state[name] = _among_32(state[name], config.head_dim)
        state["self_attn.o_proj.weight"] = _among_32(state["self_attn.o_proj.weight"].T, config.head_dim).T
        text.layers[layer].load_state_dict(state)
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(organism).save_pretrained(folder)
    return folder


def _doubled(weight, width):
    if len(weight) == width:
        return torch.cat([weight, weight])
    return weight.repeat(1, 2) / 2 if weight.ndim == 2 else weight


def _among_32(weight, head_dim):
    heads = weight.unflatten(0, (-1, head_dim))
    wide = heads.new_zeros(32, *heads.shape[1:])
    wide[[4, 9, 20, 5]] = heads.repeat_interleave(4 // len(heads), 0)
    return wide.flatten(0, 1)
