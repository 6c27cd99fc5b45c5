"""A digest of mechplan's own objects, with a blank for each function or object of anyone else's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from mechplan.core.edits import Edit
from mechplan.core.store.fingerprint import SIMPLE, Digests
from mechplan.core.store.identity import code
from mechplan.core.store.identity.vectors import Vectors


class Outline(Digests):
    """`foreign` lists what the blanks stand for."""

    def __init__(self, vectors: Vectors):
        super().__init__()
        self.vectors = vectors
        self.foreign: list[Any] = []

    def of(self, value: Any) -> str:
        if isinstance(value, SIMPLE):
            return in_full(value)
        if id(value) not in self.seen:
            if is_foreign(value):
                self.seen[id(value)] = value, f"blank {len(self.foreign)}"
                self.foreign.append(value)
            elif isinstance(value, Edit) and value.kind is not None:  # a user's function may not be continuous
                self._meet_vectors(value.sources)
        return super().of(value)

    def _meet_vectors(self, sources: Any) -> None:
        for source in sources:
            if isinstance(source, list | tuple):
                self._meet_vectors(source)
            elif isinstance(source, Tensor) and id(source) not in self.seen:
                self.seen[id(source)] = source, self.vectors.known_as(source, super().of(source))


def in_full(simple: Any) -> str:
    if isinstance(simple, re.Pattern):  # its repr is cut short
        return f"re.compile({simple.pattern!r}, {simple.flags})"
    return repr(simple.item() if isinstance(simple, np.generic) else simple)


def is_foreign(value: Any) -> bool:
    if type(value) in (list, tuple, dict) or isinstance(value, Tensor | np.ndarray):
        return False
    if isinstance(value, partial):
        return is_foreign(value.func)
    if isinstance(value, BuiltinFunctionType):  # such as torch.clone, but not vector.dot
        return not isinstance(value.__self__, ModuleType | type | None)
    if isinstance(value, nn.Module) or code.is_users(value):
        return True
    if code.package(value) == "mechplan":
        return False
    if isinstance(value, FunctionType | MethodType):
        return True
    plain = isinstance(value, Mapping | list | tuple | set | frozenset | type | ModuleType | CodeType)
    return not (plain or hasattr(type(value), "to_numpy") or hasattr(value, "name_or_path"))
