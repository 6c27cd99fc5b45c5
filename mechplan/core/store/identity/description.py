"""Any Python value as a tree of digests, the same in every process. Two trees show what differs.

A node maps its parts' names to their digests, and is filed under its own. A digest with no node is a leaf.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mechplan.core.store.fingerprint import SIMPLE
from mechplan.core.store.identity import code, networks, parts
from mechplan.core.store.identity.checksum import SMALL, checksums
from mechplan.core.store.identity.outline import Outline
from mechplan.core.store.identity.parts import Parts
from mechplan.core.store.identity.vectors import Vectors

LABEL = "@"
LOOSE = "?"
LENGTH = "#"
MOST_ENTRIES = 64  # a longer list or dict is a leaf
MOST_DEPTH = 100
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")

Nodes = dict[str, dict[str, str]]


class Description:
    """`earlier` is a description from the same call, whose weights need not be read again."""

    def __init__(self, earlier: Description | None = None):
        self.nodes: Nodes = {}
        self._weights: dict[int, tuple[Tensor, str]] = earlier._weights if earlier else {}
        self._seen: dict[int, tuple[Any, str]] = {}
        self._depth = 0

    def of(self, value: Any) -> str:
        if isinstance(value, torch.device) or (isinstance(value, str) and _DEVICE.fullmatch(value)):
            return _digest("a device")  # a run may move
        if isinstance(value, SIMPLE):
            return _digest(repr(value.item() if isinstance(value, np.generic) else value))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, _digest("a cycle")
            self._depth += 1
            self._seen[id(value)] = value, self._of_new(value) if self._depth < MOST_DEPTH else _digest("too deep")
            self._depth -= 1
        return self._seen[id(value)][1]

    def _of_new(self, value: Any) -> str:
        if isinstance(value, Parts):
            return self._node(value)
        if isinstance(value, Tensor):
            return self._weights[id(value)][1] if id(value) in self._weights else checksums([value])[0]
        if isinstance(value, np.ndarray):
            return self._of_array(value)
        if isinstance(value, nn.Module):
            return self._of_network(value)
        if isinstance(value, Enum):
            return self.of([type(value).__name__, value.name, value.value])
        if isinstance(value, dict | list | tuple | set | frozenset) and not code.is_users(value):
            return self._of_container(value)
        if code.package(value) == "mechplan" and not isinstance(value, MethodType):
            return self._of_ours(value)
        return self._node(networks.of_configuration(value) if networks.is_configuration(value) else parts.of(value))

    def _of_array(self, array: np.ndarray) -> str:
        if array.dtype.hasobject:
            return self.of(array.tolist())
        return _digest(f"{array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}")

    def _of_network(self, root: nn.Module) -> str:
        modules = networks.named_modules(root)
        for name, module in modules.items():  # whatever refers to one, such as a hook, needs only its name
            self._seen.setdefault(id(module), (module, _digest(f"the module {name}")))
        described = networks.of(modules)
        unread = {id(x): x for x in described.values() if isinstance(x, Tensor) and id(x) not in self._weights}
        for (key, tensor), checksum in zip(unread.items(), checksums(list(unread.values())), strict=True):
            self._seen[key] = tensor, checksum
            if isinstance(tensor, nn.Parameter) or tensor.numel() > SMALL:  # a small buffer may count calls
                self._weights[key] = tensor, checksum
        return self._node(described)

    def _of_container(self, value: Any) -> str:
        if isinstance(value, set | frozenset):
            return _digest(f"a set of {sorted(map(self.of, value))}")
        if isinstance(value, dict):
            entries = {f"[{self._key(key)}]": entry for key, entry in list(value.items())}
        else:
            entries = {LENGTH: len(value), **{f"[{index}]": entry for index, entry in enumerate(value)}}
        return self._node(Parts(entries), filed=len(value) <= MOST_ENTRIES)

    def _key(self, key: Any) -> str:
        return repr(key) if isinstance(key, str | int) and len(repr(key)) <= 40 else self.of(key)

    def _of_ours(self, value: Any) -> str:
        model = None if isinstance(value, type | FunctionType) else getattr(type(value), "model", None) and value.model
        return self._node(Parts({**outlined(value, Vectors()), ".model": model}))

    def _node(self, named: Parts, filed: bool = True) -> str:
        node = {name: self.of(part) for name, part in named.items()} | ({LOOSE: ""} if named.loose else {})
        digest = _digest(repr(sorted(node.items())))
        if filed:
            self.nodes.setdefault(digest, node | ({LABEL: named.label} if named.label else {}))
        return digest

    def reached_from(self, roots: Iterable[str]) -> Nodes:
        found: Nodes = {}
        waiting = list(roots)
        while waiting:
            if (digest := waiting.pop()) in self.nodes and digest not in found:
                found[digest] = self.nodes[digest]
                waiting += found[digest].values()
        return found


def outlined(value: Any, vectors: Vectors) -> Parts:
    """Our own part of a value as one digest, and each function or object in it that is someone else's."""
    outline = Outline(vectors)
    digest = outline.of([value])
    owners = [thing.__self__ if isinstance(thing, MethodType) else thing for thing in outline.foreign]
    names = [f" {type(owner).__name__} {number}" for number, owner in enumerate(owners, 1)]
    return Parts({"": digest, **dict(zip(names, outline.foreign, strict=True))})


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]


class Comparison:
    """Where two descriptions differ, but for the paths that are `ignored`."""

    def __init__(self, before: Mapping[str, Any], after: Mapping[str, Any], ignored: Collection[str] = ()):
        self.before = before
        self.after = after
        self.ignored = ignored
        self._done: set[tuple[str, str, str]] = set()

    def changes(self, old: str, new: str | None, path: str) -> Iterator[str]:
        if old == new or path in self.ignored:
            return
        if (
            new is None
            or old not in self.before
            or new not in self.after
            or self.before[old].get(LENGTH) != self.after[new].get(LENGTH)
        ):
            yield path
        elif (visit := (old, new, self.after[new].get(LABEL, path))) not in self._done:
            self._done.add(visit)
            yield from self._within(self.before[old], self.after[new], visit[2])

    def _within(self, old: Mapping[str, str], new: Mapping[str, str], path: str) -> Iterator[str]:
        for name in {**old, **new}:
            if name in (LABEL, LOOSE):
                continue
            if name in old and name in new:
                yield from self.changes(old[name], new[name], path + name)
            elif LOOSE not in old:
                where = path + ("'s keys" if name.startswith("[") else name)
                yield from [] if where in self.ignored else [where]
