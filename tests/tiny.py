"""Tiny random models of every family, with biases and norm gains that are not 0 or 1."""

import re

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import mechplan as mp

WINDOW = 4
TEXT = (
    "When John and Mary went to the shops, John gave the bag to Mary. After Tom and James went to the park,\n"
    "Tom gave a ball to James. Then Dan and Sid had a drink. The cat sat on the mat, and the dog lay in the sun."
)
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
GROUPED = {**SHAPE, "num_key_value_heads": 2, "head_dim": 16}
SLIDING = {
    **GROUPED,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "num_hidden_layers": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    "gpt2": (hf.GPT2Config, {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 2048}),
    "neox": (hf.GPTNeoXConfig, SHAPE),
    "llama": (hf.LlamaConfig, {**GROUPED, "head_dim": 8, "attention_bias": True}),
    "qwen3": (hf.Qwen3Config, GROUPED),
    "gemma2": (hf.Gemma2Config, {**SLIDING, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 5.0}),
    "gemma3": (hf.Gemma3TextConfig, SLIDING),
    "gemma3-multimodal": (hf.Gemma3TextConfig, SLIDING),
    "gpt-oss": (hf.GptOssConfig, {**SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3.5": (hf.Qwen3_5TextConfig, {**GROUPED, **LINEAR}),
}
CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tokenizer(text=TEXT):
    """Byte-level BPE in which the words of `text` are single tokens. The pad token is also a real one."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = (pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["</s>", "<s>"], initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator([text], trainer)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=CHAT, **special)


def save(family, folder, words=None, **changes):
    """Write a family's model and tokenizer as a Hugging Face folder. `changes` go to its configuration."""
    words = words or tokenizer()
    kind, settings = FAMILIES[family]
    ids = {"vocab_size": len(words), "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    config = kind(**{**settings, **ids, **changes})
    torch.manual_seed(0)
    if family == "gemma3-multimodal":
        model = hf.Gemma3ForConditionalGeneration(_multimodal(config))
    else:
        model = hf.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.15 if weight.ndim > 1 else 0.1)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def save_shaped(layers, heads, folder):
    """A GPT-2 with a real model's numbers of layers and heads, each head 2 wide."""
    return save("gpt2", folder, n_layer=layers, n_head=heads, n_embd=2 * heads)


def _multimodal(text_config):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = hf.SiglipVisionConfig(**sizes, image_size=28, patch_size=14)
    return hf.Gemma3Config(text_config=text_config, vision_config=vision, mm_tokens_per_image=4)


def reference(folder):
    """The same weights as an ordinary Hugging Face model, which TransformerLens has never touched."""
    multimodal = hf.AutoConfig.from_pretrained(folder).model_type == "gemma3"
    kind = hf.Gemma3ForConditionalGeneration if multimodal else hf.AutoModelForCausalLM
    return kind.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()


BASES = [
    "When John and Mary went to the shops, John gave the bag to",
    "After Tom and James went to the park, and had a drink, Tom gave a ball to",
    "Then Dan and Sid had a drink. Sid gave the cat to",
]
DONORS = [
    "When John and Mary went to the shops, Mary gave the bag to",
    "After Tom and James went to the park, and had a drink, James gave a ball to",
    "Then Dan and Sid had a drink. Dan gave the cat to",
]
ANSWERS = {"base_answer": [" Mary", " James", " Dan"], "donor_answer": [" John", " Tom", " Sid"]}


def pairs(**changes):
    """Three pairs of mixed lengths, all longer than the sliding window."""
    return mp.Pairs(**{"base": BASES, "donor": DONORS, **ANSWERS, **changes})


def ragged_pairs(count):
    """Pairs of up to 16 lengths, from 12 tokens, which differ in one word about two thirds of the way along."""
    random, words = np.random.default_rng(0), re.findall(" [a-z]+", TEXT)
    rows = []
    for number in range(count):
        first, second = random.choice([" John", " Mary", " Tom", " James", " Dan", " Sid"], 2, replace=False)
        filler = random.choice(words, 4 + number % 16)
        before, after = "".join(filler[len(filler) // 3 :]), "".join(filler[: len(filler) // 3])
        texts = [f"When{first} and{second}{before},{giver}{after} gave to" for giver in (first, second)]
        rows.append((*texts, str(second), str(first)))
    return mp.Pairs(*zip(*rows, strict=True))


def runs(model, executor="fast", **runtime):
    base = mp.Run(model, pairs().base, runtime=mp.Runtime(executor, **runtime))
    return base, base.on(pairs().donor)
