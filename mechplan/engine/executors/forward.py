"""One forward pass in which rows join at their own layers, and which ends once nothing more is read.

The model's own forward runs. Each block is only told which rows to process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechplan.core.errors import InputError
from mechplan.engine.executors.caches import Past
from mechplan.engine.executors.indices import Indices, upload
from mechplan.engine.executors.visits import Visit, Visits
from mechplan.engine.models.adapter import Adapter
from mechplan.engine.models.blocks import Calling
from mechplan.engine.models.points import never_fires
from mechplan.engine.models.turns import wrapped
from mechplan.engine.session import Session

Tokens = Int[np.ndarray, "row pos"]  # padded on the right
States = Float[Tensor, "row pos width"]


class _Finished(Exception):
    pass


def forward(session: Session, tokens: Tokens, visits: Visits, past: Past, last_layer: int) -> None:
    """Run each row's new tokens after its past, as far as `last_layer`. Rows are in order of their first layer."""
    adapter, rows = session.adapter, visits.rows
    layers = np.arange(adapter.layers)
    active = (np.searchsorted(rows.layer, layers, "right") * (layers <= last_layer)).tolist()
    with ExitStack() as stack:
        stack.enter_context(visiting(adapter, visits))
        for layer, block in enumerate(adapter.blocks[: last_layer + 1]):
            joining = rows[active[layer - 1] : active[layer]] if layer and active[layer - 1] < active[layer] else None
            enter = joining and partial(visits.shelves.of_twins, session.survey.entrance(layer), joining)
            calling = session.survey.calling[layer]
            stack.enter_context(wrapped(block, partial(_block, calling, active[layer], len(rows), enter or None)))
            known = int(joining.known_heads.sum()) if joining else 0
            for projection in adapter.projections(layer, "qkv") if known else ():
                stack.enter_context(wrapped(projection, partial(_all_but_last, known)))
        if last_layer + 1 < adapter.layers:
            stack.enter_context(wrapped(adapter.blocks[last_layer + 1], _finish))
        _trim(stack, adapter, list(visits.at.values()), min(last_layer, adapter.layers - 1), tokens.shape)
        final_states(session, tokens, rows.widths, past, active)


def final_states(
    session: Session, tokens: Tokens, widths: Int[np.ndarray, "row"], past: Past, active: Sequence[int] | None = None
) -> States | None:
    """The states after the final norm, if the pass gets that far. `active` counts the rows that run in each layer."""
    adapter = session.adapter
    seen: list[States] = []

    def finish(state: States, hook: Any) -> None:
        seen.append(state)
        raise _Finished

    mask = upload(_mask(past, widths, tokens.shape[1]), adapter.device)
    with adapter.hooked([(session.survey.final.name, finish)]), suppress(_Finished):
        adapter.forward_with(upload(tokens, adapter.device), mask, past, active or [len(tokens)] * adapter.layers)
    past.width += tokens.shape[1]
    return seen.pop() if seen else None


@contextmanager
def visiting(adapter: Adapter, visits: Visits) -> Iterator[None]:
    ordered = sorted(visits.at.values(), key=lambda visit: visit.point.order)
    try:
        with adapter.hooked([(visit.point.name, visit) for visit in ordered]):
            yield
    finally:
        visits.at.clear()  # they refer back to `visits`, so its shelves would wait for Python's cycle collector
    for visit in ordered:
        if not visit.fired:
            raise InputError(never_fires(visit.point.name))


def _finish(*_: Any, **__: Any) -> None:
    raise _Finished


def _mask(past: Past, widths: Int[np.ndarray, "row"], width: int) -> Bool[np.ndarray, "row column"]:
    columns = np.arange(past.width + width)
    return (columns >= past.pads[:, None]) & (columns < past.width + widths[:, None])


def _block(
    calling: Calling,
    active: int,
    total: int,
    joining: Callable[[int], States] | None,
    run: Callable[..., Any],
    state: States,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not active:
        return calling.skipped(state)
    if joining is None:
        state = state[:active]
    else:
        new = joining(state.shape[1]).to(state.device)
        state = new if len(new) == active else torch.cat([state[: active - len(new)], new])
    if active < total:
        args = tuple(calling.first_rows(place, value, active, total) for place, value in enumerate(args, 1))
        kwargs = {name: calling.first_rows(name, value, active, total) for name, value in kwargs.items()}
    return run(state, *args, **kwargs)


def _all_but_last(count: int, run: Callable[..., Any], state: States) -> Tensor:
    return torch.nn.functional.pad(run(state[:-count]), (0, 0, 0, 0, 0, count))


def _trim(stack: ExitStack, adapter: Adapter, visits: Sequence[Visit], layer: int, shape: tuple[int, ...]) -> None:
    """In the last layer, nothing after attention mixes positions: compute only those that are read."""
    late = [visit for visit in visits if visit.point.layer >= layer]
    needed = np.zeros(shape, dtype=bool)
    for spots in (spots for visit in late for spots in visit.needed):
        needed[spots.row, spots.column] = True
    needed[0, 0] |= not needed.any()
    if layer < 0 or needed.all():
        return
    only = partial(_only, Indices(*needed.nonzero()))
    mlp = getattr(adapter.blocks[layer], "mlp", None)
    inside = {id(module) for module in mlp.modules()} if mlp is not None else set()
    if mlp is not None and not any(id(adapter.points[visit.point.name]) in inside for visit in late):
        stack.enter_context(wrapped(mlp, only))
    for projection in adapter.projections(layer, "o"):
        stack.enter_context(wrapped(projection, only))


def _only(indices: Indices, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or args[0].ndim != 3:
        return run(*args, **kwargs)
    output = run(args[0][indices.on(args[0].device)][None])
    some = output[0] if isinstance(output, tuple) else output
    whole = some.new_zeros(*args[0].shape[:2], some.shape[-1])
    whole[indices.on(whole.device)] = some[0]
    return (whole, *output[1:]) if isinstance(output, tuple) else whole
