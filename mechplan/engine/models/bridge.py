"""The adapter for `TransformerBridge`, which runs a Hugging Face model."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer
from transformers.pytorch_utils import Conv1D

from mechplan.engine.models import patches
from mechplan.engine.models.adapter import Adapter, Hook, Past
from mechplan.engine.models.context import may_rescale


class BridgeAdapter(Adapter):
    stand_ins = {"hook_resid_pre": "hook_in", "hook_resid_post": "hook_out"}
    carries_middles = True

    @cached_property
    def _config(self) -> Any:
        """Hugging Face's. TransformerLens's own toy models have none."""
        config: Any = getattr(self.model.original_model, "config", None)
        return config.get_text_config() if hasattr(config, "get_text_config") else None

    @property
    def settings(self) -> list[Any]:
        return [self.cfg] if self._config is None else [self.cfg, self._config]

    @cached_property
    def modules(self) -> list[nn.Module]:
        found = [*self.model.modules(), *self.model.original_model.modules()]
        return list({id(module): module for module in found}.values())

    @cached_property
    def recurrent_layers(self) -> frozenset[int]:
        kinds = getattr(self._config, "layer_types", None) or ()
        return frozenset(layer for layer, kind in enumerate(kinds) if kind == "linear_attention")

    @property
    def reuse_problem(self) -> str | None:
        if self._config is None:
            return "this model keeps no keys and values for a later pass to go on from"
        if "longrope" in str(getattr(self._config, "rope_parameters", "")) or may_rescale(self.model):
            return "this model's position embeddings depend on the length of the text"
        return None

    @property
    def longest_reused(self) -> float:
        return (getattr(self._config, "attention_chunk_size", None) or math.inf) / 2

    def logits(self, tokens: Int[Tensor, "row pos"]) -> Float[Tensor, "row pos vocab"]:
        with patches.fresh_rotary(self.modules if may_rescale(self.model) else ()):
            return super().logits(tokens)

    @property
    def revision(self) -> str | None:
        loaded = getattr(self.cfg, "mechplan_revision", None)
        return loaded or getattr(getattr(self.model.original_model, "config", None), "_commit_hash", None)

    def end_tokens(self) -> frozenset[int]:
        # A chat model ends its turn with a token that only its generation settings name.
        named = getattr(getattr(self.model.original_model, "generation_config", None), "eos_token_id", None)
        return super().end_tokens() | set([named] if isinstance(named, int) else named or ())

    def unembedding(self) -> tuple[Float[Tensor, "vocab width"], Float[Tensor, "vocab"] | None]:
        linear = self.model.unembed.original_component
        return linear.weight, linear.bias

    def unembedding_problem(self) -> str | None:
        linear: Any = getattr(getattr(self.model, "unembed", None), "original_component", None)
        # PEFT's wrapper of a trained copy gives the weights of whichever is in use.
        problem = why_not_plain(linear.original_module if hasattr(linear, "modules_to_save") else linear)
        return f"its unembedding {problem}" if problem else super().unembedding_problem()

    def projections(self, layer: int, names: str) -> list[nn.Module]:
        present = [name for name in names if f"blocks.{layer}.attn.{name}.hook_in" in self.points]
        found = [getattr(self.blocks[layer].attn, name).original_component for name in present]
        return [module for module in found if why_not_plain(module) is None]

    @cached_property
    def _head_counts(self) -> dict[int, int]:
        """For each `hook_z` of latent attention, which the bridge cuts by a width that is not its heads'."""
        return {
            id(self.points[name]): self.heads
            for layer, block in enumerate(self.blocks)
            if (name := f"blocks.{layer}.attn.hook_z") in self.points
            and getattr(block.attn.original_component, "v_head_dim", None)
        }

    def as_tl_hooks(self, hooks: Sequence[Hook]) -> list[Hook]:
        carries: list[Hook] = []
        named = []
        for name, fn in hooks:
            if name.endswith(".hook_resid_mid"):
                fn, carry = _on_the_residual(fn)
                carries.append((name.replace("resid_mid", "resid_post"), carry))
            elif heads := self._head_counts.get(id(self.points.get(name))):
                fn = partial(_by_head, heads, fn)
            named.append((name, fn))
        return super().as_tl_hooks(carries + named)

    def forward_with(
        self, tokens: Int[Tensor, "row pos"], mask: Bool[Tensor, "row column"], past: Past, active: Sequence[int]
    ) -> None:
        layers = [
            _recurrent(past.recurrent_before(layer, rows)) if layer in self.recurrent_layers else _Layer(past, layer)
            for layer, rows in enumerate(active)
        ]
        positions = (mask.long().cumsum(1) - 1).clamp(min=0)[:, past.width :]
        cache = Cache(layers=layers)
        try:
            self.model(
                tokens, attention_mask=mask.long(), position_ids=positions, past_key_values=cache, use_cache=True
            )
        finally:  # a pass ends by raising, once nothing more is read
            for layer in self.recurrent_layers:
                if layers[layer].has_previous_state[0]:
                    past.recurrent[layer] = [layers[layer].conv_states[0], layers[layer].recurrent_states[0]]


def why_not_plain(linear: Any) -> str | None:
    """Why a projection may do other than multiply by its `weight`."""
    if hasattr(linear, "base_layer"):
        return "has an adapter, such as a LoRA. Merge it, with merge_and_unload(), before loading"
    if not isinstance(linear, nn.Linear | Conv1D):
        return "is not a linear layer"
    weight = linear.weight
    if not isinstance(weight, Tensor) or not weight.is_floating_point() or weight.itemsize < 2 or weight.ndim != 2:
        return "is quantised. Use the original weights"
    return "is offloaded" if weight.is_meta else None


def _by_head(heads: int, fn: Callable[..., Any], z: Tensor, hook: Any) -> Tensor | None:
    joined = rearrange(z, "row pos ... -> row pos (...)")
    new = fn(rearrange(joined, "row pos (head inner) -> row pos head inner", head=heads), hook=hook)
    return None if new is None else new.reshape(z.shape)


class _Layer(DynamicLayer):
    """One layer of a `Past`, as a Hugging Face cache layer that keeps every position."""

    def __init__(self, past: Past, layer: int):
        super().__init__()
        self.past, self.layer = past, layer

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        return tuple(self.past.extend(self.layer, keys, values))

    def get_seq_length(self) -> int:
        return self.past.width


def _recurrent(states: list[Tensor] | None) -> Any:
    layer = LinearAttentionLayer()
    if states is not None:
        layer.update_conv_state(states[0])
        layer.update_recurrent_state(states[1])
    return layer


def _on_the_residual(fn: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The bridge's `hook_resid_mid` is only the MLP's input. Carry a change there to the block's output too."""
    changes: list[Tensor] = []

    def edit(state: Tensor, hook: Any) -> Tensor | None:
        copy = state.clone()
        new = fn(copy, hook=hook)
        new = copy if new is None else new
        changes[:] = [] if torch.equal(new, state) else [new - state]
        return new

    def carry(state: Tensor, hook: Any) -> Tensor | None:
        return state + changes.pop().to(state.device) if changes else None

    return edit, carry
