"""A bridge for a Hugging Face or PEFT model that is already in memory, and is its owner's.

1. TransformerLens rewires the model that it bridges. So it gets a copy of the modules, which shares the weights
   and an adapter's layers with the original.
2. It splits a fused projection by its weights, and so passes by an adapter there. Then the copy is merged.
3. The bridge must give the original's logits.
4. A later change to the original that would not reach the bridge is refused, at the bridge's next use.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechplan.core.errors import InputError, brief, warn
from mechplan.core.store.identity.checksum import checksums
from mechplan.engine.models import booting, peft_layers
from mechplan.engine.models.precision import measured

_TOKENS = 6
# Training and saving set these, and no pass of ours reads them.
_HARMLESS = ("training", "gradient_checkpointing", "use_cache", "transformers_version", "dtype")


class Pass(NamedTuple):
    logits: Float[Tensor, "pos vocab"]
    called: set[str]  # the modules that ran


def language_model(given: Any) -> Any:
    """The Hugging Face model in what a user has."""
    from transformers import PreTrainedModel

    model = peft_layers.unwrapped(getattr(given, "_orig_mod", given))  # torch.compile wraps it
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"Found {brief(given)}. Give a model's name or folder, or a Hugging Face or PEFT model.")
    if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise InputError(
            f"A {type(model).__name__} is not a decoder that predicts the next token. Use AutoModelForCausalLM."
        )
    if any("_original_component" in module._modules for module in model.modules()):
        raise InputError("TransformerLens has already bridged this model, and changed it. Give that bridge.")
    return model


def bridged(model: Any, name: str, tokenizer: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    """With another device or dtype than the model's, the bridge has weights of its own."""
    moves = _would_move(model, device, dtype)
    tuned = peft_layers.tuned_layers(model)
    expected = _run(model, model)
    bridge = None if moves else booting.boot_model(_copy(model, tuned.values()), name, tokenizer)
    bypassed = [] if bridge is None else _bypassed(model, bridge, expected)
    merges = bool(tuned) and (moves or bool(bypassed))
    if bridge is None or merges:
        private = _converted(model, device, dtype) if moves else _copy(model, ())
        peft_layers.merge(private)
        bridge = booting.boot_model(private, name, tokenizer)
    if merges:
        why = "has another device or dtype" if moves else f"would pass by the adapter at {bypassed[0]}"
        warn(f"The bridge {why}, so it runs a copy with the adapter merged. Your model and adapter are as they were.")
    _check_logits(model, bridge, expected)
    _ORIGINALS[bridge] = Original.of(model, [] if moves else _split_weights(model, bridge, merges), merges)
    return bridge


def _would_move(model: Any, device: torch.device | None, dtype: torch.dtype | None) -> bool:
    elsewhere = device is not None and torch.empty(0, device=device).device != model.device
    moves = elsewhere or dtype not in (None, model.dtype)
    is_spread = len({weight.device for weight in model.parameters()}) > 1
    if moves and (is_spread or booting.is_quantised(model)):
        raise InputError("A model that is quantised or spread over devices stays as it is. Leave out device and dtype.")
    return moves


def _copy(model: Any, shared: Iterable[nn.Module]) -> Any:
    """New modules round the same weights. An adapter's layer is either `shared` or copied with its weights."""
    theirs = {id(weight) for layer in peft_layers.tuned_layers(model).values() for weight in layer.parameters()}
    kept = [*shared, *(weight for weight in model.parameters() if id(weight) not in theirs)]
    return copy.deepcopy(model, {id(part): part for part in kept})


