"""A model without its weights. A `Run` on it can tokenise prompts and check their lengths, and can't compute."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

from mechplan.core.errors import InputError
from mechplan.core.selection import checked_layers
from mechplan.engine.models import booting, context
from mechplan.engine.models.adapter import Adapter
from mechplan.engine.models.failures import explained

_WITHOUT_HEADS = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")


class Outline:
    """`cfg` is TransformerLens's configuration, and `config` Hugging Face's, if there is one."""

    def __init__(self, cfg: Any, config: Any, tokenizer: Any):
        self.cfg = cfg
        self.original_model = SimpleNamespace(config=config)
        self.blocks = [None] * cfg.n_layers
        self.tokenizer = booting.as_bridged(tokenizer, cfg)
        self._text = None if config is None else config.get_text_config()

    @classmethod
    def of(cls, name: str, config: Any, tokenizer: Any) -> Outline:
        with explained(name):
            check_causal(name, config)
            return cls(booting.settings_of(config), config, tokenizer)

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def context(self) -> int:
        return context.context_length(self)

    @property
    def attention_layers(self) -> list[int]:
        """All that the configuration doesn't rule out."""
        kinds = getattr(self._text, "layer_types", None) or getattr(self._text, "layers_block_type", None) or ()
        without = {layer for layer, kind in enumerate(kinds) if kind in _WITHOUT_HEADS}
        return [layer for layer in range(self.layers) if layer not in without]

    def heads_in(self, layer: int) -> int:
        each = getattr(self._text, "num_attention_heads_per_layer", None)
        return int(each[layer] if each else self.cfg.n_heads)

    def check_layers(self, layers: Iterable[int] | None, flag: str) -> None:
        checked_layers(layers or None, self.layers, flag)

    def check_heads(self, heads: Sequence[tuple[int, int]] | None, layers: Sequence[int] | None) -> None:
        """The values of --heads and --head-layers."""
        self.check_layers([layer for layer, _ in heads or ()], "--heads")
        self.check_layers(layers, "--head-layers")
        for layer, head in heads or ():
            self._check_attention([layer], "--heads")
            if head >= self.heads_in(layer):
                raise InputError(
                    f"--heads: there is no head {layer}.{head}. That layer has {self.heads_in(layer)} heads. "
                    "Count from 0."
                )
        if layers:
            self._check_attention(layers, "--head-layers")

    def _check_attention(self, layers: Sequence[int], flag: str) -> None:
        if not set(layers) & set(self.attention_layers):
            raise InputError(
                f"{flag}: layer {layers[0]} has no attention heads. These layers do: {self.attention_layers}."
            )


class OutlineAdapter(Adapter):
    def forward_with(self, *_: Any) -> NoReturn:  # type: ignore[override]
        raise TypeError("An outline has no weights.")

    def unembedding(self) -> NoReturn:
        raise TypeError("An outline has no weights.")


def check_causal(name: str, config: Any) -> None:
    from transformer_lens.utilities.architectures import classify_model_config
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    text = config.get_text_config()
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(text, "is_decoder", False)
    if is_encoder or classify_model_config(config) not in ("causal_lm", "multimodal"):
        raise InputError(
            f'"{name}" is not a causal language model: this {config.model_type} model does not predict each token '
            "from those before it. Use one that does, such as GPT-2 or Llama."
        )
