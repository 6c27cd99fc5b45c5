"""Whose code something is, and what a function's code reads."""

from __future__ import annotations

import dis
import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module, util
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

# They run models. Their code is known by name, so that a saved run outlives an upgrade.
FRAMEWORKS = frozenset({"accelerate", "mechplan", "numpy", "torch", "transformer_lens", "transformers"})
_STANDARD = sysconfig.get_path("stdlib")
_WRITES = frozenset({"add", "append", "appendleft", "extend", "insert", "update"})
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_LOOKUPS = ("get", "pop", "setdefault")
_HARMLESS = ("COPY_FREE_VARS", "LOAD_CONST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_SMALL_INT", "RESUME", "RETURN_")

Use = Literal["read", "look up", "write"]


def home(thing: Any) -> str:
    """The name of the module that defines a function, a class or an object's class."""
    if isinstance(thing, partial):
        return home(thing.func)
    if isinstance(thing, MethodType):
        return home(thing.__func__)
    if isinstance(thing, FunctionType):  # a decorator copies __module__ from what it wraps
        return str(thing.__globals__.get("__name__"))
    if isinstance(thing, ModuleType):
        return thing.__name__
    return str((thing if isinstance(thing, type) else type(thing)).__module__)


def package(thing: Any) -> str:
    return home(thing).partition(".")[0]


def is_users(thing: Any) -> bool:
    """Whether it comes from a script, a notebook or a module that isn't installed."""
    name = package(thing)
    if name in FRAMEWORKS or name in sys.builtin_module_names:
        return False
    if name == "__main__" or name not in sys.modules:
        return name not in sys.stdlib_module_names
    known = vars(sys.modules[name])
    return _is_users_file(known.get("__file__") or next(iter(known.get("__path__", ())), ""))


def _is_users_file(path: str) -> bool:
    return not (path.startswith(_STANDARD) or "site-packages" in path or "dist-packages" in path)


def is_known_by_name(thing: Any) -> bool:
    name = package(thing)
    return name in FRAMEWORKS or (name in sys.stdlib_module_names and not is_users(thing))


def instructions(code: CodeType) -> str:
    """What the code does, apart from its names, its lines and its docstring."""
    steps = [(step.opname, _argument(step)) for step in dis.get_instructions(code)]
    return repr([code.co_argcount, code.co_kwonlyargcount, code.co_exceptiontable, steps])


def _argument(step: dis.Instruction) -> Any:
    if isinstance(step.argval, CodeType):
        return instructions(step.argval)
    return sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval


def defaults(fn: FunctionType) -> dict[str, Any]:
    names = fn.__code__.co_varnames[: fn.__code__.co_argcount]
    return dict(zip(reversed(names), reversed(fn.__defaults__ or ()), strict=False)) | (fn.__kwdefaults__ or {})


def variables(fn: FunctionType) -> dict[str, Any]:
    """What a function reads from outside itself, under the names that it uses, such as `helpers.scale`."""
    read = {name: value for name, value, use in _uses(fn) if use != "write"}
    return read | (_imported(fn) if is_users(fn) else {})


def only_looked_up(fn: FunctionType) -> set[str]:
    """The dicts among the `variables` that are only ever asked about one key."""
    uses = list(_uses(fn))
    return {name for name, _, use in uses if use == "look up"} - {name for name, _, use in uses if use == "read"}


def is_constant(factory: Any) -> bool:
    """Whether it is safe to call, as `float` and `lambda: 0.5` are."""
    if not isinstance(factory, FunctionType):
        return any(factory is kind for kind in (bool, dict, float, int, list, set, str, tuple))
    needs = factory.__code__.co_argcount + factory.__code__.co_kwonlyargcount - len(defaults(factory))
    steps = list(dis.get_instructions(factory))
    named = {step.argval for step in steps if step.opname in (*_GLOBALS, "LOAD_DEREF")}
    return not needs and all(step.opname.startswith(_HARMLESS) for step in steps) and named <= variables(factory).keys()


def _uses(fn: FunctionType) -> Iterator[tuple[str, Any, Use]]:
    closed = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            closed[name] = cell.cell_contents
    shared = fn.__globals__ if is_users(fn) else {}
    for steps in _bodies(fn.__code__):
        for number, step in enumerate(steps):
            scope = shared if step.opname in _GLOBALS else closed if step.opname == "LOAD_DEREF" else {}
            if scope and step.argval in scope:
                yield _followed(step.argval, scope[step.argval], steps[number + 1 :])


def _bodies(code: CodeType) -> Iterator[list[dis.Instruction]]:
    yield [step for step in dis.get_instructions(code) if step.opname not in ("COPY", "EXTENDED_ARG")]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bodies(constant)


def _followed(name: str, value: Any, steps: Sequence[dis.Instruction]) -> tuple[str, Any, Use]:
    """Of `settings.scale`, the scale alone. `seen.append` only writes."""
    for number, step in enumerate(steps):
        adds = step.opname in _ATTRIBUTES and step.argval in _WRITES and isinstance(value, list | set | dict | deque)
        if adds or step.opname == "STORE_ATTR":
            return name, value, "write"
        if step.opname not in _ATTRIBUTES or not _holds(value, step.argval):
            plain = isinstance(value, dict) and not is_users(value)
            return name, value, _use_of_dict(steps[number:]) if plain else "read"
        name = f"{name}.{step.argval}"
        value = vars(value)[step.argval]
    return name, value, "read"


def _use_of_dict(steps: Sequence[dis.Instruction]) -> Use:
    """By the step that takes the dict off the stack. In any doubt, it is read."""
    if steps[0].opname == "CONTAINS_OP" or (steps[0].opname in _ATTRIBUTES and steps[0].argval in _LOOKUPS):
        return "look up"
    above = 0
    for step in steps:
        if step.opname == "SWAP" or step.opcode in dis.hasjrel:
            break
        if above == 1 and step.opname == "STORE_SUBSCR":
            return "write"
        if above == 1 and (step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")):
            return "look up"
        above += dis.stack_effect(step.opcode, step.arg)
        if above <= 0 or step.opname.startswith("UNPACK"):
            break
    return "read"


def _holds(value: Any, name: str) -> bool:
    """Whether the attribute is a plain entry of the object's own."""
    if isinstance(value, type) or (isinstance(value, ModuleType) and not is_users(value)):
        return False
    return name in getattr(value, "__dict__", ()) and not inspect.isdatadescriptor(getattr(type(value), name, None))


def _imported(fn: FunctionType) -> dict[str, Any]:
    """What a function may take from the user's modules that it imports for itself."""
    steps = [step for body in _bodies(fn.__code__) for step in body]
    named = {step.argval for step in steps if step.opname in (*_ATTRIBUTES, "IMPORT_FROM")}
    modules = [_users_module(step.argval) for step in steps if step.opname == "IMPORT_NAME"]
    return {
        f"{module.__name__}.{name}": vars(module)[name]
        for module in filter(None, modules)
        for name in sorted(named & vars(module).keys())
    }


def _users_module(name: str) -> ModuleType | None:
    """Imported now if need be, or it would count only once the function had run."""
    top = name.partition(".")[0]
    with suppress(ImportError, ValueError):
        spec = None if top in sys.modules or top in FRAMEWORKS else util.find_spec(top)
        unloaded = spec is not None and spec.has_location and _is_users_file(spec.origin or "")
        if unloaded or (top in sys.modules and is_users(sys.modules[top])):
            return import_module(name)
    return None
