"""Bootstrap intervals, and splits that keep groups whole."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from mechplan.core.errors import InputError

DRAWS = 2000


class Estimate(NamedTuple):
    """A figure with its 95% interval. Each field is a number, or an array of one shape."""

    value: Any
    low: Any
    high: Any

    @classmethod
    def of(cls, value: ArrayLike, draws: Float[np.ndarray, "... draw"]) -> Estimate:
        """From a figure and its bootstrap draws. Draws in which it is undefined are left out."""
        draws = np.where(np.isfinite(draws), draws, np.nan)
        defined = np.isfinite(draws).any(-1)
        quantile = np.nanquantile if np.isnan(draws[defined]).any() else np.quantile
        ends = np.where(defined, quantile(np.where(defined[..., None], draws, 0), [0.025, 0.975], axis=-1), np.nan)
        return cls(*(float(x) if np.ndim(x) == 0 else x for x in (np.asarray(value), *ends)))

    def at(self, index: Any) -> Estimate:
        return Estimate(*(field[index] for field in self))

    def __format__(self, spec: str) -> str:
        if self.value is None or not np.isfinite(self.value):
            return "not measured"
        value, low, high = (format(x, "z" + (spec or ".2f")) for x in self)
        return f"{value} [{low}, {high}]" if np.isfinite(self.low) else f"{value} [no interval]"


def with_intervals(figures: Mapping[str, Any]) -> dict[str, Any]:
    """For a summary: nested estimates as plain values, and under "intervals" their [low, high] in the same shape."""

    def convert(figure: Any, part: Callable[[Estimate], Any]) -> Any:
        if isinstance(figure, Estimate):
            return part(figure)
        return {name: convert(entry, part) for name, entry in figure.items()}

    return {**convert(figures, lambda x: x.value), "intervals": convert(figures, lambda x: np.stack(x[1:], axis=-1))}


class Bootstrap:
    """Resamples of examples, or of whole groups. Conditions that use one object share its resamples.

    Values have the examples on their last axis. NaN marks an example that was not measured.
    """

    def __init__(self, groups: int | Sequence[Hashable], seed: int = 0, draws: int = DRAWS):
        self._group = np.arange(groups) if isinstance(groups, int) else _codes(groups)
        count = int(self._group.max(initial=0)) + 1
        picks = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), size=draws)
        # One group has no spread to resample, and an interval of no width would mislead.
        self._picks = picks.astype(np.float32) * (count > 1)

    def means(self, values: ArrayLike) -> Float[np.ndarray, "... draw"]:
        """The mean in each resample."""
        array = np.asarray(values, dtype=float)
        return _divide(self._totals(np.nan_to_num(array)), self._totals(np.isfinite(array)))

    def mean(self, values: ArrayLike) -> Estimate:
        return Estimate.of(nanmean(values), self.means(values))

    def ratio(self, top: ArrayLike, bottom: ArrayLike) -> Estimate:
        """Mean over mean, on the examples that have both. It has no interval if the bottom may have either sign."""
        top, bottom = np.broadcast_arrays(np.asarray(top, dtype=float), np.asarray(bottom, dtype=float))
        top, bottom = top + 0 * bottom, bottom + 0 * top
        bottoms = self.means(bottom)
        bounded = np.minimum((bottoms > 0).mean(-1), (bottoms < 0).mean(-1)) < 0.025
        draws = np.where(bounded[..., None], _divide(self.means(top), bottoms), np.nan)
        return Estimate.of(mean_ratio(top, bottom), draws)

    def statistic(self, fn: Callable[[Int[np.ndarray, "example"]], ArrayLike]) -> Estimate:
        """Any statistic, as a function of the examples' indices."""
        everyone = np.arange(len(self._group))
        value = np.asarray(fn(everyone), dtype=float)
        resamples = (np.repeat(everyone, picks[self._group].astype(int)) for picks in self._picks)
        draws = [np.asarray(fn(rows), dtype=float) if len(rows) else value * np.nan for rows in resamples]
        return Estimate.of(value, np.stack(draws, axis=-1))

    def _totals(self, array: Float[np.ndarray, "... example"]) -> Float[np.ndarray, "... draw"]:
        by_group = np.zeros((self._picks.shape[1], *array.shape[:-1]))
        np.add.at(by_group, self._group, np.moveaxis(array, -1, 0))
        return np.moveaxis(by_group, 0, -1) @ self._picks.T


def nanmean(values: ArrayLike) -> np.ndarray:
    """The mean over the last axis of what was measured, or NaN, without numpy's warning."""
    array = np.asarray(values, dtype=float)
    return _divide(np.nansum(array, -1), np.isfinite(array).sum(-1))


def mean_ratio(top: ArrayLike, bottom: ArrayLike) -> np.ndarray:
    """Mean over mean along the last axis, on the examples that have both."""
    top, bottom = np.asarray(top, dtype=float), np.asarray(bottom, dtype=float)
    return _divide(nanmean(top + 0 * bottom), nanmean(bottom + 0 * top))


def _divide(top: Any, bottom: Any) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(bottom == 0, np.nan, top / bottom) + 0.0


def _codes(groups: Sequence[Hashable]) -> Int[np.ndarray, "example"]:
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(group, len(seen)) for group in groups], dtype=int)


def split(groups: int | Sequence[Hashable], shares: Sequence[float], seed: int = 0) -> list[Int[np.ndarray, "example"]]:
    """The examples' indices in parts of about these shares. No part is empty, and no group is in two."""
    codes = np.arange(groups) if isinstance(groups, int) else _codes(groups)
    count = len(set(codes.tolist()))
    if count < len(shares):
        raise InputError(f"Found {count} group(s) to split in {len(shares)} parts. Add {len(shares) - count} more.")
    sizes = np.maximum(1, np.round(np.array(shares) / sum(shares) * count)).astype(int)
    while sizes.sum() != count:
        sizes[sizes.argmax()] += np.sign(count - sizes.sum())
    parts = np.split(np.random.default_rng(seed).permutation(count), sizes.cumsum()[:-1])
    return [np.flatnonzero(np.isin(codes, part)) for part in parts]
