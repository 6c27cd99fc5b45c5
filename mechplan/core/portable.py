"""Our own vectors go where they are used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import get_default_nowrap_functions
from torch.utils._pytree import tree_leaves, tree_map_only

_CONVERSIONS = ("to", "type_as")  # they are asked for a device, and take operands on any


class Portable(Tensor):
    """A CPU tensor that is copied to the device of any tensor that it meets. It is saved as a plain one."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        others = [x for x in tree_leaves((args, kwargs)) if _has_a_place(x)]
        with torch._C.DisableTorchFunctionSubclass():
            if not others:
                found = func(*args, **kwargs)
                return found if func in get_default_nowrap_functions() else _kept_portable(found, cls)
            device = next((x.device for x in others if x.device.type != "cpu"), None)
            if device is not None and not _must_stay(func, args):
                args, kwargs = tree_map_only(Portable, lambda x: x.to(device), (args, kwargs))
            return func(*args, **kwargs)

    def plain(self) -> Tensor:
        return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())


class ByPosition(Portable):
    """It has a row for each position. As an edit's source, it gives a shorter slice its first rows.

    `span` is where those positions lie, if that is known.
    """

    span: Any = None

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = super().__torch_function__(func, types, args, kwargs)
        if isinstance(found, ByPosition):
            with torch._C.DisableTorchFunctionSubclass():
                alike = (x for x in tree_leaves(args) if isinstance(x, ByPosition) and x.shape == found.shape)
                found.span = next((x.span for x in alike), None)
        return found


def _has_a_place(x: Any) -> bool:
    """A single number on the CPU has none: it mixes with any device as it is."""
    return isinstance(x, Tensor) and not isinstance(x, Portable) and (x.ndim > 0 or x.device.type != "cpu")


def _kept_portable(found: Any, kind: type[Portable]) -> Any:
    """So that `2 * vector` travels too."""
    if type(found) is Tensor and found.ndim and found.device.type == "cpu" and found.layout == torch.strided:
        return found.as_subclass(kind)
    return found


def _must_stay(func: Callable[..., Any], args: Any) -> bool:
    """Whether a copy would be wrong: a write to it would be lost, or a conversion would go to the wrong device."""
    name = getattr(func, "__name__", "")
    writes = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
    return name in _CONVERSIONS or (writes and bool(args) and isinstance(args[0], Portable))
