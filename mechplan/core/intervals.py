"""95% intervals that cover at small sizes. Groups of examples are the independent units."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri, stdtrit

from mechplan.core.errors import InputError
from mechplan.core.groups import Groups, Rows, numbered, warn_if_few
from mechplan.core.stats import Estimate, divide, mean_ratio, nanmean

TAIL = 0.025
Z = float(ndtri(1 - TAIL))
DRAWS = 2000
SIGN_FLIPS = 999
FALSE_ALARMS = 0.03  # of the band; under 5%, since it takes noise to be symmetric
FLIPPED_CELLS = 4096  # at a time, each under all the flips

Values = Float[np.ndarray, "*cell example"]
ByGroup = Float[np.ndarray, "*cell group"]


class Intervals:
    """Makes an `Estimate`, with a 95% interval, from a value for each example.

    `groups` names each example's group, as `run.groups` does, or counts examples that stand alone. Only groups are
    taken to be independent. Values have the examples on their last axis, and NaN marks one that was not measured.
    `seed` and `draws` are for the bootstrap, in which more draws take longer and give steadier bounds.

    >>> from mechplan.toolkit import Intervals
    >>> intervals = Intervals(10)
    >>> print(intervals.rate([1] * 8 + [0] * 2))
    0.80 [0.49, 0.94]
    >>> print(intervals.mean(range(10)))
    4.50 [2.33, 6.67]
    """

    def __init__(self, groups: Groups, seed: int = 0, draws: int = DRAWS):
        self._group = numbered(groups)
        self._count = int(self._group.max(initial=0)) + 1
        self._seed = seed
        self._draws = draws

    def warn_if_few(self, kind: str = "examples") -> None:
        """Warn where there are too few groups to rely on. `kind` is the word for the examples."""
        warn_if_few(self._group.tolist(), kind)

    def mean(self, values: ArrayLike) -> Estimate:
        """The mean of `values`, with Student's interval, made longer on the side to which they are skewed."""
        return self.ratio(values, 1.0)

    def ratio(self, top: ArrayLike, bottom: ArrayLike) -> Estimate:
        """The mean of `top` over the mean of `bottom`, on the examples that have both, by Fieller's method.

        It has no interval if the bottom may have either sign.
        """
        top, bottom = _on_the_same_examples(top, bottom)
        value = mean_ratio(top, bottom)
        size = nanmean(bottom)[..., None]
        errors = divide(self._errors(top - value[..., None] * bottom), size)
        bottom_errors = divide(self._errors(bottom), size)
        t = _student(self._worth_in_groups(top))
        # The bounds are where top - bound * bottom is just distinguishable from 0: the roots of a quadratic.
        square = 1 - t**2 * (bottom_errors**2).sum(-1)
        square = np.where(square > 0, square, np.nan)
        centre = -(t**2) * (errors * bottom_errors).sum(-1) / square
        half = np.sqrt(centre**2 + t**2 * (errors**2).sum(-1) / square)
        stretch = _skew(errors) * (2 * t**2 + 1) / (6 * t)  # Johnson's (1978) correction
        low = value + (centre - half) * (1 + np.maximum(0, -stretch))
        high = value + (centre + half) * (1 + np.maximum(0, stretch))
        return Estimate.of(value, low, high)

    def rate(self, values: ArrayLike) -> Estimate:
        """The mean of `values` from 0 to 1, with Wilson's interval for the independent trials that they are worth."""
        shares = np.asarray(values, dtype=float)
        if ((shares < -1e-9) | (shares > 1 + 1e-9)).any():
            found = f"from {np.nanmin(shares):g} to {np.nanmax(shares):g}"
            raise InputError(f"A rate is of values from 0 to 1: found values {found}. Use mean for others.")
        value = nanmean(shares)
        spread = Z**2 / self._trials(shares)
        centre = (value + spread / 2) / (1 + spread)
        half = np.sqrt(spread * value * (1 - value) + spread**2 / 4) / (1 + spread)
        return Estimate.of(value, np.clip(centre - half, 0, value), np.clip(centre + half, value, 1))

    def statistic(self, fn: Callable[[Rows], ArrayLike]) -> Estimate:
        """Any statistic, by the bootstrap: `fn` computes it from an array of examples' indices.

        Draws in which it is undefined are left out. For a bounded one such as an AUROC, pass the result to `within`:
        every draw may give the same value.
        """
        everyone = np.arange(len(self._group))
        value = np.asarray(fn(everyone), dtype=float)
        if self._count < 2:
            return Estimate.of(value, value * np.nan, value * np.nan)
        chances = np.full(self._count, 1 / self._count)
        picks = np.random.default_rng(self._seed).multinomial(self._count, chances, size=self._draws)
        draws = [np.asarray(fn(np.repeat(everyone, times[self._group])), dtype=float) for times in picks]
        # Hesterberg's (2015) expanded percentiles: plain ones are too narrow for few groups.
        tail = float(ndtr(-_student(self._count) * np.sqrt(self._count / (self._count - 1))))
        return Estimate.of(value, *_quantiles(np.stack(draws, axis=-1), [tail, 1 - tail]))

    def among(self, estimate: Estimate) -> Estimate:
        """An `estimate` of several values, with intervals long enough to hold for all at once (Bonferroni)."""
        value, low, high = estimate
        looks = max(1, int(np.isfinite(value).sum()))
        factor = _student(self._count, TAIL / looks) / _student(self._count)
        return Estimate.of(value, value + (low - value) * factor, value + (high - value) * factor)

    def with_unseen(
        self, estimate: Estimate, least: ArrayLike, most: ArrayLike, values: ArrayLike | None = None
    ) -> Estimate:
        """An `estimate`, widened for a rare kind of outcome that may not have come up.

        It is for outcomes of a few kinds, whose mean lies from `least` to `most`. Give its `values` if some are NaN:
        then only the groups that were measured count.
        """
        value, low, high = estimate
        seen = self._count if values is None else (self._totals(np.isfinite(values)) > 0).sum(-1)
        share = Z**2 / (seen + Z**2)  # Wilson's bound on what was never seen
        low = np.minimum(low, value + share * (least - value))
        high = np.maximum(high, value + share * (most - value))
        return Estimate.of(value, low, high)

    def within(self, estimate: Estimate, least: float, most: float, values: ArrayLike | None = None) -> Estimate:
        """An `estimate` that must lie from `least` to `most`, such as a difference of rates, with its bounds cut there.

        Where all the examples agreed, it allows for an outcome that none of them showed. `values` is as in
        `with_unseen`.
        """
        value, low, high = estimate
        opened = self.with_unseen(estimate, least, most, values)
        has_no_width = np.subtract(high, low) < 1e-9
        bounds = np.where(has_no_width, opened[1:], (low, high))
        return Estimate.of(value, *np.clip(bounds, least, most))

    def _trials(self, shares: Values) -> Float[np.ndarray, "*cell"]:
        """After Korn and Graubard (1998). Single trials give their own number."""
        count = np.isfinite(shares).sum(-1)
        groups = self._worth_in_groups(shares)
        value = nanmean(shares)
        variance = (self._errors(shares) ** 2).sum(-1) * divide(count - 1, count)
        worth = divide(value * (1 - value), variance)
        worth = np.where(
            is_binary(shares),
            np.minimum(worth, count) * (_student(count) / _student(groups)) ** 2,
            worth * (Z / _student(groups)) ** 2,
        )
        return np.where(variance > 1e-20, worth, np.where(groups > 1, groups, np.nan))

    def _errors(self, values: Values) -> ByGroup:
        """Each group's part in the mean's error. The squares sum to its variance, without bias (CR2)."""
        sizes = self._totals(np.isfinite(values))
        count = sizes.sum(-1, keepdims=True)
        residuals = self._totals(np.nan_to_num(values - nanmean(values)[..., None]))
        return divide(residuals, np.sqrt(count * (count - sizes)))

    def _worth_in_groups(self, values: Values) -> Float[np.ndarray, "*cell"]:
        """The number of groups that were measured, or fewer if they differ in size (Bell and McCaffrey, 2002)."""
        sizes = self._totals(np.isfinite(values))
        shares = divide(sizes, sizes.sum(-1, keepdims=True))
        weights = divide(shares**2, 1 - shares)
        return 1 + divide(1, (shares**2).sum(-1) + weights.sum(-1) ** 2 - (weights**2).sum(-1))

    def _totals(self, values: Values | Bool[np.ndarray, "*cell example"]) -> ByGroup:
        if values.shape[-1:] != self._group.shape:
            found = f"Values of shape {values.shape} have the examples on their last axis"
            raise InputError(f"{found}, and the groups are of {len(self._group)}. Give a group for each.")
        if self._count == len(self._group):
            return values.astype(float)
        totals = np.zeros((self._count, *values.shape[:-1]))
        np.add.at(totals, self._group, np.moveaxis(values, -1, 0))
        return np.moveaxis(totals, 0, -1)


