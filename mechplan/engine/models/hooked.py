"""The adapter for `HookedTransformer` (TransformerLens 3)."""

from collections.abc import Sequence

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechplan.engine.models.adapter import Adapter, Past


class HookedAdapter(Adapter):
    stand_ins = {"mlp.out.hook_in": "mlp.hook_post", "mlp.hook_in": "ln2.hook_normalized"}

    def unembedding(self) -> tuple[Float[Tensor, "vocab width"], Float[Tensor, "vocab"] | None]:
        return self.model.unembed.W_U.T, self.model.unembed.b_U

    def forward_with(
        self, tokens: Int[Tensor, "row pos"], mask: Bool[Tensor, "row column"], past: Past, active: Sequence[int]
    ) -> None:
        shape = (len(tokens), past.width, self.kv_heads, self.cfg.d_head)
        cache = _Cache(past, mask.long(), shape)
        self.model(tokens, attention_mask=mask[:, past.width :].long(), past_kv_cache=cache)


class _Cache:
    """A `Past` in the shape of TransformerLens's key/value cache."""

    def __init__(self, past: Past, mask: Int[Tensor, "row column"], shape: tuple[int, ...]):
        self.past, self.mask, self.shape = past, mask, shape

    def append_attention_mask(self, _: Tensor) -> Int[Tensor, "row column"]:
        return self.mask

    def __getitem__(self, layer: int) -> "_Entry":
        return _Entry(self.past, layer, self.shape)


class _Entry:
    def __init__(self, past: Past, layer: int, shape: tuple[int, ...]):
        self.past = past
        self.layer = layer
        self.past_keys = torch.empty(shape, device="meta")  # only its shape is read

    def append(self, keys: Float[Tensor, "row pos head width"], values: Tensor) -> list[Tensor]:
        new = [rearrange(x, "row pos head width -> row head pos width") for x in (keys, values)]
        return [rearrange(x, "row head pos width -> row pos head width") for x in self.past.extend(self.layer, *new)]
