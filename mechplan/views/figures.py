"""Curves, bars and heatmaps, in plotly."""

from __future__ import annotations

import html
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Bool, Float, Shaped

from mechplan.core.stats import Estimate
from mechplan.views.blocks import Block

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
CONTROL = "#777777"
DOT = "•"
_AXIS = {"gridcolor": "#e8e8e8", "zerolinecolor": "#999999", "automargin": True}


def label(value: Any) -> Any:
    """Users' text for a plot: plotly would read markup in it."""
    return html.escape(value, quote=False).replace("\n", "\\n") if isinstance(value, str) else value


def literal(words: str) -> str:
    """Users' text for matplotlib, which would read mathematics between dollar signs."""
    return words.encode(errors="replace").decode().replace("$", r"\$")


def figure(plot: go.Figure, title: str = "", x_title: str = "", y_title: str = "", height: int = 380) -> Block:
    """Any plotly figure, in the report's style."""
    plot = go.Figure(plot).update_layout(template="none", margin={"t": 50, "r": 20, "b": 50, "l": 60})
    plot.update_layout(colorway=plot.layout.colorway or (*COLOURS, CONTROL))
    plot.update_layout(height=plot.layout.height or height).update_xaxes(_AXIS).update_yaxes(_AXIS)
    for name, words in {"title": title, "xaxis_title": x_title, "yaxis_title": y_title}.items():
        if words:
            plot.update_layout({f"{name}_text": label(words)})
    return {"kind": "figure", "figure": json.loads(plot.to_json())}


def curves(
    x: Sequence[Any],
    lines: Mapping[str, Estimate],
    *,
    title: str,
    x_title: str,
    y_title: str,
    controls: Sequence[str] = (),
    mark: tuple[Any, str] | None = None,
    log_x: bool = False,
) -> Block:
    """A part of a `Report`: some `lines` over the points `x`, with their intervals as bands.

    Each line is a name and an `Estimate` with an entry for each point. Those named in `controls` are dashed. `title`,
    `x_title` and `y_title` label the figure and its axes. `mark` is (x, label), for a vertical line, and `log_x` makes
    that axis logarithmic.

    >>> from mechplan.toolkit import Estimate, curves
    >>> lines = {"steered": Estimate.of([0.1, 0.9], [0.0, 0.8], [0.2, 1.0])}
    >>> part = curves([0, 1], lines, title="Steering", x_title="layer", y_title="effect", mark=(1, "chosen"))
    """
    plot = go.Figure()
    places = np.asarray(x)
    order = places.argsort(kind="stable") if places.dtype.kind in "iuf" else np.arange(len(places))
    xs = [label(value) for value in places[order].tolist()]
    for number, (name, line) in enumerate(lines.items()):
        colour = CONTROL if name in controls[:1] else COLOURS[number % len(COLOURS)]
        value, low, high = (np.asarray(part, dtype=float)[order].tolist() for part in line)
        banded = [i for i in range(len(xs)) if np.isfinite(low[i] + high[i])]
        plot.add_scatter(
            x=[xs[i] for i in banded + banded[::-1]],
            y=[low[i] for i in banded] + [high[i] for i in banded[::-1]],
            mode="none",
            fill="toself",
            fillcolor=colour,
            opacity=0.18,
            hoverinfo="skip",
            showlegend=False,
            legendgroup=str(number),
        )
        style = {"color": colour, "dash": "dash" if name in controls else "solid"}
        plot.add_scatter(x=xs, y=value, name=label(name), mode="lines+markers", line=style, legendgroup=str(number))
    if mark is not None:
        place = np.log10(mark[0]) if log_x else mark[0]  # as plotly wants it for text, and not for lines
        plot.add_vline(mark[0], line_dash="dot")
        plot.add_annotation(x=place, y=1, yref="paper", yanchor="bottom", text=label(mark[1]), showarrow=False)
    if log_x:
        plot.update_xaxes(type="log")
    else:
        plot.update_xaxes(_ticks(xs), zeroline=False)
    return figure(plot, title, x_title, y_title)


