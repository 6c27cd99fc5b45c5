"""One forward pass in which rows join at their own layers, and which ends once nothing more is read.

The model's own forward runs. Each block is only told which rows to process.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechplan.engine.executors.caches import Past
from mechplan.engine.executors.hooks import Row, Visit, as_hooks, check_fired, visits
from mechplan.engine.models.adapter import Adapter, wrapped
from mechplan.engine.models.survey import Point, Survey

Entry = tuple[int, Float[Tensor, "pos width"] | None]  # a row's first layer, and the residual that enters it


class _Finished(Exception):
    pass


def forward(
    adapter: Adapter,
    survey: Survey,
    tokens: Sequence[Sequence[int]],
    rows: Sequence[Row],
    entries: Sequence[Entry],
    past: Past,
    last_layer: int,
) -> None:
    """Run each row's new tokens after its past. Rows are in order of their first layer."""
    width = max(map(len, tokens))
    padded = torch.tensor([[*row, *[0] * (width - len(row))] for row in tokens], device=adapter.device)
    active = [sum(first <= layer for first, _ in entries) * (layer <= last_layer) for layer in range(adapter.layers)]
    planned = visits(rows)
    with ExitStack() as stack:
        stack.enter_context(adapter.hooked([*as_hooks(planned), (survey.final.name, _finish)]))
        for layer, block in enumerate(adapter.blocks):
            joining = [state for first, state in entries if first == layer and state is not None]
            step = _finish if layer > last_layer else partial(_block, active[layer], len(rows), joining)
            stack.enter_context(wrapped(block, step))
            known = sum(row.known_heads for row, (first, _) in zip(rows, entries, strict=True) if first == layer)
            for projection in adapter.projections(layer, "qkv") if known else ():
                stack.enter_context(wrapped(projection, partial(_all_but_last, known)))
        _trim(stack, adapter, planned, min(last_layer, adapter.layers - 1), width)
        with suppress(_Finished):
            adapter.forward_with(padded, _mask(past, tokens, width).to(adapter.device), past, active)
    check_fired(planned)
    past.width += width


def _finish(*_: Any, **__: Any) -> None:
    raise _Finished


def _mask(past: Past, tokens: Sequence[Sequence[int]], width: int) -> Bool[Tensor, "row column"]:
    columns = torch.arange(past.width + width)
    ends = torch.tensor([past.width + len(row) for row in tokens])
    return (columns >= torch.tensor(past.pads)[:, None]) & (columns < ends[:, None])


def _block(
    active: int,
    total: int,
    joining: Sequence[Float[Tensor, "pos width"]],
    run: Callable[..., Any],
    state: Float[Tensor, "row pos width"],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not active:
        return state
    state = state[: active - len(joining)]
    if joining:
        new = torch.nn.utils.rnn.pad_sequence(list(joining), batch_first=True).to(state.device)
        state = torch.cat([state, torch.nn.functional.pad(new, (0, 0, 0, state.shape[1] - new.shape[1]))])
    if active < total:
        args, kwargs = _first_rows(args, active, total), _first_rows(kwargs, active, total)
    return run(state, *args, **kwargs)


def _first_rows(value: Any, count: int, total: int) -> Any:
    """Masks and position embeddings, for the first rows only."""
    if isinstance(value, Tensor):
        return value[:count] if value.ndim > 1 and len(value) == total else value
    if type(value) in (tuple, list):
        return type(value)(_first_rows(part, count, total) for part in value)
    if type(value) is dict:
        return {name: _first_rows(part, count, total) for name, part in value.items()}
    return value


def _all_but_last(count: int, run: Callable[..., Any], state: Float[Tensor, "row pos width"]) -> Tensor:
    return torch.nn.functional.pad(run(state[:-count]), (0, 0, 0, 0, 0, count))


def _trim(stack: ExitStack, adapter: Adapter, planned: Mapping[Point, Visit], layer: int, width: int) -> None:
    """In the last layer, nothing after attention mixes positions: compute only those that are read."""
    if layer < 0 or width == 1:
        return
    late = {point: visit for point, visit in planned.items() if point.layer >= layer}
    needed = {(n, p - row.start) for visit in late.values() for n, row, _, positions in visit.taps for p in positions}
    for visit in late.values():
        for n, row, change, first, last in visit.changes:
            if not change.divisible:
                needed.update((n, p - row.start) for p in change.positions[first:last])
    only = partial(_only, tuple(torch.tensor(sorted(needed) or [(0, 0)]).T))
    mlp = getattr(adapter.blocks[layer], "mlp", None)
    inside = {id(module) for module in mlp.modules()} if mlp is not None else set()
    if mlp is not None and not any(id(adapter.points[point.name]) in inside for point in late):
        stack.enter_context(wrapped(mlp, only))
    for projection in adapter.projections(layer, "o"):
        stack.enter_context(wrapped(projection, only))


def _only(index: tuple[Tensor, ...], run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or args[0].ndim != 3:
        return run(*args, **kwargs)
    output = run(args[0][index][None])
    some = output[0] if isinstance(output, tuple) else output
    whole = some.new_zeros(*args[0].shape[:2], some.shape[-1])
    whole[index] = some[0]
    return (whole, *output[1:]) if isinstance(output, tuple) else whole
