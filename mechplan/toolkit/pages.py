"""The parts of a report, beside text, results and plotly figures."""

from mechplan.views.blocks import coloured_tokens, heading, table
from mechplan.views.figures import bars, curves

__all__ = ["bars", "coloured_tokens", "curves", "heading", "table"]
