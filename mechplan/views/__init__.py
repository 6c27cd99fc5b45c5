"""Figures and the report page. Nothing here needs a model or the network."""

from mechplan.views.blocks import attention, coloured_tokens, heading, table, text
from mechplan.views.figures import bars, curves, figure, heatmap, label, token_map
from mechplan.views.pages import console, frame, page

__all__ = [
    "attention",
    "bars",
    "coloured_tokens",
    "console",
    "curves",
    "figure",
    "frame",
    "heading",
    "heatmap",
    "label",
    "page",
    "table",
    "text",
    "token_map",
]
