"""The named parts of a user's function, class or object. A name reads as it would after its owner's."""

from __future__ import annotations

import inspect
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from mechplan.core.store.fingerprint import SIMPLE
from mechplan.core.store.identity import code

# Their objects carry words out, or hold what differs in every process.
OUTLETS = (
    *("_contextvars", "_io", "_pytest", "_thread", "asyncio", "codecs", "concurrent", "contextvars", "gzip", "io"),
    *("ipykernel", "IPython", "ipywidgets", "itertools", "logging", "loguru", "matplotlib", "mlflow"),
    *("multiprocessing", "os", "queue", "ray", "rich", "socket", "structlog", "tempfile", "tensorboardX"),
    *("threading", "torch.utils.tensorboard", "tqdm", "unittest", "wandb"),
)
_OUTLETS = tuple(f"{name}." for name in OUTLETS)
_LABELS = ("attrs", "columns", "coords", "dims", "index", "name", "names")


class Parts(dict[str, Any]):
    """`label` names the whole, wherever it is met. If `loose`, a part that comes or goes is no change."""

    def __init__(self, parts: Mapping[str, Any], label: str = "", loose: bool = False):
        super().__init__(parts)
        self.label = label
        self.loose = loose


@dataclass(frozen=True)
class Unordered:
    """A dict whose order decides nothing. One that was built from a set has another in every process."""

    entries: dict[Any, Any]


def dotted(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {f".{name}": value for name, value in fields.items()}


def of(value: Any) -> Parts:
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, partial):
        return Parts({"": value.func, ".args": value.args, **dotted(value.keywords)})
    if isinstance(value, MethodType | staticmethod | classmethod):
        return Parts({"": value.__func__, ".self": getattr(value, "__self__", None)})
    if isinstance(value, BuiltinMethodType):
        return Parts({"": value.__qualname__, ".self": value.__self__})
    if isinstance(value, property):
        return Parts({"": value.fget})
    if isinstance(value, type):
        return _of_class(value)
    if isinstance(value, ModuleType):
        own = {name: entry for name, entry in vars(value).items() if not name.startswith("__")}
        return Parts(dotted(own), value.__name__) if code.is_users(value) else Parts({"": value.__name__})
    return _of_object(value)


def _label(thing: Any) -> str:
    name = thing.__qualname__.rpartition("<locals>.")[2]
    module = code.home(thing).rpartition(".")[2]
    return name if module == "__main__" else f"{module}.{name}"


def _of_function(fn: FunctionType) -> Parts:
    if not code.is_known_by_name(fn):
        own = {name: value for name, value in vars(fn).items() if not name.startswith("__")}
        named = {"its code": code.instructions(fn.__code__), **code.defaults(fn), **own, **_variables(fn)}
    elif hasattr(fn, "dispatch") and hasattr(fn, "registry"):  # functools.singledispatch
        return Parts({".registry": Unordered(dict(fn.registry))})
    elif hasattr(fn, "__wrapped__"):
        return Parts({"": fn.__wrapped__})
    else:
        named = {"its name": fn.__qualname__, **code.variables(fn)}
    return Parts({f": {name}": value for name, value in named.items()}, f"{_label(fn)}()")


def _variables(fn: FunctionType) -> dict[str, Any]:
    looked_up = code.only_looked_up(fn)
    return {name: Unordered(value) if name in looked_up else value for name, value in code.variables(fn).items()}


def of_member(member: Enum) -> Parts:
    own = {name: value for name, value in vars(member).items() if not (name.startswith("_") and name.endswith("_"))}
    return Parts({".name": member.name, ".value": member.value, "'s class": type(member), **dotted(own)})


def _of_class(cls: type) -> Parts:
    if not code.is_users(cls):
        return Parts({"": cls.__name__})
    members = {name: value for name, value in vars(cls).items() if _is_member(name, value)}
    return Parts({"": cls.__name__, "'s bases": cls.__bases__, **dotted(members)}, _label(cls))


def _is_member(name: str, value: Any) -> bool:
    """Python keeps its own notes under names such as `__doc__`."""
    if name == "_value2member_map_":  # an Enum's cache
        return False
    return not name.startswith("__") or (inspect.isroutine(value) and name not in ("__repr__", "__annotate_func__"))


def _of_object(value: Any) -> Parts:
    kind = {"'s class": type(value)}
    if code.is_users(value):
        return Parts(kind | dotted(fields(value)) | _entries(value) | _as_built_in(value))
    if f"{code.home(value)}.".startswith(_OUTLETS):
        return Parts({"": "an outlet"})
    if hasattr(type(value), "to_numpy"):
        return Parts({"": value.to_numpy(), **dotted(_labels(value))})
    if hasattr(type(value), "get_vocab"):  # a tokenizer, whose settings change as it is used
        return Parts({"": len(value.get_vocab()) if not hasattr(value, "__len__") else len(value)})
    if entries := _entries(value):
        return Parts(entries)
    if not hasattr(value, "__dict__"):
        return Parts(kind | ({} if " at 0x" in repr(value) else {"": repr(value)}))
    # A library's private fields are its caches and connections.
    public = {name: entry for name, entry in vars(value).items() if name[:1] != "_" or name == "__wrapped__"}
    return Parts(kind | dotted(public))


def _as_built_in(value: Any) -> dict[str, Any]:
    """The number or the text that an object of a user's subclass is."""
    return {"": repr(value)} if isinstance(value, SIMPLE) else {}


def _labels(array: Any) -> dict[str, Any]:
    """What `to_numpy` leaves out of a table or a labelled array."""
    found = {name: getattr(array, name) for name in _LABELS if hasattr(type(array), name)}
    labels = {name: label for name, label in found.items() if not callable(label)}
    if "coords" in labels:  # each has coordinates of its own, without end
        labels["coords"] = Unordered({name: [one.dims, one.to_numpy()] for name, one in array.coords.items()})
    return labels


def _entries(value: Any) -> dict[str, Any]:
    if isinstance(value, defaultdict):
        return {"'s entries": defaultdict(value.default_factory, value)}
    if isinstance(value, Mapping):
        return {"'s entries": dict(value)}
    if isinstance(value, set | frozenset):
        return {"'s entries": set(value)}
    return {"'s entries": list(value)} if isinstance(value, list | tuple | deque) else {}


def fields(value: Any) -> dict[str, Any]:
    """All of an object's own, private ones and slots included."""
    slots = [
        name
        for cls in type(value).__mro__
        for name, member in vars(cls).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__") and hasattr(value, name)
    ]
    return {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})
