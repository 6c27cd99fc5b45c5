"""Choosing some of the examples, as numpy would."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

from mechplan.core.errors import InputError, brief

Which: TypeAlias = "int | slice | Iterable[int] | Iterable[bool]"


class OutOfRange(InputError, IndexError):
    """An IndexError too, which is what ends a `for` loop over prompts or pairs."""


def checked_layers(layers: Iterable[int] | None, count: int, name: str = "layers") -> list[int]:
    """Each of these layers once, or all `count` of a model's. `name` is the argument or flag that gave them."""
    fix = f"Choose among this model's layers, 0 to {count - 1}."
    if not isinstance(layers, Iterable | None) or isinstance(layers, str):
        raise InputError(f"{name} is a list of layers: found {brief(layers)}. {fix}")
    chosen = list(range(count) if layers is None else layers)
    if not chosen:
        raise InputError(f"{name} is empty. {fix}")
    if wrong := [layer for layer in chosen if layer not in range(count)]:
        raise InputError(f"{name}: there is no layer {wrong[0]}. {fix}")
    return list(dict.fromkeys(map(int, chosen)))


def indices(which: Which, count: int) -> list[int]:
    """The examples that a number, a slice, a list of numbers or a mask picks, from `count` of them."""
    chosen = _sliced(which, count) if isinstance(which, slice) else _listed(which, count)
    if not chosen:
        raise InputError(f"The selection {brief(which)} has none of the {count} examples. Choose at least one.")
    return chosen


def _sliced(which: slice, count: int) -> list[int]:
    try:
        return list(range(count)[which])
    except (TypeError, ValueError):
        raise InputError(f"A slice takes whole numbers, and a step that is not 0: found {which}.") from None


def _listed(which: Any, count: int) -> list[int]:
    given = _plain(which)
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [_index(given, count)]
    entries = [_plain(entry) for entry in given]
    if not entries or not all(isinstance(entry, bool) for entry in entries):
        return [_index(entry, count) for entry in entries]
    if len(entries) != count:
        raise InputError(f"The mask has {len(entries)} entries for {count} examples. Give True or False for each.")
    return [index for index, chosen in enumerate(entries) if chosen]


def _plain(value: Any) -> Any:
    """Python's own numbers and lists, from numpy's, torch's, pandas's or xarray's."""
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    return value.tolist() if hasattr(value, "tolist") else value


def _index(entry: Any, count: int) -> int:
    if isinstance(entry, bool) or not isinstance(entry, int):
        raise InputError(
            "Examples are chosen by whole numbers, by a slice, or by a flat mask with True or False for each of the "
            f"{count}: found {brief(entry)}."
        )
    if not -count <= entry < count:
        raise OutOfRange(f"There is no example {entry}. The {count} examples are numbered from 0 to {count - 1}.")
    return entry % count
