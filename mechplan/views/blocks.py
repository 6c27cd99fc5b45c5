"""The parts of a page, as plain data, so that a saved report can be drawn again."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from mechplan.core.stats import Estimate, decimals

Block = dict[str, Any]


def heading(words: str) -> Block:
    return {"kind": "heading", "text": words}


def text(words: str, lead: bool = False) -> Block:
    return {"kind": "lead" if lead else "text", "text": words}


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], *, console: bool = False, fold: str = "") -> Block:
    """A table. A command prints it too if `console` is set; `fold` hides it under that title."""
    cells = [[_cell(cell) for cell in row] for row in rows]
    return {"kind": "table", "header": list(header), "rows": cells, "console": console, "fold": fold}


def _cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:z.{decimals(Estimate(value, value, value))}f}" if np.isfinite(value) else "not measured"
    return format(value) if isinstance(value, Estimate) else "" if value is None else str(value)


def attention(words: Sequence[str], weights: Float[np.ndarray, "head query key"], names: Sequence[str]) -> Block:
    """Heads' attention over one prompt, in circuitsvis."""
    props = {"tokens": list(words), "attention": _rounded(weights), "headLabels": list(names)}
    return {"kind": "circuitsvis", "view": "AttentionPatterns", "props": props}


def coloured_tokens(
    words: Sequence[str], values: Float[np.ndarray, "word"] | Sequence[float], low: float = 0, high: float = 1
) -> Block:
    """Text coloured by a value for each piece, in circuitsvis."""
    props = {"tokens": list(words), "values": _rounded(values), "minValue": low, "maxValue": high}
    return {"kind": "circuitsvis", "view": "ColoredTokens", "props": props}


def _rounded(values: Any) -> Any:
    return np.asarray(values, dtype=float).round(4).tolist()
