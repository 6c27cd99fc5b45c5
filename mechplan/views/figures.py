"""Curves, bars and heatmaps, in plotly."""

from __future__ import annotations

import html
import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Bool, Float

from mechplan.core import cells
from mechplan.core.errors import InputError, brief
from mechplan.core.stats import Estimate
from mechplan.views.blocks import Block, table, text

if TYPE_CHECKING:
    from mechplan.core.result import Result

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
CONTROL = "#777777"
# The most cells that are drawn whole. Beyond them a page is heavy, and can't be read.
MOST_CELLS = {"bars": 500, "curve": 20_000, "heatmap": 80_000, "table": 5_000}
STRONGEST_CELLS = 40
DOT = "•"
_AXIS = {"gridcolor": "#e8e8e8", "zerolinecolor": "#999999", "automargin": True}


def label(value: Any) -> Any:
    """Users' text for a plot: plotly would read markup in it."""
    return html.escape(value, quote=False).replace("\n", "\\n") if isinstance(value, str) else value


def figure(plot: go.Figure, title: str = "", x_title: str = "", y_title: str = "", height: int = 380) -> Block:
    """Any plotly figure, in the report's style."""
    plot = go.Figure(plot).update_layout(template="none", margin={"t": 50, "r": 20, "b": 50, "l": 60})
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
    """Lines with their intervals as bands. Those named in `controls` are dashed."""
    plot, xs = go.Figure(), [label(value) for value in np.asarray(x).tolist()]
    for number, (name, line) in enumerate(lines.items()):
        colour = CONTROL if name in controls[:1] else COLOURS[number % len(COLOURS)]
        value, low, high = (np.asarray(part, dtype=float).tolist() for part in line)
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
    """One bar for each figure, with its interval. Those named in `controls` are grey."""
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
) -> Block:
    """A map centred on zero. A cell that was not measured is grey; `bounds` show on hover, `marked` as dots."""
    xs, ys = ([label(value) for value in np.asarray(axis).tolist()] for axis in (columns, rows))
    grid = go.Heatmap(
        z=np.asarray(values, dtype=float).tolist(),
        x=xs,
        y=ys,
        colorscale="RdBu",
        zmid=0,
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


def _ticks(values: Sequence[Any]) -> dict[str, Any]:
    few_integers = len(values) <= 32 and all(isinstance(value, int) for value in values)
    return {"tickvals": list(values)} if few_integers else {}


def draw(part: Any) -> list[Block]:
    """The blocks for one part of a report: a result, text, a plotly figure or a block."""
    if isinstance(part, str):
        return [text(part)]
    if isinstance(part, go.Figure):
        return [figure(part)]
    if isinstance(part, dict) and "kind" in part:
        return [part]
    if hasattr(type(part), "estimate"):  # asking the result itself would compute it
        return _result(part)
    raise InputError(f"A report can draw results, text and plotly figures: found {brief(part)}.")


def _result(result: Result) -> list[Block]:
    if math.prod(result.values.shape[:-1]) <= MOST_CELLS[_form(result)]:
        clear = result.clear.values
        marks = "" if _form(result) == "curve" else cells.clear_words(result, DOT, clear)
        return [_whole(result, clear), text(_caption(result, marks))]
    labels, found, clear = cells.strongest(result, STRONGEST_CELLS)
    edges = list(labels) in (["sender", "receiver"], ["edge"])
    names = [_cell_name(dict(zip(labels, own, strict=True)), edges) for own in zip(*labels.values(), strict=True)]
    figures = _marked_figures(names, found, clear)
    words = (
        f"Only the {len(names)} strongest {'edges' if edges else 'cells'} are drawn, since there are too many to show; "
        "the result holds them all. Their intervals don't allow for that choice."
    )
    plot = bars(figures, title=result.provenance.get("title", ""), x_title=result.units)
    return [plot, text(f"{words} {_caption(result, cells.clear_words(result, DOT, clear))}")]


def _marked_figures(names: Sequence[str], found: Estimate, clear: Bool[np.ndarray, "cell"]) -> dict[str, Estimate]:
    return {f"{DOT} {name}" if clear[number] else name: found.at(number) for number, name in enumerate(names)}


def _cell_name(labels: Mapping[str, Any], is_edge: bool) -> str:
    if is_edge:
        return " → ".join(map(str, labels.values()))
    return ", ".join(f"{axis} {value}" for axis, value in labels.items())


def _form(result: Result) -> str:
    names = result.values.dims[:-1]
    if len(names) == 1:
        return "bars" if isinstance(result.values[names[0]].values[0], str) else "curve"
    return "heatmap" if len(names) == 2 else "table"


def _whole(result: Result, clear: Bool[np.ndarray, "*cell"]) -> Block:
    names = [str(name) for name in result.values.dims[:-1]]
    axes = [result.values[name].values.tolist() for name in names]
    title = result.provenance.get("title", "")
    form = _form(result)
    if form == "curve":
        return curves(axes[0], {"effect": result.estimate}, title=title, x_title=names[0], y_title=result.units)
    if form == "bars":
        return bars(_marked_figures(axes[0], result.estimate, clear), title=title, x_title=result.units)
    if form == "heatmap":
        value, low, high = result.estimate
        columns = result.provenance.get("labels", {}).get(names[1], axes[1])
        titles = {"title": title, "x_title": names[1], "y_title": names[0]}
        return heatmap(value, axes[0], columns, **titles, units=result.units, bounds=(low, high), marked=clear)
    rows = result.table()
    if clear.any():
        rows["clear"] = np.where(clear.ravel(), DOT, "")
    return table(list(rows.columns), rows.itertuples(index=False))


def _caption(result: Result, marks: str) -> str:
    facts = result.provenance
    words = f"{cells.counted(result)} on {facts.get('model', 'a model')}"
    words += f"; metric: {facts.get('metric', 'not recorded')}; 95% intervals."
    return " ".join(filter(None, [words, marks, cells.noise_words(facts), facts.get("note")]))
