"""What the engine needs from a model. A subclass for each TransformerLens class supplies the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from mechplan.core.encoder import Encoder
from mechplan.core.errors import InputError, brief
from mechplan.core.sites import FINAL
from mechplan.core.store.fingerprint import weights_digest
from mechplan.engine.models.context import context_length

WIDENED_BYTES = 2**27

Hook = tuple[str, Callable[..., Any]]


class Past(Protocol):
    """What a batch of rows attends to: `width` columns of keys and values, and any recurrent layers' states."""

    width: int
    recurrent: dict[int, list[Tensor]]

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> list[Tensor]: ...

    def recurrent_before(self, layer: int, rows: int) -> list[Tensor] | None: ...


class Adapter(ABC):
    """Holds all that touches TransformerLens's or Hugging Face's internals."""

    def __init__(self, model: Any):
        self.model, self.cfg = model, model.cfg
        self.blocks = list(model.blocks)
        self.layers, self.heads = len(self.blocks), int(self.cfg.n_heads)
        self.context = context_length(model)
        self.kv_heads = int(getattr(self.cfg, "n_key_value_heads", None) or self.heads)
        self.encoder = Encoder(model.tokenizer, bool(self.cfg.default_prepend_bos))

    @abstractmethod
    def forward_with(
        self, tokens: Int[Tensor, "row pos"], mask: Bool[Tensor, "row column"], past: Past, active: Sequence[int]
    ) -> None:
        """Run new tokens after a past. `active` counts the rows that run in each layer."""

    @abstractmethod
    def unembedding(self) -> tuple[Float[Tensor, "vocab width"], Float[Tensor, "vocab"] | None]: ...

    def projections(self, layer: int, names: str) -> list[nn.Module]:
        """A layer's attention projections, named from "qkvo", where they are plain linear modules."""
        return []

    @property
    def recurrent_layers(self) -> frozenset[int]:
        """Layers whose state can be continued but not cut back."""
        return frozenset()

    @property
    def depends_on_length(self) -> bool:
        """Whether early positions change with the length of the text, as under dynamic rotary scaling."""
        return False

    @property
    def revision(self) -> str | None:
        return None

    @cached_property
    def points(self) -> dict[str, Any]:
        """Hook points by name, aliases included."""
        return dict(self.model.hook_dict)

    @cached_property
    def modules(self) -> list[nn.Module]:
        return list(self.model.modules())

    @property
    def device(self) -> torch.device:
        """Where tokens go in."""
        weight = next(self.model.embed.parameters())
        return torch.device("cpu") if weight.is_meta else weight.device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.embed.parameters()).dtype

    @property
    def vocab(self) -> int:
        return int(self.cfg.d_vocab)

    def end_tokens(self) -> frozenset[int]:
        """The tokens that end generated text."""
        end = getattr(self.model.tokenizer, "eos_token_id", None)
        return frozenset([] if end is None else [end])

    def identity(self) -> list[Any]:
        """What decides the model's outputs: its weights, and any hooks that a user has attached."""
        hooks = {
            name: [one.user_hook for one in point.fwd_hooks] for name, point in self.points.items() if point.fwd_hooks
        }
        return [self.layers, str(self.dtype), weights_digest(self.model), hooks]

    def signature(self) -> list[float]:
        """A few weights from the embedding and from the last block. Rounding moves them by under 1%."""
        weights = [next(self.model.embed.parameters()), max(self.blocks[-1].parameters(), key=Tensor.numel)]
        flats = [weight.detach().flatten() for weight in weights if not weight.is_meta]
        return [self.layers, *(x for flat in flats for x in flat[:: len(flat) // 31 | 1].float().tolist())]

    def describe(self) -> dict[str, Any]:
        asked = getattr(self.cfg, "mechplan_revision_name", None)
        return {
            "model": getattr(self.cfg, "mechplan_name", None) or self.cfg.model_name,
            "revision": self.revision,
            **({} if asked in (None, self.revision) else {"revision_name": asked}),
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": str(self.device),
        }

    def logits(self, tokens: Int[Tensor, "row pos"]) -> Float[Tensor, "row pos vocab"]:
        """A whole, ordinary forward pass, but that it unembeds in float32. Every token is real, whatever its id."""
        tokens = tokens.to(self.device)
        with self._unembedding_in_float32():
            return self.model(tokens, attention_mask=torch.ones_like(tokens))

    @contextmanager
    def _unembedding_in_float32(self) -> Iterator[None]:
        """Half precision would round a logit of 100 to the nearest half. The model's own cap or scale follows."""
        before, after = self.points.get(FINAL), self.points.get("unembed.hook_out")
        if self.dtype.itemsize >= 4 or before is None or after is None or self.unembedding()[0].is_meta:
            yield
            return
        states: list[Tensor] = []
        with (
            before.register_forward_hook(lambda _, __, state: states.append(state)),
            after.register_forward_hook(lambda *_: self._linear(states.pop(), None, WIDENED_BYTES), prepend=True),
        ):
            yield

    def unembed(
        self, state: Float[Tensor, "*row width"], tokens: Any = None, most_bytes: float = WIDENED_BYTES
    ) -> Float[Tensor, "*row token"]:
        """Logits in float32 from the state after the final norm, for some tokens or for all."""
        logits = self._linear(state, tokens, min(most_bytes, WIDENED_BYTES))
        cap = getattr(self.cfg, "output_logits_soft_cap", None) or 0
        return cap * torch.tanh(logits / cap) if cap > 0 else logits

    def _linear(self, state: Float[Tensor, "*row width"], tokens: Any, most_bytes: float) -> Tensor:
        """Weights in half precision are widened `most_bytes` at a time."""
        weight, bias = self.unembedding()
        if tokens is not None:
            chosen = torch.as_tensor(tokens).to(weight.device)
            weight, bias = weight[chosen], None if bias is None else bias[chosen]
        if weight.itemsize >= 4:
            return nn.functional.linear(state.to(weight), weight, bias).float()
        state = state.to(weight.device, torch.float32)
        count = max(64, int(most_bytes // (4 * weight.shape[1])))
        logits = torch.cat([nn.functional.linear(state, part.float()) for part in weight.split(count)], dim=-1)
        return logits if bias is None else logits + bias

    def as_tl_hooks(self, hooks: Sequence[Hook]) -> list[Hook]:
        """The hooks as this model class needs them."""
        return list(hooks)

    @contextmanager
    def hooked(self, hooks: Iterable[Hook]) -> Iterator[None]:
        """Attach hooks, then remove those alone."""
        with ExitStack() as stack:
            for name, fn in self.as_tl_hooks(list(hooks)):
                point = self.points[name]
                point.add_hook(fn)
                stack.callback(_detach, point, point.fwd_hooks[-1])
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout and no gradients; each module's mode comes back afterwards."""
        training = [module for module in self.modules if module.training]
        try:
            for module in training:
                vars(module)["training"] = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                vars(module)["training"] = True

    def has_user_hooks(self) -> bool:
        return any(point.fwd_hooks for point in self.points.values())


def _detach(point: Any, handle: Any) -> None:
    handle.hook.remove()
    point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


@contextmanager
def wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, call `wrapper(forward, ...)` in place of a module's forward."""
    # Set in vars(), because a bridge passes attributes on to the module inside it.
    own = vars(module).get("forward")
    vars(module)["forward"] = partial(wrapper, module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def adapt(model: Any) -> Adapter:
    from mechplan.engine.models.bridge import BridgeAdapter
    from mechplan.engine.models.hooked import HookedAdapter
    from mechplan.engine.models.outline import Outline, OutlineAdapter

    classes = {cls.__name__ for cls in type(model).__mro__}
    if "TransformerBridge" in classes:
        return BridgeAdapter(model)
    if "HookedTransformer" in classes:
        return HookedAdapter(model)
    if isinstance(model, Outline):
        return OutlineAdapter(model)
    is_module = isinstance(model, nn.Module)
    found = f"a {type(model).__name__}" if is_module else brief(model)
    fix = "mp.load(model, tokenizer=tokenizer)" if is_module else "mp.load(name)"
    raise InputError(f"The model must be a TransformerBridge or a HookedTransformer: found {found}. {fix} returns one.")
