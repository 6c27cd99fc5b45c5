"""One small PNG for a notebook. It shows where scripts don't run, as on GitHub, and needs no copy of plotly."""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt8

from mechplan.views import printing
from mechplan.views.blocks import Block
from mechplan.views.figures import literal
from mechplan.views.pages import table_text

LINE_CHARACTERS = 100
LINE_INCHES = 0.17
MOST_LINES = 40


def png(blocks: Sequence[Block], most: int = 3) -> bytes:
    """The blocks as far as their `most`th figure, one under another."""
    from matplotlib import rc_context
    from matplotlib.image import imsave

    strips: list[Any] = []
    bare_from = None  # where the latest section begins, while none of its figures is drawn
    # The interactive view has whatever matplotlib can't draw: a kind of plot, or a script that its font lacks.
    with rc_context(printing.STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for block in blocks:
            figure = printing.drawn(block)
            most -= figure is not None
            if most < 0:
                strips = strips[:bare_from]
                break
            if figure is not None:
                bare_from = None
            elif block["kind"] == "heading" and bare_from is None:
                bare_from = len(strips) or None
            if figure := figure or _written(block):
                strips.append(_pixels(figure))
    width = max(strip.shape[1] for strip in strips)
    padded = [np.pad(strip, [(0, 0), (0, width - strip.shape[1]), (0, 0)], constant_values=255) for strip in strips]
    data = io.BytesIO()
    imsave(data, np.concatenate(padded), format="png")
    return data.getvalue()


def _written(block: Block) -> Any:
    from matplotlib.figure import Figure

    style: dict[str, Any]
    if block["kind"] == "table" and not block["fold"]:
        lines = table_text(block).splitlines()
        style = {"family": "monospace", "fontsize": min(8, 810 / max(map(len, lines)))}
    elif "text" in block:
        lines = textwrap.wrap(block["text"], LINE_CHARACTERS)
        style = {"weight": "bold" if block["kind"] == "heading" else "normal"}
    else:
        return None
    lines = [*lines[:MOST_LINES], *["..."] * (len(lines) > MOST_LINES)]
    height = LINE_INCHES * (len(lines) + 1)
    figure = Figure((printing.WIDTH, height))
    for number, line in enumerate(lines, 1):
        figure.text(0.01, 1 - LINE_INCHES * (number + 0.3) / height, literal(line), **style)
    return figure


def _pixels(figure: Any) -> UInt8[np.ndarray, "row column colour"]:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure.set(dpi=printing.PIXELS, facecolor="white")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())
