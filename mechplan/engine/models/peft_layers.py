"""PEFT's adapters: finding their layers, merging them, and reading one from its files."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechplan.core.errors import InputError
from mechplan.engine.models.checkpoint import Checkpoint
from mechplan.engine.models.precision import measured

_LAYERS = {"BaseTunerLayer", "AuxiliaryTrainingWrapper"}


def tuned_layers(model: nn.Module, prefix: str = "") -> dict[str, Any]:
    """The outermost modules that PEFT has put in, by name."""
    found = {}
    for name, child in model.named_children():
        if _LAYERS & {kind.__name__ for kind in type(child).__mro__}:
            found[prefix + name] = child
        else:
            found |= tuned_layers(child, f"{prefix}{name}.")
    return found


def unwrapped(model: Any) -> Any:
    """The Hugging Face model inside a PEFT model, with the adapter's layers in it."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        return model
    for config in model.peft_config.values():
        check_kind(config.to_dict())
    return model.base_model.model


def check_kind(settings: dict[str, Any]) -> None:
    """Some adapters work in PEFT's own forward pass, which a bridge doesn't run."""
    kind = getattr(settings.get("peft_type"), "value", settings.get("peft_type"))
    if settings.get("num_virtual_tokens") or settings.get("alora_invocation_tokens") or kind in ("XLORA", "POLY"):
        raise InputError(
            f"This adapter ({kind}) adds tokens or depends on the prompt, and TransformerLens would run the model "
            "without it. Use one that only changes layers, such as a plain LoRA."
        )


def merge(model: nn.Module) -> None:
    """Put each adapter layer's effect into the layer under it, and take it out. The model must be our own."""
    for name, layer in tuned_layers(model).items():
        is_on = not layer.disable_adapters and bool(layer.active_adapters)
        if hasattr(layer, "original_module"):  # a whole module that was trained
            plain = layer.unload_and_optionally_merge_module(True, False, None) if is_on else layer.original_module
        else:
            if is_on and not layer.merged:
                _untie(layer.get_base_layer())
                layer.merge()
            plain = layer.get_base_layer()  # only now, since some adapters merge by swapping it
        model.set_submodule(name, plain)


def _untie(layer: nn.Module) -> None:
    """An adapter on the unembedding must not reach the embedding that shares its weight."""
    if type(weight := getattr(layer, "weight", None)) is nn.Parameter:
        layer.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)


def require_peft(checkpoint: Checkpoint) -> Any:
    check_kind(checkpoint.adapter or {})
    try:
        import peft
    except ImportError:
        raise InputError(
            f'"{checkpoint.source}" is a PEFT adapter, and the package "peft" is not installed. Run: pip install peft'
        ) from None
    return peft


def with_adapter(checkpoint: Checkpoint, tokenizer: Any, model_class: Any, **options: Any) -> Any:
    """The base model, with the adapter merged into it. `options` go to `from_pretrained`."""
    peft = require_peft(checkpoint)
    base = checkpoint.base
    model = model_class.from_pretrained(base.source, revision=base.revision, attn_implementation="eager", **options)
    if tokenizer is not None and len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)  # the adapter's files hold the new rows
    if not tuned_layers(model):  # transformers applies an adapter that lies in the model's own folder
        with warnings.catch_warnings():
            # PEFT would go on, with those layers left as the base's.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            peft.PeftModel.from_pretrained(model, checkpoint.source, revision=checkpoint.revision, torch_device="cpu")
    before = _some_logits(model)
    merge(model)
    if (_some_logits(model) - before).std() > measured(model.dtype, model.device).tolerance * before.std():
        raise InputError(
            f'"{checkpoint.source}": merging this adapter changes the model\'s logits. '
            "Load it with PEFT, and give mp.load the model."
        )
    return model


@torch.no_grad()
def _some_logits(model: Any) -> Float[Tensor, "pos vocab"]:
    return model.eval()(torch.arange(1, 4, device=model.device)[None]).logits[0].float()