def bars(figures: Mapping[str, Estimate], *, title: str, x_title: str, controls: Sequence[str] = ()) -> Block:
    """A part of a `Report`: a bar with its interval for each of `figures`, which maps names to estimates.

    Those named in `controls` are grey. `title` labels the figure, and `x_title` the axis of values.

    >>> from mechplan.toolkit import Estimate, bars
    >>> figures = {"steered": Estimate(0.9, 0.8, 1.0), "random": Estimate(0.1, 0.0, 0.2)}
    >>> part = bars(figures, title="Steering", x_title="effect", controls=["random"])
    """
    value, low, high = np.array(list(figures.values()), dtype=float).reshape(-1, 3).T
    bar = go.Bar(
        x=value.tolist(),
        y=[label(name) for name in figures],
        orientation="h",
        marker_color=[CONTROL if name in controls else COLOURS[0] for name in figures],
        error_x={"array": (high - value).tolist(), "arrayminus": (value - low).tolist()},
    )
    plot = go.Figure(bar).update_yaxes(autorange="reversed", type="category", ticksuffix=" ")
    return figure(plot, title, x_title, height=130 + 30 * len(figures))


def heatmap(
    values: Float[np.ndarray, "row column"],
    rows: Sequence[Any],
    columns: Sequence[Any],
    *,
    title: str,
    x_title: str,
    y_title: str,
    units: str = "effect",
    bounds: tuple[np.ndarray, np.ndarray] | None = None,
    marked: Bool[np.ndarray, "row column"] | None = None,
    signed: bool = True,
) -> Block:
    """A map centred on zero, or unless `signed`, starting there. `bounds` show on hover, and `marked` as dots.

    A cell that was not measured is grey.
    """
    largest = float(np.nanmax(values, initial=0)) or 1
    scale = {"colorscale": "RdBu", "zmid": 0} if signed else {"colorscale": "Blues", "zmin": 0, "zmax": largest}
    xs, ys = (_categories(np.asarray(axis).tolist()) for axis in (columns, rows))
    grid = go.Heatmap(
        z=np.asarray(values, dtype=float).tolist(),
        x=xs,
        y=ys,
        **scale,
        colorbar={"title": {"text": label(units), "side": "right"}},
        customdata=None if bounds is None else np.stack(bounds, -1).round(4).tolist(),
        hovertemplate=f"{label(y_title)} %{{y}}, {label(x_title)} %{{x}}: %{{z:.3f}}"
        + ("" if bounds is None else " [%{customdata[0]:.3f}, %{customdata[1]:.3f}]")
        + "<extra></extra>",
        hoverongaps=False,
    )
    bare = {"showgrid": False, "zeroline": False, "type": "category"}
    plot = go.Figure(grid).update_layout(plot_bgcolor="#cccccc").update_xaxes(bare).update_yaxes(bare)
    if marked is not None and marked.any():
        plot.update_traces(text=np.where(marked, DOT, "").tolist(), texttemplate="%{text}", textfont_size=14)
    return figure(plot, title, x_title, y_title, height=min(800, max(300, 140 + 22 * len(ys))))


def token_map(
    words: Shaped[np.ndarray, "row column rank"],
    chances: Float[np.ndarray, "row column rank"],
    rows: Sequence[str],
    columns: Sequence[str],
    title: str,
) -> Block:
    """Each cell's likeliest token, coloured by its probability. The next ones show on hover."""
    titles: dict[str, Any] = {"title": title, "x_title": "position", "y_title": "entering layer"}
    plot = go.Figure(heatmap(chances[..., 0], rows, columns, **titles, units="probability", signed=False)["figure"])
    lines = np.vectorize(lambda word, chance: f"{label(repr(word))}: {chance:.3f}", "O")(words, chances)
    return figure(
        plot.update_traces(
            zmax=1,
            text=[[label(word) for word in row] for row in words[..., 0]],
            texttemplate="%{text}",
            customdata=[["<br>".join(cell) for cell in row] for row in lines],
            hovertemplate="%{customdata}<extra></extra>",
        )
    )


def _categories(values: Sequence[Any]) -> list[Any]:
    """Fractions are cut to four digits, unless two would then be one."""
    short = [float(f"{value:.4g}") if isinstance(value, float) and value % 1 else label(value) for value in values]
    return short if len(set(short)) == len(short) else [label(value) for value in values]


def _ticks(values: Sequence[Any]) -> dict[str, Any]:
    few_integers = len(values) <= 32 and all(isinstance(value, int) for value in values)
    # Labels that are close on a long axis would run together.
    has_room = few_integers and (len(values) < 2 or np.ptp(values) <= 24 * np.diff(sorted(values)).min())
    return {"tickvals": list(values)} if has_room else {}
