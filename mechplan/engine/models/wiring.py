"""How a model's heads and MLPs meet the residual stream: their norms and weights, for either model class."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from mechplan.core.edges import EdgeGraph
from mechplan.core.errors import InputError
from mechplan.core.sites import Site, head, mlp_in, resid
from mechplan.engine.models.bridge import why_not_plain
from mechplan.engine.models.norms import Norm
from mechplan.engine.models.parts import Scales, Unsplittable, measured_scales
from mechplan.engine.models.turns import wrapped
from mechplan.engine.session import Session

Spot = tuple[str, int]  # a kind from the two tables below, and a layer
Watcher = Callable[[Tensor], Tensor | None]
Watchers = Mapping[Spot, Watcher]

_HOOKS = {
    "resid": "hook_resid_pre",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "z": "attn.hook_z",
    "mlp_out": "hook_mlp_out",
}
# The inputs of these norms, for which only a bridge has hook points.
_NORMS = {"summed": "ln1_post", "mlp": "ln2", "logits": "ln_final"}


class Wiring:
    """All that attribution and edges need to know of a model's insides."""

    def __init__(self, session: Session):
        self.session, self.adapter = session, session.adapter
        self.has_mlps = "blocks.0.hook_mlp_out" in session.survey.points
        self._norms: dict[tuple[str, int], Norm] = {}
        if any(weight.is_meta for weight in self.adapter.model.parameters()):
            raise Unsplittable("some of its weights are offloaded")
        if session.survey.unembedding.problem:
            raise Unsplittable(session.survey.unembedding.problem)
        if any(
            session.point(resid(layer)).shape != (self.adapter.cfg.d_model,) for layer in range(self.adapter.layers)
        ):
            raise Unsplittable("it has several streams")
        for layer in session.survey.attention_layers:
            if session.point(head(layer, 0)).shape[0] != self.adapter.heads:
                raise Unsplittable("its layers differ in their numbers of heads")

    def graph(self) -> EdgeGraph:
        adapter, with_heads = self.adapter, self.session.survey.attention_layers
        if without := sorted(set(range(adapter.layers)) - set(with_heads)):
            raise InputError(
                f"Edges need ordinary attention in every layer, and layer {without[0]} of this model has no heads. "
                "Use patch_paths or attribute_heads."
            )
        self.check_parts()
        counts = {len(self.reading(letter, layer)) for layer in range(adapter.layers) for letter in "kv"}
        if len(counts) > 1:
            raise Unsplittable("its layers differ in their numbers of keys and values")
        parallel = bool(getattr(adapter.cfg, "parallel_attn_mlp", False))
        return EdgeGraph(adapter.layers, adapter.heads, counts.pop(), self.has_mlps, parallel)

    def norm(self, name: str, layer: int = -1) -> Norm:
        """A block's "ln1" or "ln1_post", or "ln_final"."""
        if (name, layer) not in self._norms:
            module = self._module(name, layer)
            beside = None if module is None else next(module.parameters(), None)
            device = (next(self.adapter.blocks[layer].parameters()) if beside is None else beside).device
            like = torch.empty(self.adapter.cfg.d_model, dtype=self.adapter.dtype, device=device)
            self._norms[name, layer] = Norm.of(module, like, self.adapter.cfg.eps)
        return self._norms[name, layer]

    def norm_after_attention(self, layer: int) -> Norm | None:
        return self.norm("ln1_post", layer) if self._module("ln1_post", layer) is not None else None

    def _module(self, name: str, layer: int) -> Any:
        owner = self.adapter.model if name == "ln_final" else self.adapter.blocks[layer]
        return owner._modules.get(name)

    def reading(self, letter: str, layer: int) -> Float[Tensor, "head width inner"]:
        """The weights that make queries ("q"), keys or values from the normed residual."""
        attention = self.adapter.blocks[layer].attn
        point = self.session.survey.points.get(f"blocks.{layer}.attn.hook_{letter}")
        if not hasattr(attention, "original_component"):
            assert point is not None
            weights = getattr(attention, f"W_{letter.upper()}").detach()
            return weights[:: len(weights) // point.shape[0]]  # a group's weights are repeated for each of its heads
        weights = _matrix(attention, letter).detach()
        whole = point is not None and len(point.shape) == 2 and point.name not in self.session.survey.miscut
        if point is None or not whole or weights.shape != (self.adapter.cfg.d_model, point.size(None, 0)):
            raise Unsplittable(f'its "{letter}" projection does not lead straight from the stream to the heads')
        return rearrange(weights, "width (head inner) -> head width inner", head=point.shape[0])

    def writing(self, layer: int) -> tuple[Float[Tensor, "head inner width"], Float[Tensor, "width"]]:
        """The weights and the bias that turn heads' outputs into the attention output, before `scales`."""
        attention = self.adapter.blocks[layer].attn
        if not hasattr(attention, "original_component"):
            return attention.W_O.detach(), attention.b_O.detach()
        weights = _matrix(attention, "o").detach()
        bias = attention.o.original_component.bias
        bias = weights.new_zeros(weights.shape[1]) if bias is None else bias.detach()
        return rearrange(weights, "(head inner) width -> head inner width", head=self.adapter.heads), bias

    def check_parts(self) -> Scales:
        """Refuses a model whose blocks do more than add their heads' and MLPs' outputs."""
        return self.session.once("scales", partial(measured_scales, self))

    @cached_property
    def scales(self) -> Scales:
        return self.check_parts()

    def written(self, layer: int, z: Float[Tensor, "... head inner"]) -> Float[Tensor, "... head width"]:
        """Each head's term in the attention output, before any norm after attention."""
        weights, _ = self.writing(layer)
        terms = einsum(z.to(weights), weights, "... head inner, head inner width -> ... head width").float()
        return terms if (scale := self.scales.attention[layer]) == 1 else terms * scale

    def written_bias(self, layer: int) -> Float[Tensor, "width"]:
        return self.writing(layer)[1].float() * self.scales.attention[layer]

    @contextmanager
    def watching(self, watchers: Watchers) -> Iterator[None]:
        """Call each function on the activation at its spot. What it returns, if anything, replaces that."""
        with ExitStack() as stack:
            # In this order, since an MLP that shares a norm takes the stream as the other watchers leave it.
            for (kind, layer), fn in sorted(watchers.items(), key=lambda item: item[0][0] in _NORMS):
                if kind in _NORMS:
                    stack.enter_context(self._before_norm(_NORMS[kind], layer, fn))
                else:
                    stack.enter_context(self._at(f"blocks.{layer}.{_HOOKS[kind]}", fn))
            yield

    def _at(self, name: str, fn: Watcher) -> AbstractContextManager[None]:
        if name not in self.session.survey.points:
            raise Unsplittable(f'it has no hook point "{name}"')
        self.session.editable(Site(name))
        return self.adapter.hooked([(name, partial(_as_hook, fn))])

    def _before_norm(self, norm: str, layer: int, fn: Watcher) -> AbstractContextManager[None]:
        name = f"{norm}.hook_in" if norm == "ln_final" else f"blocks.{layer}.{norm}.hook_in"
        if name in self.session.survey.points:
            return self._at(name, fn)
        if (module := self._module(norm, layer)) is not None:
            return wrapped(module, partial(_before, fn))
        if norm != "ln2":
            raise Unsplittable(f'it has no norm "{norm}"')
        parallel = getattr(self.adapter.cfg, "parallel_attn_mlp", False)
        return self._before_shared_norm(layer, fn) if parallel else self._at(mlp_in(layer).hook, fn)

    @contextmanager
    def _before_shared_norm(self, layer: int, fn: Watcher) -> Iterator[None]:
        """The MLP shares the attention's norm, so we norm its own copy of the stream."""
        streams: list[Tensor] = []
        own = partial(_own_copy, streams, fn, self.norm("ln1", layer))
        with self._at(resid(layer).hook, streams.append), self._at(mlp_in(layer).hook, own):
            yield


def _matrix(attention: Any, name: str) -> Float[Tensor, "input output"]:
    linear = getattr(attention._modules.get(name), "original_component", None)
    if linear is None:
        raise Unsplittable(f'its attention has no "{name}" projection')
    if problem := why_not_plain(linear):
        raise Unsplittable(f'its "{name}" projection {problem}')
    return linear.weight if type(linear).__name__ == "Conv1D" else linear.weight.T


def _as_hook(fn: Watcher, activation: Tensor, hook: Any) -> Tensor | None:
    new = fn(activation)
    return None if new is None else new.to(activation)


def _before(fn: Watcher, forward: Callable[..., Any], x: Tensor, *rest: Any, **more: Any) -> Any:
    new = fn(x)
    return forward(x if new is None else new.to(x), *rest, **more)


def _own_copy(streams: list[Tensor], fn: Watcher, norm: Norm, _: Tensor) -> Tensor | None:
    new = fn(streams.pop())
    return None if new is None else norm(new)
