"""Per-example values on labelled axes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Float

from mechplan import views
from mechplan.core.errors import InputError, warn
from mechplan.core.groups import warn_if_few
from mechplan.core.intervals import Intervals
from mechplan.core.stats import Estimate, decimals, nanmean
from mechplan.core.store.folder import read_tensors, write_tensors
from mechplan.core.store.tables import write_table
from mechplan.results import cells, drawing
from mechplan.results.difference import difference
from mechplan.views import printing, still

FORMAT_VERSION = 1
FILE_NAME = "result.safetensors"
SMALLEST_GAP = 1e-6
PRINTED_CELLS = 8
OTHER_PICTURES = (".eps", ".ps", ".jpg", ".jpeg", ".tif", ".tiff", ".gif", ".webp", ".html")


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """What a sweep or a measurement gives: a metric's `values`, in xarray, with the examples on the last axis.

    A cell is one place on the other axes, such as one (layer, head). `base` and `donor` hold each example's value in
    the two unedited runs. `provenance` records the model, the metric and the versions.

    `effect` is each cell's mean, scaled to be 0 at the base and 1 at the donor. With no donor it is the change from the
    base in the metric's units, and with no base it is the plain mean. `interval` holds its 95% bounds, and `clear` says
    which cells stand out from noise in the sweep as a whole. Both take examples to be independent, or their groups,
    where `provenance["groups"]` names each example's. A notebook draws a result, and one result minus another is their
    paired difference.

    >>> result = mp.patch_heads(model, pairs, position="target", layers=[2])
    >>> result.values.dims
    ('layer', 'head', 'example')
    >>> list(result.table().columns)
    ['layer', 'head', 'effect', 'low', 'high']
    >>> result.save("heads.safetensors")
    >>> mp.Result.load("heads.safetensors").effect.equals(result.effect)
    True
    """

    values: xr.DataArray
    base: xr.DataArray | None = None
    donor: xr.DataArray | None = None
    provenance: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_arrays(
        cls,
        values: Float[np.ndarray, "*cell example"],
        axes: Mapping[str, Sequence[Any]],
        base: Float[np.ndarray, "example"] | None = None,
        donor: Float[np.ndarray, "example"] | None = None,
        provenance: Mapping[str, Any] | None = None,
    ) -> Result:
        """A result from `values` of your own, so that they get intervals and a figure.

        `axes` maps the name of each of their axes to its labels, and its last entry is "example". `base` and `donor`
        have a number for each example. `provenance` is recorded, and may hold a "title" and the "groups".

        >>> import numpy as np
        >>> result = mp.Result.from_arrays(np.array([[1.0, 3.0], [2.0, 6.0]]), {"layer": [0, 1], "example": ["a", "b"]})
        >>> result.effect.values
        array([2., 4.])
        """
        coords = {name: _labels(labels) for name, labels in axes.items()}
        ends = [
            None if x is None else xr.DataArray(x, {"example": coords["example"]}, "example") for x in (base, donor)
        ]
        return cls(xr.DataArray(values, coords, list(coords)), ends[0], ends[1], dict(provenance or {}))

    @cached_property
    def estimate(self) -> Estimate:
        """The effect and its bounds, as plain arrays or numbers."""
        return Estimate(*(part.reshape(self.values.shape[:-1])[()] for part in cells.estimates(self)))

    @property
    def effect(self) -> xr.DataArray:
        """Each cell's mean over the examples, in the `units`."""
        return self._labelled(cells.effects(self).reshape(self.values.shape[:-1])).rename("effect")

    @property
    def interval(self) -> xr.DataArray:
        """Each effect's 95% bounds, on a last axis "bound" with the labels "low" and "high"."""
        ends = [self._labelled(end) for end in self.estimate[1:]]
        return xr.concat(ends, pd.Index(["low", "high"], name="bound")).transpose(..., "bound")

    @property
    def clear(self) -> xr.DataArray:
        """Whether each cell's effect differs from 0, allowing for the number of cells."""
        measured = ~np.isnan(cells.effects(self))
        found = np.zeros_like(measured)
        found[measured] = cells.clear(self, np.flatnonzero(measured))
        return self._labelled(found.reshape(self.values.shape[:-1])).rename("clear")

    @property
    def groups(self) -> list[Hashable]:
        """Each example's group, as the intervals count them."""
        return list(cells.groups(self))

    @property
    def units(self) -> str:
        """What `effect` is measured in, as words for an axis."""
        if "units" in self.provenance:
            return str(self.provenance["units"])
        metric = self.provenance.get("metric", "metric")
        if self.donor is not None:
            return "effect (0 = base, 1 = donor)"
        return metric if self.base is None else f"change in {metric}"

    def _labelled(self, array: Any) -> xr.DataArray:
        return self.values.isel(example=0, drop=True).copy(data=np.asarray(array))

    def table(self) -> pd.DataFrame:
        """A DataFrame with a row for each cell: its labels, its effect, and the bounds "low" and "high"."""
        columns = xr.Dataset(dict(zip(("effect", "low", "high"), map(self._labelled, self.estimate), strict=True)))
        if not columns.dims:
            return pd.DataFrame([{name: float(column) for name, column in columns.items()}])
        return columns.to_dataframe(dim_order=self.values.dims[:-1]).reset_index()

    def figure(self) -> go.Figure:
        """The picture that a notebook shows, as an interactive plotly figure."""
        return go.Figure(drawing.figure(self)["figure"])

    def plot(self, ax: Any = None) -> Any:
        """The same picture in matplotlib, on `ax` or in a new figure. Returns the Axes."""
        return printing.plot(drawing.figure(self), ax)

    def __sub__(self, other: Result) -> Result:
        """The difference of two results' effects on the same examples, with a paired interval."""
        if not isinstance(other, Result):
            return NotImplemented
        values, facts = difference(self, other)
        return Result(values, provenance=facts)

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write `table()` to `path` as CSV."""
        write_table(self.table(), path)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file at `path`, or `result.safetensors` in that folder.

        A name that ends in .pdf, .svg or .png gets the figure instead.
        """
        if printing.is_picture(path):
            printing.save([drawing.figure(self)], path)
            return
        if Path(path).suffix.lower() in OTHER_PICTURES:
            warn(f"{path} gets the numbers, not a picture. For a figure, end the name in .pdf, .svg or .png.")
        arrays = {name: x.values for name in ("values", "base", "donor") if (x := getattr(self, name)) is not None}
        axes = [[name, self.values[name].values] for name in self.values.dims]
        write_tensors(_file(path), {**arrays, "axes": axes, "provenance": self.provenance}, FORMAT_VERSION)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Result:
        """The result that `save`, or a sweep's `out=`, wrote at `path`.

        No model is needed. Large `values` are mapped from the file.
        """
        held = read_tensors(_file(path), FORMAT_VERSION, mapped=True)
        if not {"values", "axes", "provenance"} <= held.keys():
            raise InputError(f"{path} is not a saved result. Give the file that Result.save wrote.")
        return cls.from_arrays(
            held["values"], dict(held["axes"]), held.get("base"), held.get("donor"), held["provenance"]
        )

    def __repr__(self) -> str:
        shown = cells.strongest(self, PRINTED_CELLS)
        digits = decimals(shown.figures, least=3)
        figures = dict(zip(("effect", "low", "high"), shown.figures, strict=True))
        texts = {name: [f"{x:z.{digits}f}" for x in column] for name, column in figures.items()}
        count = math.prod(self.values.shape[:-1])
        marks = {" ": np.where(shown.clear, "*", "")} if count > 1 and shown.clear.any() else {}
        rows = pd.DataFrame(shown.labels | texts | marks).to_string(index=False)
        heading = f"{self.units}, {cells.counted(self)}{'; the largest' * (count > PRINTED_CELLS)}:"
        notes = [cells.clear_words(self, "*", shown.clear), cells.noise_words(self.provenance)]
        checked = views.console("", drawing.checked(self))
        return "\n".join(filter(None, [heading, rows, *notes, checked[1:]]))

    def _repr_png_(self) -> bytes:
        return still.png([*drawing.pictured(self), *drawing.checked(self)])

    def _repr_html_(self) -> str:
        return views.frame(drawing.blocks(self))

    def _ipython_display_(self) -> None:
        """Without this, a notebook would keep the HTML too, with its 2 MB of plotly."""
        from IPython.display import display

        display({"image/png": self._repr_png_(), "text/plain": repr(self)}, raw=True)


def check_contrast(
    base: Float[np.ndarray, "example"], donor: Float[np.ndarray, "example"], groups: Sequence[int]
) -> None:
    """Refuse a gap that can't be divided by, and warn of one that may be chance."""
    gap = Intervals(groups).mean(donor - base)
    scores = f"The base scores {nanmean(base):.6g} and the donor {nanmean(donor):.6g} on average"
    if not abs(gap.value) >= SMALLEST_GAP:
        raise InputError(f"{scores}, so an effect between them is undefined. Check the answers and the metric.")
    if gap.low <= 0 <= gap.high:
        warn(f"{scores}. The gap, {gap:.3g}, is a weak contrast: effects are divided by it and may be mostly noise.")
    warn_if_few(groups)


def _labels(labels: Sequence[Any]) -> list[Any]:
    simple = [x.item() if isinstance(x, np.generic) else x for x in labels]
    return simple if all(isinstance(x, int | float) for x in simple) else [str(x) for x in simple]


def _file(path: str | PathLike[str]) -> Path:
    file = Path(path).expanduser()
    return file / FILE_NAME if file.is_dir() or not (file.suffix or file.exists()) else file
