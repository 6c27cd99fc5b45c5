"""A result's cells, summarised a slice at a time: a map of edges may have millions, and be mapped from a file."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mechplan.core.errors import InputError
from mechplan.core.intervals import Intervals, SweepIntervals, is_binary
from mechplan.core.stats import Estimate, divide, mean_ratio, nanmean
from mechplan.results.values import Values

SLICE_VALUES = 2**16
MOST_SAMPLES = 1000  # in a share that is recognised as one

Cells = Int[np.ndarray, "cell"]  # numbered in the order of the flattened axes
Estimator = Callable[[Values, Intervals, Float[np.ndarray, "cell example"]], Estimate]


class Strongest(NamedTuple):
    labels: dict[str, np.ndarray]  # on each axis
    figures: Estimate
    clear: Bool[np.ndarray, "cell"]


def intervals_of(result: Values) -> SweepIntervals:
    return SweepIntervals(groups(result), result.provenance.get("seed", 0))


def effects(result: Values) -> Float[np.ndarray, "cell"]:
    gaps = _gaps(result)
    return np.concatenate([mean_ratio(_changes(result, some), gaps) for some in _slices(result)])


def estimates(result: Values) -> Estimate:
    """Every cell's effect and bounds."""
    sizes = effects(result)
    measured = np.flatnonzero(~np.isnan(sizes))
    found = np.full((3, len(sizes)), np.nan)
    found[:, measured] = _estimates(result, measured)
    return Estimate(*found)


def strongest(result: Values, count: int) -> Strongest:
    """The measured cells whose effects are largest in size, in order."""
    sizes = np.abs(effects(result))
    cells = np.flatnonzero(np.isfinite(sizes))
    if len(cells) > count:
        cells = cells[sizes[cells] >= np.partition(sizes[cells], -count)[-count]]
    cells = cells[np.argsort(-sizes[cells], kind="stable")[:count]]
    places = zip(result.values.dims[:-1], _places(result, cells), strict=True)
    labels = {str(name): result.values[name].values[place] for name, place in places}
    return Strongest(labels, _estimates(result, cells), clear(result, cells))


def clear(result: Values, cells: Cells) -> Bool[np.ndarray, "cell"]:
    """Which of these cells clear a band that holds for all of the result's at once."""
    if not len(cells) or not zero_is_no_effect(result):
        return np.zeros(len(cells), dtype=bool)
    intervals = intervals_of(result)
    band = intervals.band(_changes(result, some) for some in _slices(result))
    return np.concatenate([intervals.consistency(_changes(result, some)) > band for some in _slices(result, cells)])


def counted(result: Values) -> str:
    named = groups(result)
    return f"{len(named)} examples" + (f" in {len(set(named))} groups" if len(set(named)) < len(named) else "")


def clear_words(result: Values, mark: str, shown: Bool[np.ndarray, "*cell"]) -> str:
    count = math.prod(result.values.shape[:-1])
    if count == 1 or not zero_is_no_effect(result):
        return ""
    if shown.any():
        return f"{mark} marks an effect that is clear, allowing for all {count:,} cells. That means steady, not large."
    return f"None of these effects is clear, allowing for all {count:,} cells."


def noise_words(provenance: Mapping[str, Any]) -> str:
    """A sentence on the noise floor, if there is one."""
    floor = provenance.get("noise_floor")
    if floor is None:
        name = provenance.get("precision")
        return f"Rounding in {name} moved the metric in none of our trials, so its size is unknown." if name else ""
    if "precision" in provenance:
        return f"Rounding in {provenance['precision']} moves one example's metric by about {floor:.2g}."
    # Version 0.1.0 recorded no precision, and measured something else.
    dtype = provenance.get("dtype", "half precision")
    return f"In {dtype}, an edit that changes nothing moves the metric by up to {floor:.2g}."


def groups(result: Values) -> Sequence[Hashable]:
    """By the examples' ids where it has them, since a user may keep some examples and all of the provenance."""
    ids = result.values["example"].values.tolist()
    named = result.provenance.get("groups")
    if named is None:
        return range(len(ids))
    if "grouped" in result.provenance:
        group_of = dict(zip(result.provenance["grouped"], named, strict=True))
        return [group_of.get(name, (name,)) for name in ids]
    if len(named) != len(ids):
        raise InputError(f'The result has {len(ids)} examples, and provenance["groups"] {len(named)}. Give one each.')
    return list(named)


def _estimates(result: Values, cells: Cells) -> Estimate:
    intervals = intervals_of(result)
    estimate = _estimator(result)
    found = [np.stack(estimate(result, intervals, _changes(result, some))) for some in _slices(result, cells)]
    return Estimate(*np.concatenate([np.zeros((3, 0)), *found], axis=1))


