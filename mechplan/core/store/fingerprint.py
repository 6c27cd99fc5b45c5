"""The first release's digest of a value. It names default folders and pieces, and is frozen.

It misses much of a model and of a user's objects. The package `identity` decides whether two runs are the same.
"""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

SIMPLE = (str, bytes, int, float, complex, type(None), range, slice, PurePath, np.generic, re.Pattern)


def fingerprint(value: Any) -> str:
    return Digests().of(value)


class Digests:
    """Remembers each object, so that shared ones cost nothing and cycles end."""

    def __init__(self) -> None:
        self.seen: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any) -> str:
        if isinstance(value, SIMPLE):
            return repr(value.item() if isinstance(value, np.generic) else value)
        if id(value) not in self.seen:
            self.seen[id(value)] = (value, "cycle")
            text = "\0".join(self.of(part) for part in self._parts(value))
            self.seen[id(value)] = (value, hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24])
        return self.seen[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        import torch  # here, so that opening a saved run doesn't load it

        if isinstance(value, type | ModuleType):
            yield value.__name__
        elif isinstance(value, torch.Tensor | np.ndarray):
            yield from _array_parts(value)
        elif isinstance(value, torch.nn.Module):
            yield from (type(value).__name__, weights_digest(value))
        elif isinstance(value, Mapping):
            yield from sorted((self.of(key), self.of(entry)) for key, entry in value.items())
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.of, value))
        elif isinstance(value, FunctionType | MethodType | partial | CodeType):
            yield from _function_parts(value)
        else:
            yield from _object_parts(value)


def _array_parts(value: Any) -> Iterator[Any]:
    array = value if isinstance(value, np.ndarray) else value.detach().cpu().double().numpy()
    yield array.shape
    yield array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest()


def _function_parts(fn: Any) -> Iterator[Any]:
    if isinstance(fn, partial):
        yield from (fn.func, fn.args, fn.keywords)
    elif isinstance(fn, MethodType):
        yield from (fn.__func__, fn.__self__)
    elif isinstance(fn, CodeType):
        yield from (fn.co_code, fn.co_consts, fn.co_names)
    else:
        yield from (fn.__defaults__, fn.__kwdefaults__, [cell.cell_contents for cell in fn.__closure__ or ()])
        ours = (fn.__module__ or "").startswith("mechplan.")
        # Ours by name, so that a saved run outlives an upgrade of mechplan or of Python.
        yield fn.__qualname__ if ours and fn.__name__ != "<lambda>" else fn.__code__
        if not ours and "site-packages" not in fn.__code__.co_filename:
            yield {name: fn.__globals__[name] for name in _names(fn.__code__) if name in fn.__globals__}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _object_parts(value: Any) -> Iterator[Any]:
    yield type(value).__name__
    if hasattr(type(value), "_identity"):
        yield value._identity()
    elif hasattr(value, "to_numpy"):
        yield value.to_numpy()
    elif hasattr(value, "name_or_path"):  # a tokenizer, whose settings change as it is used
        yield len(value)
    elif dataclasses.is_dataclass(value):
        yield {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if not f.name.startswith("_")}
    else:
        yield getattr(value, "__name__", None)
        yield {name: entry for name, entry in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def weights_digest(module: torch.nn.Module) -> str:
    """A digest of a sample from every weight: quick on any model, and the same on any device."""
    samples = []
    for weight in module.parameters():
        if not weight.is_meta:
            flat = weight.detach().flatten()
            samples.append(flat[:: max(1, len(flat) // 251) | 1].float().cpu().numpy().tobytes())
    return hashlib.sha256(b"".join(sorted(set(samples)))).hexdigest()[:24]