class SweepIntervals(Intervals):
    """Also says which of a sweep's cells stand out from noise."""

    def band(self, slices: Iterable[Float[np.ndarray, "cell example"]]) -> float:
        """What a cell's `consistency` must exceed to stand out from noise, allowing for all the cells of a sweep.

        `slices` are the sweep's changes, some cells at a time, as arrays (cell, example). The threshold is what the
        best cell stays under in 97% of random flips of each group's sign.
        """
        random = np.random.default_rng(self._seed)
        signs = random.choice(np.array([-1, 1], dtype=np.float32), (self._count, SIGN_FLIPS))
        best = np.zeros(SIGN_FLIPS)
        for values in slices:
            totals = self._unit_totals(values).astype(np.float32)
            totals = totals[totals.any(-1)]
            for first in range(0, len(totals), FLIPPED_CELLS):
                best = np.maximum(best, np.abs(totals[first : first + FLIPPED_CELLS] @ signs).max(0))
        return float(np.quantile(best, 1 - FALSE_ALARMS, method="higher")) + 1e-4  # a tie doesn't clear it

    def consistency(self, values: Values) -> Float[np.ndarray, "*cell"]:
        """For each cell of `values`, how far its groups agree in size and sign. It rises with Student's |t|."""
        return np.abs(self._unit_totals(values).sum(-1))

    def _unit_totals(self, values: Values) -> ByGroup:
        totals = self._totals(np.nan_to_num(values))
        return np.nan_to_num(divide(totals, np.linalg.norm(totals, axis=-1, keepdims=True)))


