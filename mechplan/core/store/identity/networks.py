"""The parts of a PyTorch module that decide its outputs: weights, buffers, hooks, attributes and configuration."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from mechplan.core.store.identity import code
from mechplan.core.store.identity.parts import Parts, Unordered, dotted

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_PLUMBING = ("accelerate", "transformer_lens", "transformers")  # they hook and wrap modules for their own ends
_EVERY_MODULES = frozenset(vars(nn.Module()))
# Where the model lies or came from, what its last pass left behind, and what changes no output.
IDLE = frozenset(
    {
        *("device", "device_map", "hf_device_map", "n_devices", "_hf_hook", "_old_forward", "_is_hf_initialized"),
        *("architectures", "base_model_name_or_path", "model_name", "name_or_path", "revision", "tokenizer_name"),
        *("peft_version", "transformers_version", "all_tied_weights_keys", "id2label", "label2id", "n_params"),
        *("bwd_hooks", "context_level", "ctx", "fwd_hooks", "hook_aliases", "real_components", "submodules"),
        *("generation_config", "gradient_checkpointing", "inference_mode", "loss_type", "rope_deltas", "use_cache"),
        *("output_attentions", "output_hidden_states", "return_dict", "default_padding_side", "pad_token_id"),
        *("use_attn_in", "use_attn_result", "use_hook_mlp_in", "use_native_layernorm_autograd", "use_split_qkv_input"),
    }
)


def named_modules(root: nn.Module) -> dict[str, nn.Module]:
    """Each once. A bridge's have the names that they have in its Hugging Face model."""
    found: dict[int, tuple[str, nn.Module]] = {}

    def visit(name: str, module: Any) -> None:
        if isinstance(module, nn.Module) and id(module) not in found:
            found[id(module)] = name, module
            for key, child in module._modules.items():
                visit(f"{name}.{key}", child)

    inner = vars(root).get("original_model")
    visit("", inner)
    visit("" if inner is None else ".bridge", root)
    return dict(found.values())


def weights(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """With the buffers."""
    return {f"{name}.{key}": tensor for name, module in modules.items() for key, tensor in _tensors(module)}


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    offloaded = getattr(vars(module).get("_hf_hook"), "weights_map", None)
    for key, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and not _follows_length(module, key):
            yield key, offloaded[key] if tensor.is_meta and offloaded is not None else tensor


def _follows_length(module: nn.Module, key: str) -> bool:
    """Dynamic rotary scaling works these out anew, from its configuration and the longest text so far."""
    if not key.endswith(("inv_freq", "max_seq_len_cached", "attention_scaling")) or "original" in key:
        return False
    kind = str(vars(module).get("rope_type"))
    return "dynamic" in kind or "longrope" in kind


def of(modules: Mapping[str, nn.Module]) -> Parts:
    """A weight or a hook that comes or goes is a change. A library's attribute may, as it is used or upgraded."""
    hooks = {f"{name}{kind}": found for name, module in modules.items() for kind, found in _hooks(module) if found}
    states = Parts({name: _state(module) for name, module in modules.items()}, loose=True)
    patches = _patches(modules.values())
    return Parts({**weights(modules), **hooks, **{name: patches[name] for name in sorted(patches)}, "": states})


def _hooks(module: nn.Module) -> Iterator[tuple[str, Any]]:
    own = vars(module)
    attached = [hook for kind in HOOKS for hook in own[kind].values() if is_added(hook)]
    handles = [handle for kind in ("fwd_hooks", "bwd_hooks") for handle in own.get(kind) or ()]
    yield "'s hooks", attached + [hook for handle in handles for hook in given_hooks(handle.user_hook)]
    for name in ("forward", "_old_forward"):
        if name in own and is_added(own[name]) and getattr(own[name], "__func__", None) is not type(module).forward:
            yield ".forward", [own[name]]


def given_hooks(hook: Any) -> list[Any]:
    """What a user gave, in a hook point's hook. A bridge wraps theirs in a function of its own, and adds relays."""
    if not code.home(hook).startswith("transformer_lens.model_bridge."):
        return [hook]
    held = (code.defaults(hook) | code.variables(hook)).values() if isinstance(hook, FunctionType) else ()
    inner = [fn for fn in held if callable(fn) and (is_added(fn) or isinstance(fn, FunctionType | partial))]
    return [found for fn in inner if fn is not hook for found in given_hooks(fn)]


def _patches(modules: Iterable[nn.Module]) -> dict[str, Any]:
    """A user's functions that have been put into the modules' classes in a library, or into those classes' files."""
    bases = {base for cls in set(map(type, modules)) for base in cls.__mro__} - {nn.Module, object}
    classes = [cls for cls in bases if not code.is_users(cls) and cls.__module__ in sys.modules]
    owners: set[Any] = {*classes, *(sys.modules[cls.__module__] for cls in classes)}
    return {
        f" {owner.__name__.rpartition('.')[2]}.{name}": fn
        for owner in owners
        for name, fn in list(vars(owner).items())
        if type(fn) is FunctionType and (code.is_users(fn) or code.is_users(inspect.unwrap(fn)))
    }


def is_added(fn: Any) -> bool:
    return code.package(fn) not in _PLUMBING


def _state(module: nn.Module) -> Parts:
    own = {name: value for name, value in vars(module).items() if name not in _EVERY_MODULES and name != "forward"}
    users = code.is_users(module)
    kept = {name: value for name, value in own.items() if not name.startswith("_hf_")} if users else _kept(module, own)
    children = list(module._modules.values()) if isinstance(module, nn.Sequential | nn.ModuleList) else None
    return Parts({"'s class": type(module), "'s layers": children, **dotted(kept)}, loose=not users)


def _kept(module: nn.Module, own: Mapping[str, Any]) -> dict[str, Any]:
    """A library's settings. The frameworks' private ones are bookkeeping, but for scales; PEFT's are switches."""
    library = code.package(module)
    private_too = library not in code.FRAMEWORKS
    return {
        name: _unordered(value)
        for name, value in own.items()
        if name not in IDLE
        and (private_too or not name.startswith("_") or isinstance(value, float))
        and (library != "transformer_lens" if isinstance(value, Tensor) else _is_setting(value))
        and not _follows_length(module, name)
    }


def _unordered(setting: Any) -> Any:
    """A library's dicts come in whatever order a file or a version of it gives them."""
    if isinstance(setting, dict) and not code.is_users(setting):
        return Unordered({key: _unordered(value) for key, value in setting.items()})
    return list(map(_unordered, setting)) if type(setting) in (list, tuple) else setting


def _is_setting(value: Any) -> bool:
    if isinstance(value, str | int | float | None | torch.dtype) or is_configuration(value):
        return True
    if isinstance(value, dict | list | tuple | set | frozenset):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, nn.Module) and is_added(value) and (callable(value) or code.is_users(value))


def is_configuration(value: Any) -> bool:
    return type(value).__name__.endswith("Config") and hasattr(value, "__dict__") and not code.is_users(value)


def of_configuration(config: Any) -> Parts:
    named = {name: value for name, value in vars(config).items() if not name.startswith(("_", "mechplan_"))}
    kept = {name: _unordered(value) for name, value in named.items() if name not in IDLE and _is_setting(value)}
    return Parts(dotted(kept), type(config).__name__, loose=True)
