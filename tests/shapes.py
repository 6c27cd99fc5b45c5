"""Checks mechplan's jaxtyping annotations as its functions are called.

jaxtyping's own import hook wraps every function in a closure, which would change the identity of saved runs, and
checks every type, which would answer bad input before our messages do. This one checks only dtypes and shapes.
"""

import functools
import inspect
import random
import sys
from collections import Counter
from importlib.machinery import PathFinder, SourceFileLoader
from types import FunctionType
from typing import get_args

import numpy as np
from beartype.door import is_bearable
from jaxtyping import AbstractArray, jaxtyped

CALLS = 10  # of each function in each test, so that loops stay quick
calls = Counter()


class ShapeError(AssertionError):
    pass


def has_shape(hint):
    if isinstance(hint, type) and issubclass(hint, AbstractArray):
        return True
    return any(map(has_shape, get_args(hint)))


def shaped_hints(fn):
    hints = {}
    for name, hint in fn.__annotations__.items():
        try:
            hint = eval(hint, fn.__globals__) if isinstance(hint, str) else hint
        except (NameError, TypeError):  # a class that is still being defined, or a hint that only mypy can read
            continue
        if has_shape(hint):
            hints[name] = hint
    return hints


def check(fn, name, value, hint):
    if isinstance(value, np.generic):  # what numpy gives for an array with no axes
        value = np.asarray(value)
    state = random.getstate()
    random.seed(0)  # beartype looks at a random entry of a list
    fits = is_bearable(value, hint)
    random.setstate(state)
    if not fits:
        found = f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else f"{value!r:.200}"
        raise ShapeError(f"{fn.__module__}.{fn.__qualname__}: {name} is {found}, and not {hint}")


def call(fn, hints, /, *args, **kwargs):
    calls[fn] += 1
    if calls[fn] > CALLS:
        return fn(*args, **kwargs)
    result = fn(*args, **kwargs)  # first, so that bad input gets its own message
    bound = inspect.signature(fn).bind(*args, **kwargs)
    with jaxtyped("context"):  # in which an axis's name has one size
        for name, value in {**bound.arguments, "return": result}.items():
            is_many = name != "return" and bound.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            for one in (value if is_many else [value]) if name in hints else ():
                check(fn, name, one, hints[name])
    return result


def _forward(*args, **kwargs):
    return checked_call(*args, **kwargs)


def checked(fn):
    """`fn` with its shapes checked, and with the same name, defaults and closure: none."""
    hints = {} if fn.__closure__ or inspect.isgeneratorfunction(fn) else shaped_hints(fn)
    if not hints:
        return fn
    names = {"__name__": fn.__module__, "checked_call": functools.partial(call, fn, hints)}
    wrapper = functools.update_wrapper(FunctionType(_forward.__code__, names, None, fn.__defaults__), fn)
    wrapper.__kwdefaults__ = fn.__kwdefaults__
    wrapper.__signature__ = inspect.signature(fn)
    del wrapper.__wrapped__
    return wrapper


def wrap_members(owner, module):
    for name, member in list(vars(owner).items()):
        if isinstance(member, staticmethod | classmethod) and inspect.isfunction(member.__func__):
            setattr(owner, name, type(member)(checked(member.__func__)))
        elif type(member) is property and inspect.isfunction(member.fget):
            setattr(owner, name, member.getter(checked(member.fget)))
        elif isinstance(member, functools.cached_property):
            member.func = checked(member.func)
        elif inspect.isfunction(member) and member.__module__ == module:
            setattr(owner, name, checked(member))
        elif inspect.isclass(member) and inspect.ismodule(owner) and member.__module__ == module:
            wrap_members(member, module)


class Loader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        wrap_members(module, module.__name__)


class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target) if name.startswith("mechplan.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = Loader(name, spec.origin)
        return spec

    @classmethod
    def find_distributions(cls, *args, **kwargs):
        return ()  # or each would be listed twice


def pytest_runtest_setup():
    calls.clear()


sys.meta_path.insert(0, Finder)
