"""Any Python value as a tree of digests, the same in every process. Two trees show what differs.

A node maps its parts' names to their digests, and is filed under its own. A digest with no node is a leaf.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection
from enum import Enum
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mechplan.core.store.fingerprint import SIMPLE
from mechplan.core.store.identity import code, networks, parts
from mechplan.core.store.identity.checksum import SMALL, checksums
from mechplan.core.store.identity.comparison import DEFAULT, LABEL, LENGTH, LOOSE, ORDER, Nodes
from mechplan.core.store.identity.outline import Outline, in_full
from mechplan.core.store.identity.parts import Parts, Unordered
from mechplan.core.store.identity.vectors import Vectors

MOST_ENTRIES = 64
MOST_DEPTH = 100
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")


class Description:
    """`earlier` is a description from the same call, whose weights need not be read again."""

    def __init__(self, earlier: Description | None = None):
        self.nodes: Nodes = {}
        self._weights: dict[int, tuple[Tensor, str]] = earlier._weights if earlier else {}
        self._seen: dict[int, tuple[Any, str]] = {}
        self._long: set[str] = set()
        self._depth = 0

    def of(self, value: Any) -> str:
        if isinstance(value, torch.device) or (isinstance(value, str) and _DEVICE.fullmatch(value)):
            return _digest("a device")  # a run may move
        if type(value) in SIMPLE or (isinstance(value, SIMPLE) and not code.is_users(value)):
            return _digest(in_full(value))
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
            return self._node(parts.of_member(value))
        if isinstance(value, Unordered):
            return self._of_dict(value.entries, ordered=False)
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
            return self._of_dict(value, ordered=True)
        return self._of_entries({f"[{index}]": entry for index, entry in enumerate(value)}, {LENGTH: len(value)})

    def _of_dict(self, value: dict[Any, Any], ordered: bool) -> str:
        entries = {f"[{self._key(key)}]": entry for key, entry in list(value.items())}
        notes: dict[str, Any] = {}
        if not ordered:
            entries = {key: entries[key] for key in sorted(entries)}
        elif list(entries) != sorted(entries):
            notes[ORDER] = "".join(entries)
        if isinstance(value, defaultdict):
            notes[".default_factory"] = value.default_factory
            notes[DEFAULT] = value.default_factory() if code.is_constant(value.default_factory) else ...  # type: ignore[misc]
        return self._of_entries(entries, notes)

    def _of_entries(self, entries: dict[str, Any], notes: dict[str, Any]) -> str:
        digest = self._node(Parts(notes | entries))
        if len(entries) > MOST_ENTRIES:
            self._long.add(digest)
        return digest

    def _key(self, key: Any) -> str:
        return repr(key) if isinstance(key, str | int) and len(repr(key)) <= 40 else self.of(key)

    def _of_ours(self, value: Any) -> str:
        model = None if isinstance(value, type | FunctionType) else getattr(type(value), "model", None) and value.model
        return self._node(Parts({**outlined(value, Vectors()), ".model": model}))

    def _node(self, named: Parts) -> str:
        node = {name: self.of(part) for name, part in named.items()} | ({LOOSE: ""} if named.loose else {})
        digest = _digest(repr(sorted(node.items())))
        self.nodes.setdefault(digest, node | ({LABEL: named.label} if named.label else {}))
        return digest

    def nodes_but_long(self, wanted: Collection[str] = ()) -> Nodes:
        """What is worth recording: a long list or dict is a leaf, unless it is `wanted`."""
        return {digest: node for digest, node in self.nodes.items() if digest not in self._long or digest in wanted}


def outlined(value: Any, vectors: Vectors) -> Parts:
    """Our own part of a value as one digest, and each function or object in it that is someone else's."""
    outline = Outline(vectors)
    digest = outline.of([value])
    owners = [thing.__self__ if isinstance(thing, MethodType) else thing for thing in outline.foreign]
    names = [f" {type(owner).__name__} {number}" for number, owner in enumerate(owners, 1)]
    return Parts({"": digest, **dict(zip(names, outline.foreign, strict=True))})


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]
