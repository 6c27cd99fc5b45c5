"""TransformerLens's own small models, such as "gelu-2l", which are not in Hugging Face's format."""

from __future__ import annotations

from typing import Any

import torch
import transformer_lens
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.supported_models import OFFICIAL_MODEL_NAMES

_OWNERS = ("NeelNanda/", "ArthurConmy/", "Baidicoot/")
_HAS_BRIDGE = hasattr(TransformerBridge, "boot_tl_legacy")  # from TransformerLens 4


def is_legacy(source: str) -> bool:
    return source.startswith(_OWNERS) and source in OFFICIAL_MODEL_NAMES


def settings(source: str) -> Any:
    """Its TransformerLens configuration."""
    if _HAS_BRIDGE:
        from transformer_lens.model_bridge.sources.tl_legacy import derive_tl_legacy_config

        return derive_tl_legacy_config(source)
    return transformer_lens.loading_from_pretrained.get_pretrained_model_config(source)


def boot(source: str, tokenizer: Any, device: torch.device, dtype: torch.dtype) -> Any:
    how = TransformerBridge.boot_tl_legacy if _HAS_BRIDGE else _hooked
    return how(source, tokenizer=tokenizer, device=device, dtype=dtype).eval()


def _hooked(source: str, **options: Any) -> Any:
    return transformer_lens.HookedTransformer.from_pretrained_no_processing(source, **options)
