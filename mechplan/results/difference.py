"""One result minus another on the same examples, with a paired interval."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from mechplan.core.errors import InputError, brief, warn
from mechplan.core.intervals import Intervals
from mechplan.core.stats import divide, nanmean
from mechplan.results import cells
from mechplan.results.values import Values


def difference(first: Values, second: Values) -> tuple[xr.DataArray, dict[str, Any]]:
    """Values whose mean is the difference of the effects, and whose spread is its error; and their provenance."""
    _check(first, second)
    ours, theirs = _shared_cells(first.values, second.values.sel(example=first.values.example))
    labels = _position_labels(first, second, ours)
    measured = np.isfinite(ours.values) & np.isfinite(theirs.values)
    values = ours.copy(data=_shares(first, ours, measured) - _shares(second, theirs, measured))
    names = [str(one.provenance.get("model", "a model")) for one in (first, second)]
    ids = ours.example.values.tolist()
    group_of = dict(zip(second.values.example.values.tolist(), cells.groups(second), strict=True))
    groups = min(cells.groups(first), [group_of[name] for name in ids], key=lambda named: len(set(named)))
    return values, {
        "title": " minus ".join(dict.fromkeys(str(one.provenance.get("title", "")) for one in (first, second))),
        "model": " minus ".join(dict.fromkeys(names)),
        "metric": " minus ".join(dict.fromkeys(str(one.provenance.get("metric")) for one in (first, second))),
        "units": f"difference in {'effect' if first.donor is not None else first.units}",
        "difference_of": [dict(first.provenance), dict(second.provenance)],
        "of_outcomes": cells.holds_outcomes(first) and cells.holds_outcomes(second),
        "effect_limits": _limits(first, second),
        "groups": np.unique([repr(group) for group in groups], return_inverse=True)[1].tolist(),
        "grouped": ids,
        "labels": labels,
        **{name: first.provenance[name] for name in ("seed", "prompts") if name in first.provenance},
    }


def _limits(first: Values, second: Values) -> list[float] | None:
    ours, theirs = cells.limits(first), cells.limits(second)
    return [ours[0] - theirs[1], ours[1] - theirs[0]] if ours and theirs else None


def _check(first: Values, second: Values) -> None:
    ids = [one.values.example.values.tolist() for one in (first, second)]
    if set(ids[0]) != set(ids[1]) or any(len(set(own)) < len(own) for own in ids):
        odd = sorted(map(str, set(ids[0]) ^ set(ids[1]))) or "repeated ids"
        raise InputError(f"Results subtract on the same examples, and these differ: {brief(odd)}. Run both on one set.")
    if set(first.values.dims) != set(second.values.dims):
        axes = [list(one.values.dims[:-1]) for one in (first, second)]
        raise InputError(f"Results subtract on the same axes: found {axes[0]} and {axes[1]}.")
    if len({(one.base is None, one.donor is None) for one in (first, second)}) > 1:
        raise InputError(f'Results subtract in the same units: found "{first.units}" and "{second.units}".')
    for name, words in (("prompts", "were measured on different prompts"), ("metric", "have different metrics")):
        if len({one.provenance[name] for one in (first, second) if name in one.provenance}) > 1:
            warn(f"The two results {words}. Their examples are paired by id.")


def _shared_cells(ours: xr.DataArray, theirs: xr.DataArray) -> tuple[xr.DataArray, ...]:
    shared = xr.align(ours, theirs.transpose(*ours.dims), join="inner")
    if not shared[0].size:
        raise InputError("The two results have no cell in common. Sweep both over the same values.")
    if shared[0].size < max(ours.size, theirs.size):
        warn(f"Only the cells that both results have are subtracted: {dict(shared[0].sizes)}.")
    return shared


def _position_labels(first: Values, second: Values, shared: xr.DataArray) -> dict[str, list[str]]:
    """A numbered position must be the same token in both."""
    labels = [one.provenance.get("labels", {}).get("position") for one in (first, second)]
    if "position" not in shared.dims or None in labels:
        return {}
    ours, theirs = ({label.partition(" ")[0]: label for label in own} for own in labels)
    numbers = list(map(str, shared.position.values.tolist()))
    for number in (number for number in numbers if number in ours and number in theirs):
        words = [own[number].partition(" ")[2].strip() for own in (ours, theirs)]
        if words[0] != words[1] and not all(word.startswith("<") for word in words):  # a first token has many names
            raise InputError(
                f"Position {number} is {brief(words[0])} in one result and {brief(words[1])} in the other. "
                'Sweep named positions, as in positions=["source", "target"].'
            )
    return {"position": [ours[number] for number in numbers]} if set(numbers) <= ours.keys() else {}


def _shares(result: Values, values: xr.DataArray, measured: np.ndarray) -> np.ndarray:
    """Each example's part in a cell's effect. For a ratio of means, that is its term in the delta method."""
    base = 0 if result.base is None else result.base.sel(example=values.example).values
    changes = np.where(measured, values.values - base, np.nan)
    if result.donor is None:
        return changes
    gaps = result.donor.sel(example=values.example).values - base
    gap = Intervals(cells.groups(result)).mean(result.donor.values - np.asarray(result.base))
    if gap.low <= 0 <= gap.high:
        warn(f"One result's gap, {gap:.3g}, may be 0, so the difference's intervals are too narrow. Add pairs.")
    size = nanmean(gaps + 0 * changes)[..., None]
    effect = divide(nanmean(changes)[..., None], size)
    return effect + divide(changes - effect * gaps, size)
