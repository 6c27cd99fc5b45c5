"""What the engine needs from a model. A subclass for each TransformerLens class supplies the rest."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from mechplan.core.encoder import Encoder
from mechplan.core.errors import InputError, brief
from mechplan.core.sites import FINAL
from mechplan.core.store.identity.networks import given_hooks
from mechplan.engine.models import alterations
from mechplan.engine.models.context import context_length
from mechplan.engine.models.turns import for_this_pass, lock_of

WIDENED_BYTES = 2**27
UNEMBEDDED = "unembed.hook_out"  # before any scale or soft cap
# Their hooks are part of the model.
LIBRARIES = ("transformer_lens.model_bridge.", "transformers.", "accelerate.", "peft.")

Hook = tuple[str, Callable[..., Any]]


class Past(Protocol):
    """What a batch of rows attends to: `width` columns of keys and values, and any recurrent layers' states."""

    width: int
    recurrent: dict[int, list[Tensor]]

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> list[Tensor]: ...

    def recurrent_before(self, layer: int, rows: int) -> list[Tensor] | None: ...


class Adapter(ABC):
    """Holds all that touches TransformerLens's or Hugging Face's internals."""

    stand_ins: Mapping[str, str] = {}  # in a block, the hook point that serves where one of our names is missing
    carries_middles = False  # whether we add an edit at `hook_resid_mid` to the block's output ourselves

    def __init__(self, model: Any):
        self.model, self.cfg = model, model.cfg
        self.blocks = list(model.blocks)
        self.layers, self.heads = len(self.blocks), int(self.cfg.n_heads)
        self.context = context_length(model)
        self.kv_heads = int(getattr(self.cfg, "n_key_value_heads", None) or self.heads)
        self.turn = lock_of(model)  # held while our hooks are on the model, or the user's are looked at
        self.is_tracking = False
        self.encoder = Encoder(model.tokenizer, bool(self.cfg.default_prepend_bos))

    @abstractmethod
    def forward_with(
        self, tokens: Int[Tensor, "row pos"], mask: Bool[Tensor, "row column"], past: Past, active: Sequence[int]
    ) -> None:
        """Run new tokens after a past. `active` counts the rows that run in each layer."""

    @abstractmethod
    def unembedding(self) -> tuple[Float[Tensor, "vocab width"], Float[Tensor, "vocab"] | None]: ...

    def unembedding_problem(self) -> str | None:
        """Why the unembedding may do more than multiply by its weights."""
        return "a hook or a function of yours alters its output" if alterations.alters_output(self) else None

    def projections(self, layer: int, names: str) -> list[nn.Module]:
        """A layer's attention projections, named from "qkvo", where they are plain linear modules."""
        return []

    @property
    def recurrent_layers(self) -> frozenset[int]:
        """Layers whose state can be continued but not cut back."""
        return frozenset()

    @property
    def reuse_problem(self) -> str | None:
        """Why a pass can't go on from another's keys and values, where that is known without trying."""
        return None

    @property
    def longest_reused(self) -> float:
        """Past this many tokens, padding a prefix may change a result in a way that a short check can't show."""
        return math.inf

    @property
    def settings(self) -> list[Any]:
        """The configurations, any of which a user may change between two calls."""
        return [self.cfg]

    @property
    def revision(self) -> str | None:
        return None

    @cached_property
    def points(self) -> dict[str, Any]:
        """Hook points by name, aliases included."""
        own = self.model.hook_dict
        return {**own, **{alias: own[name] for alias, name in self._aliases.items()}}

    @cached_property
    def _aliases(self) -> dict[str, str]:
        own = self.model.hook_dict
        pairs = [(f"blocks.{i}.{x}", f"blocks.{i}.{y}") for i in range(self.layers) for x, y in self.stand_ins.items()]
        return {alias: name for alias, name in pairs if name in own and alias not in own}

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
        before, after = self.points.get(FINAL), self.points.get(UNEMBEDDED)
        if self.dtype.itemsize >= 4 or before is None or after is None or self.unembedding_problem():
            yield
            return
        states: list[Tensor] = []
        with (
            before.register_forward_hook(for_this_pass(lambda _, __, state: states.append(state))),
            after.register_forward_hook(for_this_pass(lambda *_: self.unembed(states.pop())), prepend=True),
        ):
            yield

    def unembed(
        self, state: Float[Tensor, "*row width"], tokens: Any = None, most_bytes: float = WIDENED_BYTES
    ) -> Float[Tensor, "*row token"]:
        """The product in float32, for some tokens or for all. Half precision is widened `most_bytes` at a time."""
        weight, bias = self.unembedding()
        if tokens is not None:
            chosen = torch.as_tensor(tokens).to(weight.device)
            weight, bias = weight[chosen], None if bias is None else bias[chosen]
        if weight.itemsize >= 4:
            return nn.functional.linear(state.to(weight), weight, bias).float()
        state = state.to(weight.device, torch.float32)
        count = max(64, int(min(most_bytes, WIDENED_BYTES) // (4 * weight.shape[1])))
        logits = torch.cat([nn.functional.linear(state, part.float()) for part in weight.split(count)], dim=-1)
        return logits if bias is None else logits + bias

    def as_tl_hooks(self, hooks: Sequence[Hook]) -> list[Hook]:
        """The hooks as this model class needs them."""
        return [(self._aliases.get(name, name), fn) for name, fn in hooks]

    @contextmanager
    def hooked(self, hooks: Iterable[Hook]) -> Iterator[None]:
        """Attach hooks, then remove those alone."""
        with self.turn, ExitStack() as stack:
            for name, fn in self.as_tl_hooks(list(hooks)):
                point = self.points[name]
                point.add_hook(for_this_pass(fn))
                stack.callback(_detach, point, point.fwd_hooks[-1])
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout, and no gradients unless `tracking`. Each module's mode comes back afterwards."""
        # Inference mode would hide whether a hook writes to a tensor.
        with self.turn, torch.inference_mode(False), torch.set_grad_enabled(self.is_tracking):
            training = [module for module in self.modules if module.training]
            try:
                for module in training:
                    vars(module)["training"] = False
                yield
            finally:
                for module in training:
                    vars(module)["training"] = True

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Passes keep a graph, from the edits' tensors on. The weights require no gradients meanwhile."""
        with self.turn, torch.inference_mode(False), torch.enable_grad():
            weights = [weight for module in self.modules for weight in module._parameters.values()]
            learning = [weight for weight in weights if weight is not None and weight.requires_grad]
            try:
                self.is_tracking = True
                for weight in learning:
                    weight.requires_grad = False
                yield
            finally:
                self.is_tracking = False
                for weight in learning:
                    weight.requires_grad = True

    def has_user_hooks(self) -> bool:
        """Whether any is attached to a hook point, in TransformerLens's way."""
        with self.turn:
            return any(given_hooks(handle.user_hook) for handle in self._handles())

    def user_hooks(self) -> list[tuple[dict[int, Any], int]]:
        """Every one, as the table that PyTorch keeps it in, and its key there."""
        with self.turn:
            own = {handle.hook.id for handle in self._handles() if not given_hooks(handle.user_hook)}
            tables = [x for module in self.modules for x in (module._forward_hooks, module._forward_pre_hooks) if x]
            return [(x, key) for x in tables for key, hook in x.items() if key not in own and not _is_the_models(hook)]

    def _handles(self) -> list[Any]:
        return [handle for point in self.points.values() for handle in point.fwd_hooks]


def _is_the_models(hook: Any) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return str(getattr(hook, "__module__", "")).startswith(LIBRARIES)


def _detach(point: Any, handle: Any) -> None:
    handle.hook.remove()
    point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


def adapt(model: Any) -> Adapter:
    from mechplan.engine.models.bridge import BridgeAdapter
    from mechplan.engine.models.hooked import HookedAdapter
    from mechplan.engine.models.outline import Outline, OutlineAdapter

    classes = {cls.__name__ for cls in type(model).__mro__}
    if "TransformerBridge" in classes:
        if "blocks" not in model._modules:
            raise InputError(
                f"{model.cfg.architecture} is not one stack of blocks, as a decoder is. Use a causal language model."
            )
        return BridgeAdapter(model)
    if "HookedTransformer" in classes:
        return HookedAdapter(model)
    if isinstance(model, Outline):
        return OutlineAdapter(model)
    is_module = isinstance(model, nn.Module)
    found = f"a {type(model).__name__}" if is_module else brief(model)
    fix = "mp.load(model, tokenizer=tokenizer)" if is_module else "mp.load(name)"
    raise InputError(f"The model must be a TransformerBridge or a HookedTransformer: found {found}. {fix} returns one.")
