"""A user's own PyTorch hooks, which the fast executor can bear only while they change nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechplan.engine.models.adapter import Adapter

_EDITING_HOOK = "a PyTorch hook on the model changes activations"


class UnsafeReuse(Exception):
    """The fast executor can't be trusted here, for the reason given."""


@contextmanager
def watching_torch_hooks(adapter: Adapter) -> Iterator[None]:
    """Let PyTorch hooks that only look stay on. One that edits would see the wrong rows and positions."""
    with ExitStack() as stack:
        for module in adapter.modules:
            for hooks in (module._forward_hooks, module._forward_pre_hooks):
                for key, hook in list(hooks.items()):
                    hooks[key] = partial(_watched, hook)
                    stack.callback(_restore, hooks, key, hook)
        yield


def _restore(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:
        hooks[key] = hook


def _watched(hook: Callable[..., Any], module: Any, *seen: Any) -> None:
    tensors = [x for x in torch.utils._pytree.tree_leaves(seen) if isinstance(x, Tensor)]
    if any(tensor.is_inference() for tensor in tensors):
        raise UnsafeReuse("PyTorch hooks can't be watched in inference mode")
    versions = [tensor._version for tensor in tensors]
    try:
        returned = hook(module, *seen)
    except (IndexError, RuntimeError) as error:
        if "memory" in str(error):
            raise
        raise UnsafeReuse(_EDITING_HOOK) from error
    if (returned is not None and returned is not seen[-1]) or versions != [tensor._version for tensor in tensors]:
        raise UnsafeReuse(_EDITING_HOOK)
