"""Refusing an edit whose function gives different values for the same input.

The engine calls a function as often as it likes, and compares runs that should differ only in their edits.
"""

from __future__ import annotations

import inspect
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from mechplan.core.edits import Edit
from mechplan.core.errors import InputError, warn

MOST_TRIALS = 24  # for a function that draws random numbers, and may use them only now and then
ROUNDINGS = 4  # some sums on a GPU are made in no fixed order

_PURE: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by id, since a function may not be hashable


def check_pure(edit: Edit, where: str, arguments: Sequence[Tensor]) -> None:
    """Tries a user's function on copies of its first arguments. The random generators are left as they were."""
    known = id(edit.fn) in _PURE
    if edit.is_built_in or id(edit) in _PURE or (known and len(arguments) == 1):
        return
    _check_arguments(edit, len(arguments), where)
    before = Generators(arguments[0].device)
    try:
        first = _tried(edit, arguments)
        draws = Generators(arguments[0].device) != before
        trials = MOST_TRIALS if draws else int(not known)  # a known one may draw for other sources
        steady = all(_same(first, _tried(edit, arguments), exactly=draws) for _ in range(trials))
    finally:
        before.restore()
    if not steady:
        cause = "draws random numbers" if draws else "keeps a state, or draws from a generator of its own"
        raise InputError(
            f'{where}: the edit at "{edit.site.hook}" gave two different values for one input. Its function {cause}, '
            "so cells of a sweep would differ by chance. For Gaussian noise, use mp.noise(site, scale, seed=0). "
            "Draw any other random values once, and pass them as a source: Edit(site, fn, values)."
        )
    _PURE[id(edit)] = edit
    if not draws:
        with suppress(TypeError):  # some functions can't be referred to weakly
            _PURE[id(edit.fn)] = edit.fn


def _check_arguments(edit: Edit, count: int, where: str) -> None:
    if not inspect.isfunction(edit.fn):
        return
    signature = inspect.signature(edit.fn, follow_wrapped=False)
    try:
        signature.bind(*range(count))
    except TypeError:
        raise InputError(
            f'{where}: the function of the edit at "{edit.site.hook}" takes {signature}, and gets the slice and '
            f"{count - 1} source(s). Pass each source after it, as in Edit(site, fn, donor). "
            "A TransformerLens hook goes in as run.edit((name, hook_fn))."
        ) from None


@contextmanager
def warning_of_draws(device: torch.device) -> Iterator[None]:
    """For a pass under raw hooks, which can't be tried apart."""
    before = Generators(device)
    yield
    if Generators(device) != before:
        warn(
            "A hook draws random numbers, so cells of a sweep differ by chance, even where an edit can't reach the "
            "metric. For Gaussian noise that is the same in every pass, use mp.noise(site, scale, seed=0)."
        )


@torch.no_grad()
def _tried(edit: Edit, arguments: Sequence[Tensor]) -> Any:
    found = edit.fn(*(argument.clone() for argument in arguments))
    return found.clone() if isinstance(found, Tensor) else None  # it may be a buffer that the next call alters


def _same(first: Tensor | None, second: Tensor | None, exactly: bool) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return True  # the real call refuses what is no slice
    agree = (first == second) | (first.isnan() & second.isnan())
    if not exactly and first.is_floating_point() and first.device.type != "cpu":
        sizes = first.abs().nan_to_num(posinf=0)
        agree |= (first - second).abs() <= ROUNDINGS * torch.finfo(first.dtype).eps * (sizes + sizes.mean())
    return bool(agree.all())


class Generators:
    """The states of Python's, numpy's and torch's global random generators."""

    def __init__(self, device: torch.device):
        self.device = device
        self.python = random.getstate()
        self.numpy: Any = np.random.get_state()
        self.cpu = torch.get_rng_state()
        self.backend = torch.get_device_module(device) if device.type in ("cuda", "mps", "xpu") else None
        self.on_device = self.backend.get_rng_state(device) if self.backend else self.cpu

    def __eq__(self, other: Any) -> bool:
        in_numpy = all(map(np.array_equal, self.numpy, other.numpy))
        in_torch = self.cpu.equal(other.cpu) and self.on_device.equal(other.on_device)
        return self.python == other.python and in_numpy and in_torch

    def restore(self) -> None:
        if Generators(self.device) == self:
            return
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.backend:
            self.backend.set_rng_state(self.on_device, self.device)
