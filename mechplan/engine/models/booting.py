"""Making a `TransformerBridge`, with the tokenizer that was given and no other."""

from __future__ import annotations

import copy
from typing import Any

import torch

from mechplan.engine.models import patches
from mechplan.engine.models.checkpoint import Checkpoint
from mechplan.engine.models.failures import explained


def boot(name: str, tokenizer: Any, **options: Any) -> Any:
    """`options` go to `boot_transformers`."""
    from transformer_lens.model_bridge import TransformerBridge

    given = _stand_in() if tokenizer is None else tokenizer
    with patches.text_only():
        bridge = TransformerBridge.boot_transformers(name, tokenizer=own_copy(given), **options)
    if tokenizer is None:
        bridge.tokenizer = None
    elif lacks_first_token(tokenizer):
        bridge.cfg.default_prepend_bos = False
    return bridge.eval()


def boot_model(model: Any, name: str, tokenizer: Any) -> Any:
    """Bridge a Hugging Face model where it lies. It is changed in place, so it must be our own."""
    model.set_attn_implementation("eager")  # the other kinds hide their patterns
    # Its configuration may name no class, or the one that its checkpoint was saved from.
    model.config.architectures = [kind.__name__ for kind in type(model).__mro__]
    model.config.architectures = [architecture(model.config)]
    is_placed = is_quantised(model) or getattr(model, "hf_device_map", None)
    return boot(name, tokenizer, hf_model=model, dtype=model.dtype, device=None if is_placed else model.device)


def is_quantised(model: Any) -> bool:
    return getattr(model.config, "quantization_config", None) is not None


def own_copy(tokenizer: Any) -> Any:
    """TransformerLens changes a tokenizer. Unless told this, it also reads it again, and loses what was added to it."""
    copied = copy.deepcopy(tokenizer)
    copied.init_kwargs = {"name_or_path": "", **copied.init_kwargs, "add_bos_token": True}
    for name in ("bos_token", "eos_token", "pad_token"):  # so that one which TransformerLens adds can be told apart
        copied.init_kwargs[name] = getattr(copied, name)
    return copied


def as_bridged(tokenizer: Any, cfg: Any) -> Any:
    """The tokenizer that `boot` would give a model. `cfg` comes to say whether text gets a first token."""
    from transformer_lens.model_bridge.sources.transformers import setup_tokenizer

    if tokenizer is None:
        return None
    if lacks_first_token(tokenizer):
        cfg.default_prepend_bos = False
    return setup_tokenizer(own_copy(tokenizer))


def lacks_first_token(tokenizer: Any) -> bool:
    """TransformerLens starts text with the first token, or else the last, or else one that it makes up."""
    return tokenizer.bos_token is None and tokenizer.eos_token is None and "<|endoftext|>" not in tokenizer.get_vocab()


def _stand_in() -> Any:
    """Given no tokenizer, TransformerLens would look for one."""
    from transformers import GPT2Tokenizer

    return GPT2Tokenizer()


def architecture(config: Any) -> str:
    """TransformerLens's name for a Hugging Face configuration's kind of model."""
    from transformer_lens.model_bridge.sources.transformers import determine_architecture_from_hf_config

    return str(determine_architecture_from_hf_config(config))


def settings(checkpoint: Checkpoint) -> Any:
    with explained(checkpoint.source, checkpoint.revision):
        return settings_of(checkpoint.config)


def settings_of(config: Any) -> Any:
    """The TransformerLens configuration that a bridge would have."""
    from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    if not config.architectures and config.model_type in CLASSES:  # it is named when a model is saved
        config = copy.copy(config)
        config.architectures = [CLASSES[config.model_type]]
    general = build_bridge_config_from_hf(config, architecture(config), config.name_or_path, torch.float32)
    return ArchitectureAdapterFactory.select_architecture_adapter(general).cfg
