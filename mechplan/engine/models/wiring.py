"""How a model's heads and MLPs meet the residual stream: their norms and weights, for either model class."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.edges import EdgeGraph
from mechplan.core.errors import InputError
from mechplan.engine.models.adapter import wrapped
from mechplan.engine.session import Session

Stream = Float[Tensor, "... width"]
Spot = tuple[str, int]  # a kind from the two tables below, and a layer
Watchers = Mapping[Spot, Callable[[Tensor], Tensor | None]]

_HOOKS = {
    "resid": "hook_resid_pre",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "z": "attn.hook_z",
    "mlp_out": "hook_mlp_out",
}
# The inputs of these norms, for which the two model classes have no hook point in common.
_NORMS = {"summed": "ln1_post", "mlp": "ln2", "logits": "ln_final"}


@dataclass(frozen=True)
class Norm:
    """A layer norm or an RMS norm, in float32."""

    gain: Float[Tensor, "width"]
    bias: Float[Tensor, "width"]
    centres: bool
    eps: float

    @classmethod
    def of(cls, module: Any, like: Tensor, eps: float) -> Norm:
        """Found from what the module does to three vectors, so that no convention for its weights matters."""
        signs = torch.where(torch.arange(like.shape[-1], device=like.device) % 2 == 0, 64.0, -64.0)
        with torch.no_grad():
            bias, flat, varied = module.forward(torch.stack([0 * signs, signs.abs(), signs]).to(like)[None])[0].float()
        inner = getattr(module, "original_component", module)
        eps = float(getattr(inner, "eps", None) or getattr(inner, "variance_epsilon", None) or eps)
        bare = cls(torch.ones_like(bias), bias, bool((flat - bias).norm() < (varied - bias).norm() / 2), eps)
        return cls((varied - bias) / bare.unit(signs.to(bias)), bias, bare.centres, eps)

    def centred(self, x: Stream) -> Stream:
        x = x.to(self.gain)
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def scale(self, x: Stream) -> Float[Tensor, "... 1"]:
        return (self.centred(x).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def unit(self, x: Stream) -> Stream:
        """The output before the gain and the bias."""
        normalise = torch.nn.functional.layer_norm if self.centres else torch.nn.functional.rms_norm
        return normalise(x.to(self.gain), x.shape[-1:], eps=self.eps)

    def slope(self, x: Stream, change: Stream) -> Stream:
        """The Jacobian of `unit` at x, which is symmetric, times a vector."""
        unit, change = self.unit(x), self.centred(change)
        return (change - unit * (unit * change).mean(-1, keepdim=True)) / self.scale(x)

    def held(self, x: Stream, direction: Stream) -> Stream:
        """The input direction that gives this output direction, with the scale held at its value for x."""
        return self.centred(direction.to(self.gain) * self.gain) / self.scale(x)


class Wiring:
    """All that attribution and edges need to know of a model's insides."""

    def __init__(self, session: Session):
        self.session, self.adapter = session, session.adapter
        self.has_mlps = "blocks.0.hook_mlp_out" in session.survey.points
        self._norms: dict[tuple[str, int], Norm] = {}
        if any(weight.is_meta for weight in self.adapter.model.parameters()):
            raise unsupported("some of its weights are offloaded")

    def graph(self) -> EdgeGraph:
        adapter, with_heads = self.adapter, self.session.survey.attention_layers
        if without := sorted(set(range(adapter.layers)) - set(with_heads)):
            raise InputError(
                f"Edges need ordinary attention in every layer, and layer {without[0]} of this model has no heads. "
                "Use patch_paths or attribute_heads."
            )
        groups = self.session.survey.points["blocks.0.attn.hook_k"].shape[0]
        parallel = bool(getattr(adapter.cfg, "parallel_attn_mlp", False))
        return EdgeGraph(adapter.layers, adapter.heads, groups, self.has_mlps, parallel)

    def norm(self, name: str, layer: int = -1) -> Norm:
        """A block's "ln1" or "ln1_post", or "ln_final"."""
        if (name, layer) not in self._norms:
            module = self._module(name, layer)
            beside = next(module.parameters(), None)
            device = (next(self.adapter.blocks[layer].parameters()) if beside is None else beside).device
            like = torch.empty(self.adapter.cfg.d_model, dtype=self.adapter.dtype, device=device)
            self._norms[name, layer] = Norm.of(module, like, self.adapter.cfg.eps)
        return self._norms[name, layer]

    def norm_after_attention(self, layer: int) -> Norm | None:
        return self.norm("ln1_post", layer) if hasattr(self.adapter.blocks[layer], "ln1_post") else None

    def _module(self, name: str, layer: int) -> Any:
        module = getattr(self.adapter.model if name == "ln_final" else self.adapter.blocks[layer], name, None)
        if module is None:
            raise unsupported(f'it has no norm "{name}"')
        return module

    def reading(self, letter: str, layer: int) -> Float[Tensor, "head width inner"]:
        """The weights that make queries ("q"), keys or values from the normed residual."""
        attention = self.adapter.blocks[layer].attn
        if hasattr(attention, "original_component"):
            return _matrix(attention, letter).detach().unflatten(1, (-1, self.adapter.cfg.d_head)).transpose(0, 1)
        count = self.session.survey.points[f"blocks.{layer}.attn.hook_{letter}"].shape[0]
        weights = getattr(attention, f"W_{letter.upper()}").detach()
        return weights[:: len(weights) // count]  # a group's weights are repeated for each of its heads

    def writing(self, layer: int) -> tuple[Float[Tensor, "head inner width"], Float[Tensor, "width"]]:
        """The weights and the bias that turn heads' outputs into the attention output."""
        attention = self.adapter.blocks[layer].attn
        if not hasattr(attention, "original_component"):
            return attention.W_O.detach(), attention.b_O.detach()
        weights, bias = _matrix(attention, "o").detach(), attention.o.original_component.bias
        bias = weights.new_zeros(weights.shape[1]) if bias is None else bias.detach()
        return weights.unflatten(0, (self.adapter.heads, -1)), bias

    def written(self, layer: int, z: Float[Tensor, "... head inner"]) -> Float[Tensor, "... head width"]:
        """Each head's term in the attention output, before any norm after attention."""
        weights, _ = self.writing(layer)
        return torch.einsum("...hi,hid->...hd", z.to(weights), weights).float()

    @contextmanager
    def watching(self, watchers: Watchers) -> Iterator[None]:
        """Call each function on the activation at its spot. What it returns, if anything, replaces that."""
        with ExitStack() as stack:
            for (kind, layer), fn in watchers.items():
                if kind in _NORMS:
                    stack.enter_context(wrapped(self._module(_NORMS[kind], layer), partial(_before, fn)))
                else:
                    name = f"blocks.{layer}.{_HOOKS[kind]}"
                    if name not in self.session.survey.points:
                        raise unsupported(f'it has no hook point "{name}"')
                    stack.enter_context(self.adapter.hooked([(name, partial(_as_hook, fn))]))
            yield


def unsupported(reason: str) -> InputError:
    return InputError(
        f"This model's residual stream can't be split into its heads' and MLPs' parts: {reason}. "
        "Use patch_heads or patch_paths, which don't split it."
    )


def _matrix(attention: Any, name: str) -> Float[Tensor, "input output"]:
    linear = getattr(getattr(attention, name, None), "original_component", None)
    if getattr(linear, "weight", None) is None:
        raise unsupported(f'its attention has no plain "{name}" projection')
    assert linear is not None
    return linear.weight if type(linear).__name__ == "Conv1D" else linear.weight.T


def _as_hook(fn: Callable[[Tensor], Tensor | None], activation: Tensor, hook: Any) -> Tensor | None:
    new = fn(activation)
    return None if new is None else new.to(activation)


def _before(fn: Callable[[Tensor], Tensor | None], forward: Callable[..., Any], x: Tensor, *rest: Any) -> Any:
    new = fn(x)
    return forward(x if new is None else new.to(x), *rest)
