"""A figure with its interval, and means of what was measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mechplan.core.errors import InputError, brief

MOST_DECIMALS = 6


class Estimate(NamedTuple):
    """A `value` with the bounds `low` and `high` of its 95% interval. They are numbers, or arrays of one shape.

    `Estimate()` is a value that was not measured.

    >>> from mechplan.toolkit import Estimate
    >>> print(Estimate(0.92, 0.88, 0.95))
    0.92 [0.88, 0.95]
    >>> both = Estimate.of([0.9, 0.1], [0.8, 0.0], [1.0, 0.2])
    >>> print(both.named(["heads", "random"])["random"])
    0.10 [0.00, 0.20]
    """

    value: Any = math.nan
    low: Any = math.nan
    high: Any = math.nan

    @classmethod
    def of(cls, value: ArrayLike, low: ArrayLike, high: ArrayLike) -> Estimate:
        """An estimate whose `value`, `low` and `high` are made numpy arrays, or floats where they have no axes."""
        fields: list[Any] = [np.asarray(field) for field in (value, low, high)]
        return cls(*(field if field.ndim else float(field) for field in fields))

    def at(self, index: Any) -> Estimate:
        """The estimate or estimates at a numpy `index`."""
        return Estimate(*(field[index] for field in self))

    def named(self, names: Iterable[str]) -> dict[str, Estimate]:
        """A dict of the estimates along the first axis, under these `names`."""
        return {name: self.at(number) for number, name in enumerate(names)}

    def __str__(self) -> str:
        return repr(self) if np.ndim(self.value) else format(self)

    def __format__(self, spec: str) -> str:
        if self.value is None or not np.isfinite(self.value):
            return "not measured"
        value, low, high = (format(x, "z" + (spec or f".{decimals(self)}f")) for x in self)
        return f"{value} [{low}, {high}]" if np.isfinite(self.low) else f"{value} [no interval]"


def decimals(estimate: Estimate, least: int = 2) -> int:
    """Enough to show two digits of a small figure, and to tell its bounds apart."""
    size = np.fmax.reduce(np.abs(estimate), axis=None, initial=0)
    width = np.fmax.reduce(np.subtract(estimate.high, estimate.low), axis=None, initial=0)
    width *= width > 1e-4 * size  # less is float32's rounding
    needed = [digits - 1 - math.floor(math.log10(x)) for x, digits in ((size, 2), (width, 1)) if 0 < x < math.inf]
    return max([least, *(count for count in needed if count <= MOST_DECIMALS)])  # past that, it is rounding


def with_intervals(figures: Mapping[str, Any]) -> dict[str, Any]:
    """For a report's summary: nested dicts of estimates, `figures`, as plain values.

    The key "intervals" is added, with their [low, high] nested in the same way.

    >>> from mechplan.toolkit import Estimate, with_intervals
    >>> with_intervals({"accuracy": Estimate(0.9, 0.8, 1.0)})
    {'accuracy': 0.9, 'intervals': {'accuracy': array([0.8, 1. ])}}
    """

    def convert(figure: Any, part: Callable[[Estimate], Any]) -> Any:
        if isinstance(figure, Estimate):
            return part(figure)
        if not isinstance(figure, Mapping):
            raise InputError(f"Found {brief(figure)} among the estimates. Put plain values beside with_intervals(...).")
        return {name: convert(entry, part) for name, entry in figure.items()}

    return {**convert(figures, lambda x: x.value), "intervals": convert(figures, lambda x: np.stack(x[1:], axis=-1))}


def nanmean(values: ArrayLike) -> np.ndarray:
    """The mean of `values` over their last axis, leaving out NaN. Where all are NaN so is it, with no warning.

    >>> from mechplan.toolkit import nanmean
    >>> nanmean([[1, float("nan"), 3], [float("nan")] * 3])
    array([ 2., nan])
    """
    array = np.asarray(values, dtype=float)
    return divide(np.nansum(array, -1), np.isfinite(array).sum(-1))


def mean_ratio(top: ArrayLike, bottom: ArrayLike) -> np.ndarray:
    """Mean over mean along the last axis, on the examples that have both."""
    top, bottom = np.asarray(top, dtype=float), np.asarray(bottom, dtype=float)
    return divide(nanmean(top + 0 * bottom), nanmean(bottom + 0 * top))


def divide(top: Any, bottom: Any) -> np.ndarray:
    """NaN where the bottom is 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(bottom == 0, np.nan, top / bottom) + 0.0