def _converted(model: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    """Buffers keep their dtype, as rotary frequencies must."""
    weights = {
        id(weight): nn.Parameter(weight.detach().to(device, dtype, copy=True), weight.requires_grad)
        for weight in model.parameters()
        if weight.is_floating_point()
    }
    return copy.deepcopy(model, weights).to(device)


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Whether each module is in training comes back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            vars(module)["training"] = training


def _run(runner: Any, watched: Any) -> Pass:
    """A few tokens through a model or a bridge, noting which of the modules of `watched` are called."""
    embedding = watched.get_input_embeddings().weight
    device = next(runner.parameters()).device
    tokens = torch.arange(1, _TOKENS + 1, device="cpu" if device.type == "meta" else device)[None] * 37 % len(embedding)
    tokens = tokens[:, : getattr(watched.config, "max_position_embeddings", None) or _TOKENS]
    called: set[str] = set()
    with ExitStack() as stack, torch.no_grad(), modes_kept(runner):
        for name, module in watched.named_modules():
            stack.enter_context(module.register_forward_pre_hook(lambda *_, name=name: called.add(name)))
        output = runner.eval()(tokens, attention_mask=torch.ones_like(tokens))
    logits = output if isinstance(output, Tensor) else output[0]
    return Pass(logits[0].float().cpu(), called)


def _bypassed(model: Any, bridge: Any, expected: Pass) -> list[str]:
    """The adapter's layers that the model calls and the bridge doesn't."""
    tuned = [name for name in peft_layers.tuned_layers(model) if name in expected.called]
    called = _run(bridge, model).called if tuned else set()
    return [name for name in tuned if name not in called]


def _check_logits(model: Any, bridge: Any, expected: Pass) -> None:
    ours, theirs = _run(bridge, model).logits, expected.logits
    copied = bridge.original_model
    tolerance = max(measured(one.dtype, one.device).tolerance for one in (model, copied))
    # A family's bridge may leave out a constant, which changes no probability.
    gap = (ours.log_softmax(-1) - theirs.log_softmax(-1)).std()
    if gap > tolerance * theirs.std():
        raise InputError(
            f"Through TransformerLens, this {type(model).__name__} gives other logits than it does alone (by "
            f"{gap:.2g}). The bridge may pass by a hook or a module of your own. Take that out, load the model, "
            "and add it to the bridge as a hook. If you have none, upgrade TransformerLens."
        )


def _split_weights(model: Any, bridge: Any, merged: bool) -> list[Tensor]:
    """The weights that the bridge has its own version of: those of fused projections, and of a merged adapter."""
    fused = [
        part for module in bridge.modules() for name, part in module.named_children() if name in ("qkv", "gate_up")
    ]
    shared = {id(weight) for weight in model.parameters()}
    split = [weight for part in fused for weight in part.parameters() if id(weight) in shared]
    layers = peft_layers.tuned_layers(model).values() if merged else ()
    return [*split, *(weight for layer in layers for weight in layer.parameters())]


@dataclass(frozen=True)
class Original:
    """What a user's model was when it was loaded, in all that its bridge doesn't follow."""

    model: weakref.ref[Any]
    weights: list[weakref.ref[Tensor]]
    merged: bool
    then: dict[str, Any]

    @classmethod
    def of(cls, model: Any, weights: list[Tensor], merged: bool) -> Original:
        original = cls(weakref.ref(model), [weakref.ref(weight) for weight in weights], merged, {})
        original.then.update(original.now())
        return original

    def now(self) -> dict[str, Any]:
        model = self.model()
        if model is None:
            return self.then
        tuned = peft_layers.tuned_layers(model).values()
        shared = set() if self.merged else {id(module) for layer in tuned for module in layer.modules()}
        copied = [module for module in model.modules() if id(module) not in shared]
        # Dynamic rotary embeddings change themselves as they run.
        steady = [module for module in copied if getattr(module, "rope_type", None) not in ("dynamic", "longrope")]
        configs = [model.config, model.config.get_text_config()]
        weights = [weight for reference in self.weights if (weight := reference()) is not None and not weight.is_meta]
        return {
            "its adapter has been switched": [_switches(layer) for layer in tuned] if self.merged else None,
            "its weights have changed": checksums(weights),
            "its hooks have changed": [key for module in copied for key in _hooks(module)],
            "a module or a parameter has been replaced": [_parts(module) for module in copied],
            "a buffer has changed": checksums([buffer for module in steady for buffer in module.buffers(False)]),
            "an attribute or its configuration has changed": list(map(_settings, [*steady, *configs])),
        }


_ORIGINALS: weakref.WeakKeyDictionary[Any, Original] = weakref.WeakKeyDictionary()


def check_current(bridge: Any) -> None:
    """Refuse a bridge that no longer stands for the model that it was made from."""
    if (original := _ORIGINALS.get(bridge)) is None:
        return
    for change, state in original.now().items():
        if state != original.then[change]:
            raise InputError(
                f"Since you gave mp.load this model, {change}, and that doesn't reach its bridge. "
                "Load it again, which copies no weights, or make the change on the bridge."
            )


def _switches(layer: Any) -> tuple[Any, ...]:
    return layer.disable_adapters, list(layer.active_adapters), repr(getattr(layer, "scaling", None))


def _parts(module: nn.Module) -> list[int]:
    return [id(part) for part in (*module._modules.values(), *module._parameters.values())]


def _settings(owner: Any) -> dict[str, str]:
    plain = {name: value for name, value in vars(owner).items() if isinstance(value, str | int | float)}
    return {name: repr(value) for name, value in plain.items() if name[0] != "_" and name not in _HARMLESS}


def _hooks(module: nn.Module) -> list[int]:
    """Transformers adds hooks of its own, which only record."""
    hooks = {**module._forward_hooks, **module._forward_pre_hooks}
    return [key for key, hook in hooks.items() if not str(getattr(hook, "__module__", "")).startswith("transformers.")]