def is_binary(values: Values) -> Bool[np.ndarray, "*cell"]:
    return ((values == 0) | (values == 1) | np.isnan(values)).all(-1)


def _on_the_same_examples(top: ArrayLike, bottom: ArrayLike) -> tuple[Values, Values]:
    top = np.asarray(top, dtype=float)
    bottom = np.asarray(bottom, dtype=float)
    return top + 0 * bottom, bottom + 0 * top


def _student(groups: Any, tail: float = TAIL) -> Any:
    """NaN for one group, which has no spread."""
    distinct, where = np.unique(groups, return_inverse=True)
    return stdtrit(np.where(distinct > 1, distinct - 1, np.nan), 1 - tail)[where].reshape(np.shape(groups))


def _skew(errors: ByGroup) -> Float[np.ndarray, "*cell"]:
    return np.nan_to_num(divide((errors**3).sum(-1), (errors**2).sum(-1) ** 1.5))


def _quantiles(draws: Float[np.ndarray, "*cell draw"], shares: list[float]) -> Float[np.ndarray, "share *cell"]:
    draws = np.where(np.isfinite(draws), draws, np.nan)
    defined = np.isfinite(draws).any(-1)
    return np.where(defined, np.nanquantile(np.where(defined[..., None], draws, 0), shares, axis=-1), np.nan)
