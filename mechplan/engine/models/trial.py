"""The model's own forward pass on a few tokens, with all that it shows. Every check of a model is made of these."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechplan.core.errors import InputError, brief
from mechplan.engine.models.adapter import Adapter, Hook
from mechplan.engine.models.memory import is_out_of_memory
from mechplan.engine.models.turns import wrapped

LENGTH = 7


class BlockCall(NamedTuple):
    arguments: dict[int | str, Any]  # by place or by name
    output: Any


@dataclass
class Trial:
    """`seen` has each hook point's first activation, in the order of firing."""

    tokens: Int[Tensor, "row pos"]
    seen: dict[str, Any] = field(default_factory=dict)
    layers: dict[str, int] = field(default_factory=dict)  # -1 before the first block, and one more after the last
    repeated: set[str] = field(default_factory=set)  # those that fired again, with another value
    calls: dict[int, BlockCall] = field(default_factory=dict)
    logits: Float[Tensor, "row pos vocab"] = field(init=False)
    layer: int = -1  # that is running


def some_tokens(adapter: Adapter, rows: int, length: int = LENGTH, seed: int = 0) -> Int[Tensor, "row pos"]:
    """Ids, so that no check needs a tokenizer. Where there are enough, they avoid the ends, where special ones lie."""
    shape = rows, max(1, min(length, adapter.context))
    margin = adapter.vocab // 16
    return torch.randint(
        margin, adapter.vocab - margin, shape, generator=torch.Generator().manual_seed(seed), device="cpu"
    )


def try_out(
    adapter: Adapter, tokens: Int[Tensor, "row pos"], watch: Iterable[str], edits: Sequence[Hook] = ()
) -> Trial:
    """A pass under these edits, and none of the user's hooks."""
    trial = Trial(tokens)
    with ExitStack() as stack:
        stack.enter_context(adapter.evaluating())
        stack.enter_context(_without_user_hooks(adapter))
        stack.enter_context(adapter.hooked([*edits, *((name, partial(_note, trial, name)) for name in watch)]))
        for layer, block in enumerate(adapter.blocks):
            stack.enter_context(wrapped(block, partial(_enter, trial, layer, adapter.layers)))
        with _explained(), warnings.catch_warnings(action="ignore"):  # they would be about our own edits
            trial.logits = adapter.logits(tokens)
    return trial


def mismatch(found: Float[Tensor, "... width"], expected: Float[Tensor, "... width"]) -> float:
    """The largest error of a vector, as a share of its length."""
    expected = expected.float()
    errors = (found.to(expected) - expected).norm(dim=-1)
    return float((errors / expected.norm(dim=-1).clamp(min=1e-12)).max())


def _note(trial: Trial, name: str, activation: Any, hook: Any) -> None:
    is_tensor = isinstance(activation, Tensor)
    if name not in trial.seen:
        trial.seen[name] = activation.clone() if is_tensor else None
        trial.layers[name] = trial.layer
    elif is_tensor and trial.seen[name] is not None and not _same(trial.seen[name], activation):
        trial.repeated.add(name)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second.to(first), equal_nan=True)


def _enter(trial: Trial, layer: int, layers: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    trial.layer = layer
    output = forward(*args, **kwargs)
    trial.calls[layer] = BlockCall(dict([*enumerate(args), *kwargs.items()]), output)
    trial.layer += layer == layers - 1
    return output


@contextmanager
def _without_user_hooks(adapter: Adapter) -> Iterator[None]:
    """They may expect their own prompts' shape, and would fail on these tokens."""
    with ExitStack() as stack:
        for hooks, key in adapter.user_hooks():
            stack.callback(hooks.__setitem__, key, hooks[key])
            hooks[key] = _nothing
        yield


def _nothing(*_: Any) -> None:
    return None


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # an unknown architecture may fail in any way
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"This model's forward pass fails on a few token ids, under hooks ({type(error).__name__}: "
            f"{brief(str(error), 200)}). Check that model.run_with_cache(tokens) works."
        ) from error
