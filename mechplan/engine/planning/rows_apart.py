"""Refusing a `batched=True` function whose result for one example depends on the others in its block.

Such a function gives plausible numbers, which change with the size of the block. So it is tried once, on a real block
and on one that holds the first example in every row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from mechplan.core.errors import InputError
from mechplan.core.metrics import Metric
from mechplan.engine.planning.jobs import Change, Constant
from mechplan.engine.planning.purity import check_pure

_APART: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by id, since a function may not be hashable


def check_edit_apart(change: Change, where: str, current: Tensor, inputs: Sequence[Tensor]) -> None:
    edit = change.edit
    if edit.batched and not edit.is_built_in and id(edit.fn) not in _APART:
        check_pure(edit, where, [current, *inputs])  # first, or chance would pass for mixing
        pairs = zip(change.inputs, inputs, strict=True)
        shared = [isinstance(given, Constant) and value.ndim == given.values[0].ndim for given, value in pairs]
        _check(edit.fn, [current, *inputs], [False, *shared], f'The edit at "{edit.site.hook}"')


def check_metric_apart(metric: Metric, values: Sequence[Any]) -> None:
    if metric.batched and id(metric.fn) not in _APART:
        _check(metric.fn, values, [False] * len(values), f'The metric "{metric.name}"')


@torch.no_grad()
def _check(fn: Callable[..., Any], arguments: Sequence[Any], shared: Sequence[bool], name: str) -> None:
    """A `shared` argument has no axis for examples."""
    count = len(arguments[0])
    if count < 2:
        return
    copies = [x if whole else _first_in_every_row(x) for x, whole in zip(arguments, shared, strict=True)]
    real = _rows(fn, arguments)
    alike = _rows(fn, copies)
    if real is None or alike is None or len(real) != count or real.shape != alike.shape:
        return  # the real call refuses it
    rounding = max(1e-3, 4 * torch.finfo(real.dtype).eps) * float(real[0].abs().nan_to_num(posinf=0).max())
    if ((alike - real[:1]).abs() > rounding).any():
        raise InputError(
            f"{name} gives one example another value when the others in its block change. With batched=True, the "
            "first axis is for examples: treat each row apart, or leave batched out."
        )
    if (real != real[:1]).any():  # rows that are all alike show nothing
        with suppress(TypeError):  # some functions can't be referred to weakly
            _APART[id(fn)] = fn


def _first_in_every_row(block: Any) -> Any:
    return block[:1].expand_as(block) if isinstance(block, Tensor) else [block[0]] * len(block)


def _rows(fn: Callable[..., Any], arguments: Sequence[Any]) -> Tensor | None:
    returned = fn(*map(_copied, arguments))
    try:
        rows = torch.as_tensor(returned).to("cpu", copy=True)
    except (TypeError, ValueError, RuntimeError):
        return None
    return (rows if rows.is_floating_point() else rows.float()) if rows.ndim and rows.numel() else None


def _copied(block: Any) -> Any:
    if isinstance(block, Tensor):
        return block.clone(memory_format=torch.contiguous_format)
    return [entry.clone() if isinstance(entry, Tensor) else entry for entry in block]
