"""Loading a model, with safe defaults and clear refusals."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib.metadata import version
from os import PathLike
from typing import Any

import torch

from mechplan.core.errors import InputError, brief
from mechplan.engine.models import booting, context, in_memory, patches, peft_layers
from mechplan.engine.models.checkpoint import Checkpoint
from mechplan.engine.models.devices import check_room, checked_dtype, choose_device, default_dtype, main_device
from mechplan.engine.models.failures import explained

_OF_TRANSFORMERLENS = {"TransformerBridge", "HookedTransformer"}
_TESTED_ON_3 = ("gpt2", "gpt_neox", "gpt_oss", "llama", "qwen3", "qwen3_5", "gemma2", "gemma3")


def load(
    name: str | PathLike[str] | torch.nn.Module,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | dict[str, Any] | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    trust_pickle: bool = False,
    n_ctx: int | None = None,
) -> Any:
    """What `mechplan.load` gives, for all but an organism's name."""
    context.check_override(n_ctx)
    _check_tokenizer(tokenizer)
    if device == "auto" and device_map is None:
        device = None
        device_map = "auto"
    if isinstance(name, str | PathLike):
        with patches.weights_only() if trust_pickle else patches.safetensors_only():
            return _by_name(name, device, dtype, device_map, revision, tokenizer, n_ctx)
    _refuse_options("a model in memory", device_map=device_map, revision=revision)
    if _OF_TRANSFORMERLENS & {kind.__name__ for kind in type(name).__mro__}:
        model = _passed_through(name, device, dtype, tokenizer)
    else:
        model = _from_memory(name, device, dtype, tokenizer)
    context.set_context(model.cfg, context.hugging_face_config(model), n_ctx)
    return model


def _check_tokenizer(tokenizer: Any) -> None:
    from transformers import PreTrainedTokenizerBase

    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(
            f"Found {brief(tokenizer)} as the tokenizer. Give one from AutoTokenizer.from_pretrained(name), "
            "or PreTrainedTokenizerFast(tokenizer_object=...)."
        )


def _refuse_options(kind: str, **options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{given[0]} can't be applied to {kind}. Leave it out.")


def _by_name(
    name: str | PathLike[str],
    device: Any,
    dtype: Any,
    device_map: Any,
    revision: str | None,
    tokenizer: Any,
    n_ctx: int | None,
) -> Any:
    from mechplan.engine.models import legacy

    place = choose_device(device) if device_map is None else main_device(device_map)
    asked = None if dtype is None else checked_dtype(dtype, place)
    checkpoint = Checkpoint.named(name, revision)
    if legacy.is_legacy(checkpoint.source):
        _refuse_options(f'"{name}"', device_map=device_map, revision=revision)
        with explained(checkpoint.source):
            model = legacy.boot(checkpoint.source, tokenizer, place, asked or torch.float32)
        context.set_context(model.cfg, None, n_ctx)
    else:
        kind = asked or default_dtype(checkpoint.config, place)
        check_room(checkpoint.config, kind, place, device_map)
        if n_ctx is not None:  # refused before the weights load
            context.set_context(booting.settings(checkpoint), checkpoint.config, n_ctx)
        model = _booted(checkpoint, checkpoint.tokenizer if tokenizer is None else tokenizer, kind, place, device_map)
        context.set_context(model.cfg, checkpoint.config, n_ctx)
        model.cfg.mechplan_revision = checkpoint.commit
    model.cfg.mechplan_name = os.fspath(name)
    model.cfg.mechplan_revision_name = revision
    return model


def _booted(checkpoint: Checkpoint, tokenizer: Any, dtype: torch.dtype, place: torch.device, device_map: Any) -> Any:
    from transformer_lens.model_bridge.sources.transformers import get_hf_model_class_for_architecture

    source = checkpoint.source
    with explained(source, checkpoint.revision), patches.whole_checkpoints():
        if checkpoint.adapter is None and _is_bridged_faithfully(checkpoint.config):
            where = {"device": place} if device_map is None else {"device_map": device_map}
            return booting.boot(source, tokenizer, dtype=dtype, revision=checkpoint.revision, **where)
        kind = get_hf_model_class_for_architecture(booting.architecture(checkpoint.config))
        options = {"dtype": dtype, "device_map": device_map}
        if checkpoint.adapter is None:
            model = kind.from_pretrained(source, revision=checkpoint.revision, attn_implementation="eager", **options)
        else:
            model = peft_layers.with_adapter(checkpoint, tokenizer, kind, **options)
        model = model.to(place) if device_map is None else model
        if _is_bridged_faithfully(checkpoint.config):
            return booting.boot_model(model, source, tokenizer)
        return in_memory.bridged(model, source, tokenizer, None, None)  # which compares their logits


def _is_bridged_faithfully(config: Any) -> bool:
    """TransformerLens 3.9 changes what some families compute, such as Cohere."""
    return not version("transformer-lens").startswith("3.") or config.model_type.removesuffix("_text") in _TESTED_ON_3


def _from_memory(given: Any, device: Any, dtype: Any, tokenizer: Any) -> Any:
    model = in_memory.language_model(given)
    place = None if device is None else choose_device(device)
    kind = None if dtype is None else checked_dtype(dtype, place or model.device)
    name = model.name_or_path or type(model).__name__
    name += " with an adapter" * bool(peft_layers.tuned_layers(model))
    with explained(name), in_memory.modes_kept(model):
        return in_memory.bridged(model, name, _own_tokenizer(model) if tokenizer is None else tokenizer, place, kind)


def _own_tokenizer(model: Any) -> Any:
    """The one that lies where the model came from, if any."""
    with suppress(InputError):
        if model.name_or_path:
            return Checkpoint(model.name_or_path, getattr(model.config, "_commit_hash", None)).tokenizer
    return None


def _passed_through(model: Any, device: Any, dtype: Any, tokenizer: Any) -> Any:
    weight = next(model.parameters())
    has = {
        "device": device is None or torch.empty(0, device=choose_device(device)).device == weight.device,
        "dtype": dtype is None or checked_dtype(dtype, weight.device) == weight.dtype,
        "tokenizer": tokenizer is None or _same_words(tokenizer, model.tokenizer),
    }
    if lacking := [option for option, holds in has.items() if not holds]:
        raise InputError(
            f"This is already a TransformerLens model, which is used as it is, and it has another {lacking[0]}. "
            f"Leave the {lacking[0]} out, or make the model with it."
        )
    return model


def _same_words(ours: Any, theirs: Any) -> bool:
    return theirs is not None and ours.get_vocab().items() <= theirs.get_vocab().items()
