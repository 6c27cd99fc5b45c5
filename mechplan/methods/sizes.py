"""A model's size from its configuration, before any weights are fetched."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

import torch

from mechplan import organisms
from mechplan.core.errors import InputError
from mechplan.engine.models.checkpoint import ORGANISM, Checkpoint, locate
from mechplan.engine.models.devices import checked_dtype, choose_device, count_weights, default_dtype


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
    def read(cls, name: str, device: str | None = None, dtype: str | None = None, revision: str | None = None) -> Size:
        """The size that `load` would give. No organism is trained."""
        place = choose_device(None if device == "auto" else device)
        asked = None if dtype is None else checked_dtype(dtype, place)
        config = _organism_config(name) if name.startswith(ORGANISM) else Checkpoint.named(name, revision).config
        weights = count_weights(config)
        if weights is None:
            raise InputError(f'"{name}" is a {config.model_type} model, which writes no text. Use a causal one.')
        kind = asked or default_dtype(config, place)
        text = config.get_text_config()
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
