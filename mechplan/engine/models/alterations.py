"""What a user may change in a model between two calls, which the checks of it then have to see again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import PreTrainedModel

from mechplan.core.store.identity import code, networks

if TYPE_CHECKING:
    from mechplan.engine.models.adapter import Adapter

_PASSING = {*networks.IDLE, "training", "name", "max_seq_len_cached"}


def state(adapter: Adapter) -> list[Any]:
    """All but the weights and the hooks that a pass meets, which are followed as they are."""
    inner = [module for module in adapter.modules if "fwd_hooks" not in vars(module)]
    return [
        [_settings(owner) for owner in (*adapter.settings, *inner)],
        [(id(type(module).forward), id(_own_forward(module))) for module in inner],
        _single_numbers(inner),
        alters_output(adapter),
    ]


def has_replaced_forward(adapter: Adapter) -> bool:
    return any(_own_forward(module) for module in adapter.modules)


def alters_output(adapter: Adapter) -> bool:
    """Whether a user's code runs after the final norm, where only a whole pass would meet it."""
    unembed = adapter.model._modules.get("unembed")
    last = list(unembed.modules()) if unembed is not None else []
    around = [adapter.model, *(module for module in adapter.modules if isinstance(module, PreTrainedModel))]
    hooks = [hook for module in (*last, *around) for hook in module._forward_hooks.values()]
    hooks += [hook for module in last for hook in module._forward_pre_hooks.values()]
    handles = [handle for module in last for handle in vars(module).get("fwd_hooks", ())]
    hooks += [hook for handle in handles for hook in networks.given_hooks(handle.user_hook)]
    return any(map(_is_users, hooks)) or any(map(_own_forward, (*last, *around)))


def _own_forward(module: nn.Module) -> Any:
    forward = vars(module).get("forward")
    is_restored = getattr(forward, "__func__", None) is type(module).forward
    return forward if forward is not None and not is_restored and _is_users(forward) else None


def _is_users(fn: Any) -> bool:
    return networks.is_added(fn) and code.package(fn) != "mechplan"


def _settings(owner: Any) -> list[Any]:
    plain = ((name, x) for name, x in vars(owner).items() if isinstance(x, str | int | float))
    return [x for name, x in plain if name not in _PASSING and not name.startswith("_")]


def _single_numbers(modules: list[nn.Module]) -> list[float]:
    """Buffers such as Gemma-4's `layer_scalar`."""
    buffers = [x for module in modules for x in module._buffers.values() if x is not None and not x.is_meta]
    numbers = [x.reshape(()) for x in buffers if x.numel() == 1]
    return torch.stack([x.to(numbers[0].device) for x in numbers]).tolist() if numbers else []