def _estimator(result: Values) -> Estimator:
    if result.provenance.get("of_outcomes"):
        return _of_changed_outcomes
    if "difference_of" in result.provenance and limits(result):
        return partial(_of_shares, _of_changed_outcomes)
    if holds_outcomes(result):
        return _of_outcomes
    return partial(_of_shares, _of_outcomes) if holds_shares(result) else _of_numbers


def _of_shares(
    unanimous: Estimator, result: Values, intervals: Intervals, changes: Float[np.ndarray, "cell example"]
) -> Estimate:
    return where_unanimous(unanimous(result, intervals, changes), _of_numbers(result, intervals, changes))


def where_unanimous(wider: Estimate, plain: Estimate) -> Estimate:
    """`plain`, or `wider` where all the examples agree: another sample might not have."""
    has_no_width = np.subtract(plain.high, plain.low) < 1e-6  # float32's 2/3 - 1/3 isn't its 1 - 2/3
    return Estimate.of(*np.where(has_no_width, wider, plain))


def _of_numbers(result: Values, intervals: Intervals, changes: Float[np.ndarray, "cell example"]) -> Estimate:
    return intervals.ratio(changes, _gaps(result))


def _of_outcomes(result: Values, intervals: Intervals, changes: Float[np.ndarray, "cell example"]) -> Estimate:
    if result.base is None:
        return intervals.rate(changes)
    rate = nanmean(result.base.values + 0 * changes)
    ends = divide(np.stack([0 - rate, 1 - rate]), nanmean(_gaps(result) + 0 * changes))
    return intervals.with_unseen(_of_numbers(result, intervals, changes), ends.min(0), ends.max(0), changes)


def _of_changed_outcomes(result: Values, intervals: Intervals, changes: Float[np.ndarray, "cell example"]) -> Estimate:
    least, most = limits(result) or (-1, 1)
    return intervals.with_unseen(intervals.mean(changes), least, most, changes)


def limits(result: Values) -> list[float] | None:
    """The least and the most that a cell's effect can be, in a result of shares or a difference of such results."""
    if "difference_of" in result.provenance:
        return result.provenance.get("effect_limits")
    if not holds_shares(result):
        return None
    rate = 0 if result.base is None else nanmean(result.base.values)
    ends = divide(np.array([0 - rate, 1 - rate]), nanmean(_gaps(result)))
    return sorted(ends.tolist()) if np.isfinite(ends).all() else None


def holds_outcomes(result: Values) -> bool:
    """Whether every value is 0 or 1."""
    return "difference_of" not in result.provenance and all(is_binary(some).all() for some in _all_values(result))


def holds_shares(result: Values) -> bool:
    """Whether every value is so many out of one number of samples."""
    if "difference_of" in result.provenance:
        return False
    samples = np.arange(1, MOST_SAMPLES + 1)
    for some in _all_values(result):
        shares = np.unique(some[~np.isnan(some)])
        if len(shares) > MOST_SAMPLES + 1 or ((shares < 0) | (shares > 1)).any():
            return False
        counts = np.outer(samples, shares)
        samples = samples[np.isclose(counts, counts.round(), rtol=2e-7, atol=0).all(1)]
        if not len(samples):
            return False
    return True


def zero_is_no_effect(result: Values) -> bool:
    """Rates and attention weights are above 0 with no effect at all."""
    is_change = result.base is not None or "difference_of" in result.provenance
    return is_change or any((_values(result, some) < 0).any() for some in _slices(result))


def _slices(result: Values, cells: Cells | None = None) -> Iterator[Cells]:
    """Of these cells, or of all."""
    count = math.prod(result.values.shape[:-1]) if cells is None else len(cells)
    step = max(1, SLICE_VALUES // result.values.sizes["example"])
    for first in range(0, count, step):
        yield np.arange(first, min(first + step, count)) if cells is None else cells[first : first + step]


def _all_values(result: Values) -> Iterator[Float[np.ndarray, "*cell example"]]:
    yield from (end.values for end in (result.base, result.donor) if end is not None)
    yield from (_values(result, some) for some in _slices(result))


def _places(result: Values, cells: Cells) -> tuple[np.ndarray, ...]:
    shape = result.values.shape[:-1]
    return np.unravel_index(cells, shape) if shape else ()


def _values(result: Values, cells: Cells) -> Float[np.ndarray, "cell example"]:
    # Indexed, because flattening would copy the whole of a transposed or strided array.
    return np.atleast_2d(result.values.values[_places(result, cells)]).astype(float, copy=False)


def _changes(result: Values, cells: Cells) -> Float[np.ndarray, "cell example"]:
    return _values(result, cells) - (0 if result.base is None else result.base.values)


def _gaps(result: Values) -> Float[np.ndarray, "example"]:
    if result.base is None or result.donor is None:
        return np.ones(result.values.sizes["example"])
    return result.donor.values - result.base.values
