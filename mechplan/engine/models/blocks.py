"""How a model calls its blocks, which the fast executor must know to run one on some rows, or not at all."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from mechplan.engine.models.trial import BlockCall


class Calling(NamedTuple):
    shared: frozenset[int | str]  # arguments whose first axis is not for rows, such as a bias for each head
    extras: int | None  # how many values follow the state in a block's output; None if it returns the state alone

    @classmethod
    def of(cls, call: BlockCall, with_fewer_rows: BlockCall) -> Calling:
        others = with_fewer_rows.arguments
        shared = {key for key, value in call.arguments.items() if _is_shared(value, others.get(key))}
        return cls(frozenset(shared), None if isinstance(call.output, Tensor) else len(call.output) - 1)

    def skipped(self, state: Tensor) -> Any:
        """What a block that does nothing returns."""
        return state if self.extras is None else (state, *[None] * self.extras)

    def first_rows(self, key: int | str, value: Any, count: int, total: int) -> Any:
        """A mask or a position embedding, for the first rows only."""
        return value if key in self.shared else _first_rows(value, count, total)


def _is_shared(value: Any, other: Any) -> bool:
    """Whether it has a first axis, and that is no multiple of the rows."""
    pairs = zip(tree_leaves(value), tree_leaves(other), strict=False)
    lengths = [(len(x), len(y)) for x, y in pairs if isinstance(x, Tensor) and isinstance(y, Tensor) and x.ndim > 1]
    return any(ours > 1 and ours != 2 * theirs for ours, theirs in lengths)


def _first_rows(value: Any, count: int, total: int) -> Any:
    if isinstance(value, Tensor):
        each, rest = divmod(len(value), total) if value.ndim > 1 else (0, 1)  # BLOOM's bias has rows times heads
        return value if rest else value[: count * each]
    if type(value) in (tuple, list):
        return type(value)(_first_rows(part, count, total) for part in value)
    if type(value) is dict:
        return {name: _first_rows(part, count, total) for name, part in value.items()}
    return value
