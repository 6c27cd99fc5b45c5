"""A user's own PyTorch hooks, which the fast executor can bear only while they change nothing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechplan.engine.models.adapter import Adapter
from mechplan.engine.models.trial import some_tokens

_EDITING_HOOK = "a PyTorch hook on the model changes activations"


class UnsafeReuse(Exception):
    """The fast executor can't be trusted here, for the reason given."""


@contextmanager
def watching_torch_hooks(adapter: Adapter) -> Iterator[None]:
    """Let PyTorch hooks that only look stay on. One that edits would see the wrong rows and positions."""
    with ExitStack() as stack:
        for hooks, key in adapter.user_hooks():
            stack.callback(_restore, hooks, key, hooks[key])
            hooks[key] = partial(_watched, threading.get_ident(), hooks[key])
        yield


def only_look(adapter: Adapter) -> bool:
    """Whether the user's hooks leave a few tokens' pass as it is."""
    try:
        with adapter.evaluating(), watching_torch_hooks(adapter):
            adapter.logits(some_tokens(adapter, 1))
    except UnsafeReuse:
        return False
    return True


def _restore(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:
        hooks[key] = hook


def _watched(thread: int, hook: Callable[..., Any], module: Any, *seen: Any) -> Any:
    if threading.get_ident() != thread:
        return hook(module, *seen)
    tensors = [x for x in torch.utils._pytree.tree_leaves(seen) if isinstance(x, Tensor) and not x.is_inference()]
    versions = [tensor._version for tensor in tensors]
    try:
        returned = hook(module, *seen)
    except (IndexError, RuntimeError) as error:
        if "memory" in str(error):
            raise
        raise UnsafeReuse(_EDITING_HOOK) from error
    if (returned is not None and returned is not seen[-1]) or versions != [tensor._version for tensor in tensors]:
        raise UnsafeReuse(_EDITING_HOOK)
    return None
