"""Our hooks are for our own pass alone: not for another thread's, nor for the model's parts that an edit calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

_LOCKS: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()


class _Place(threading.local):
    """`now` differs between threads, and inside each of our hooks."""

    def __init__(self) -> None:
        self.now = object()


_PLACE = _Place()


def lock_of(model: Any) -> threading.RLock:
    return _LOCKS.setdefault(model, threading.RLock())


def for_this_pass(hook: Callable[..., Any]) -> Callable[..., Any]:
    home = _PLACE.now

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if _PLACE.now is not home:
            return None
        _PLACE.now = object()
        try:
            return hook(*args, **kwargs)
        finally:
            _PLACE.now = home

    return guarded


@contextmanager
def wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, call `wrapper(forward, ...)` in place of a module's forward."""
    # Set in vars(), because a bridge passes attributes on to the module inside it.
    own = vars(module).get("forward")
    vars(module)["forward"] = partial(_routed, _PLACE.now, wrapper, module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def _routed(
    home: object, wrapper: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return wrapper(forward, *args, **kwargs) if _PLACE.now is home else forward(*args, **kwargs)
