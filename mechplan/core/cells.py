"""A result's cells, summarised a slice at a time: a map of edges may have millions, and be mapped from a file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from mechplan.core.stats import Bootstrap, Estimate, mean_ratio

if TYPE_CHECKING:
    from mechplan.core.result import Result

SLICE_VALUES = 2**16
BOOTSTRAPPED_CELLS = 1024  # at a time, each with all its draws

Cells = Int[np.ndarray, "cell"]  # numbered in the order of the flattened axes


def effects(result: Result) -> Float[np.ndarray, "cell"]:
    gaps = _gaps(result)
    found = np.empty(result.values.size // len(gaps))
    step = max(1, SLICE_VALUES // len(gaps))
    for first in range(0, len(found), step):
        some = np.arange(first, min(first + step, len(found)))
        found[some] = mean_ratio(_changes(result, some), gaps)
    return found


def estimates(result: Result) -> Estimate:
    """Every cell's effect and bounds."""
    sizes = effects(result)
    measured = np.flatnonzero(~np.isnan(sizes))
    found = np.full((3, len(sizes)), np.nan)
    found[:, measured] = _bootstrapped(result, measured)
    return Estimate(*found)


def strongest(result: Result, count: int) -> tuple[dict[str, np.ndarray], Estimate]:
    """The measured cells whose effects are largest in size, in order: their labels on each axis, and their figures."""
    sizes = np.abs(effects(result))
    cells = np.flatnonzero(np.isfinite(sizes))
    if len(cells) > count:
        cells = cells[sizes[cells] >= np.partition(sizes[cells], -count)[-count]]
    cells = cells[np.argsort(-sizes[cells], kind="stable")[:count]]
    places = zip(result.values.dims[:-1], _places(result, cells), strict=True)
    return {str(name): result.values[name].values[place] for name, place in places}, _bootstrapped(result, cells)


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


def _bootstrapped(result: Result, cells: Cells) -> Estimate:
    gaps = _gaps(result)
    bootstrap = Bootstrap(result.provenance.get("groups") or len(gaps), result.provenance.get("seed", 0))
    found = np.empty((3, len(cells)))
    for first in range(0, len(cells), BOOTSTRAPPED_CELLS):
        block = slice(first, first + BOOTSTRAPPED_CELLS)
        found[:, block] = bootstrap.ratio(_changes(result, cells[block]), gaps)
    return Estimate(*found)


def _places(result: Result, cells: Cells) -> tuple[np.ndarray, ...]:
    shape = result.values.shape[:-1]
    return np.unravel_index(cells, shape) if shape else ()


def _changes(result: Result, cells: Cells) -> Float[np.ndarray, "cell example"]:
    # Indexed, because flattening would copy the whole of a transposed or strided array.
    values = np.atleast_2d(result.values.values[_places(result, cells)])
    return values - (0 if result.base is None else result.base.values)


def _gaps(result: Result) -> Float[np.ndarray, "example"]:
    if result.base is None or result.donor is None:
        return np.ones(result.values.sizes["example"])
    return result.donor.values - result.base.values
