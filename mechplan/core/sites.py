"""Where to read or edit: a hook point, its heads and its positions."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from mechplan.core.errors import InputError, brief
from mechplan.core.positions import Position, Span, as_span

if TYPE_CHECKING:
    from mechplan.engine.run import Run

LOGITS = "logits"
FINAL = "unembed.hook_in"

Heads: TypeAlias = "int | Iterable[int] | None"


@dataclass(frozen=True, init=False)
class Site:
    """Any TransformerLens hook point, by its full name or by its name within a layer.

    The slice at a site is one example's activation, with the axes (position, [head,] ...).
    """

    hook: str
    heads: tuple[int, ...] | None
    pos: Span

    def __init__(self, hook: str, layer: int | None = None, heads: Heads = None, pos: Position = None):
        name = hook if layer is None else f"blocks.{_index(layer, 'layer')}.{hook}"
        object.__setattr__(self, "hook", name)
        object.__setattr__(self, "heads", None if heads is None else whole_numbers(heads, "head"))
        object.__setattr__(self, "pos", as_span(pos))

    def at(self, pos: Position) -> Site:
        """The same site at other positions."""
        return Site(self.hook, heads=self.heads, pos=pos)


@dataclass(frozen=True)
class Source:
    """A site in a particular run, from `run.at(site)`. An edit or a metric can read it."""

    run: Run
    site: Site


def _index(value: Any, what: str) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < 0:
        raise InputError(f"A {what} is a whole number, counted from 0: found {brief(value)}.")
    return operator.index(value)


def whole_numbers(given: Any, what: str) -> tuple[int, ...]:
    many = isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0
    found = tuple(_index(one, what) for one in (given if many else [given]))
    if not found or len(set(found)) < len(found):
        raise InputError(f"Name at least one {what}, and each once: found {brief(list(found))}.")
    return found


def resid(layer: int, pos: Position = None) -> Site:
    """The residual stream entering a layer (`hook_resid_pre`)."""
    return Site("hook_resid_pre", layer, pos=pos)


def attn_out(layer: int, pos: Position = None) -> Site:
    """What a layer's attention adds to the residual stream."""
    return Site("hook_attn_out", layer, pos=pos)


def mlp_in(layer: int, pos: Position = None) -> Site:
    """An MLP's input, after its norm."""
    return Site("mlp.hook_in", layer, pos=pos)


def mlp_out(layer: int, pos: Position = None) -> Site:
    """What a layer's MLP adds to the residual stream."""
    return Site("hook_mlp_out", layer, pos=pos)


def head(layer: int, heads: Heads = None, pos: Position = None) -> Site:
    """Attention heads' outputs (`hook_z`)."""
    return Site("attn.hook_z", layer, heads, pos)


def query(layer: int, heads: Heads = None, pos: Position = None) -> Site:
    """Queries, before any rotary embedding."""
    return Site("attn.hook_q", layer, heads, pos)


def key(layer: int, heads: Heads = None, pos: Position = None) -> Site:
    """Keys, before any rotary embedding. With grouped queries, `heads` counts key/value groups."""
    return Site("attn.hook_k", layer, heads, pos)


def value(layer: int, heads: Heads = None, pos: Position = None) -> Site:
    """Values. With grouped queries, `heads` counts key/value groups."""
    return Site("attn.hook_v", layer, heads, pos)


def pattern(layer: int, heads: Heads = None, pos: Position = None) -> Site:
    """Attention weights, as (query position, head, key position)."""
    return Site("attn.hook_pattern", layer, heads, pos)


def final(pos: Position = -1) -> Site:
    """The state after the final norm."""
    return Site(FINAL, pos=pos)


def logits(pos: Position = -1) -> Site:
    """The model's output, after any soft cap. It can be read, not edited."""
    return Site(LOGITS, pos=pos)
