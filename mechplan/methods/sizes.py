"""A model's outline and size, from its configuration and tokenizer, before any weights are fetched or trained."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from types import ModuleType

import torch

from mechplan import organisms
from mechplan.core.errors import InputError
from mechplan.engine.models import booting, context, legacy
from mechplan.engine.models.checkpoint import ORGANISM, Checkpoint, check_revision
from mechplan.engine.models.devices import checked_dtype, choose_device, count_weights, default_dtype
from mechplan.engine.models.failures import explained
from mechplan.engine.models.outline import Outline, check_causal


def read_outline(name: str, revision: str | None = None, n_ctx: int | None = None) -> Outline:
    """What `load` would give, but for its weights."""
    if name.startswith(ORGANISM):
        check_revision(name, revision)
        outline = Outline.of(name, _recipe(name).config(), _recipe(name).tokenizer())
    elif legacy.is_legacy((checkpoint := Checkpoint.named(name, revision)).source):
        with explained(name):
            cfg = legacy.settings(checkpoint.source)
        outline = Outline(cfg, None, cfg.tokenizer_name and Checkpoint.named(cfg.tokenizer_name).tokenizer)
    else:
        check_causal(name, checkpoint.config)  # before its tokenizer is fetched
        outline = Outline.of(name, checkpoint.config, checkpoint.tokenizer)
    context.set_context(outline.cfg, context.hugging_face_config(outline), n_ctx)
    return outline


def read_placement(device: str | None, dtype: str | None) -> tuple[torch.device, torch.dtype | None]:
    place = choose_device(None if device == "auto" else device)
    return place, None if dtype is None else checked_dtype(dtype, place)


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
        """The size that `load` would give. It needs no tokenizer."""
        place, asked = read_placement(device, dtype)
        check_revision(name, revision)
        config = _recipe(name).config() if name.startswith(ORGANISM) else Checkpoint.named(name, revision).config
        check_causal(name, config)
        weights = count_weights(config)
        if weights is None:
            raise InputError(f'"{name}" is a {config.model_type} model, which writes no text. Use a causal one.')
        kind = asked or default_dtype(config, place)
        with explained(name):
            cfg = booting.settings_of(config)
        token = 2 * cfg.n_layers * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
        sizes = cfg.n_layers, cfg.n_heads, cfg.d_model, cfg.d_vocab
        return cls(*sizes, kind, weights * kind.itemsize, token * kind.itemsize)


def _recipe(name: str) -> ModuleType:
    return importlib.import_module(organisms.recipe_of(name.removeprefix(ORGANISM)))
