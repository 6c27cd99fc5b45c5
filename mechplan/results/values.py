"""What summarising and drawing read of a result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import pandas as pd
import xarray as xr

from mechplan.core.stats import Estimate


class Values(Protocol):
    @property
    def values(self) -> xr.DataArray: ...

    @property
    def base(self) -> xr.DataArray | None: ...

    @property
    def donor(self) -> xr.DataArray | None: ...

    @property
    def provenance(self) -> Mapping[str, Any]: ...

    @property
    def units(self) -> str: ...

    @property
    def estimate(self) -> Estimate: ...

    @property
    def clear(self) -> xr.DataArray: ...

    def table(self) -> pd.DataFrame: ...
