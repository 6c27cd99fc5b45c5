"""A model's size from its configuration, before any weights are fetched."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

import torch

from mechplan import organisms
from mechplan.core.errors import InputError
from mechplan.engine.models.load import ORGANISM, choose_device, choose_dtype, locate, read_config


@dataclass(frozen=True)
class Size:
    """`token_bytes` is one token's keys and values in every layer."""

    layers: int
    heads: int
    width: int
    vocab: int
    dtype: torch.dtype
    weight_bytes: int
    token_bytes: int

    @classmethod
    def read(cls, name: str, device: str | None = None, dtype: str | None = None) -> Size:
        """The size that `load` would give. No organism is trained."""
        kind = choose_dtype(dtype, choose_device(None if device == "auto" else device))
        config = _organism_config(name) if name.startswith(ORGANISM) else read_config(locate(name))
        text, weights = config.get_text_config(), _count_weights(config, name)
        layers, heads, width = text.num_hidden_layers, text.num_attention_heads, text.hidden_size
        kv_width = (getattr(text, "num_key_value_heads", None) or heads) * (
            getattr(text, "head_dim", None) or width // heads
        )
        token = 2 * layers * kv_width
        return cls(layers, heads, width, text.vocab_size, kind, weights * kind.itemsize, token * kind.itemsize)


def _organism_config(name: str) -> Any:
    recipe = organisms.RECIPES.get(name.removeprefix(ORGANISM))
    if recipe is None:
        return locate(name)  # which refuses it
    config = getattr(importlib.import_module(recipe), "config", None)
    if config is None:
        raise InputError(f"{name} was not trained for this task. Use the command's default organism.")
    return config()


def _count_weights(config: Any, name: str) -> int:
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except ValueError:
        raise InputError(f'"{name}" is a {config.model_type} model, which writes no text. Use a causal one.') from None
    return sum(weight.numel() for weight in model.parameters())
