"""A circuit as a graph, and its heads' estimates beside their exact effects."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from mechplan.core.edges import EdgeGraph, Edges
from mechplan.core.stats import Estimate
from mechplan.views.blocks import Block
from mechplan.views.figures import COLOURS, CONTROL, figure, label

INTO = {"q": "into queries", "k": "into keys", "v": "into values"}
OTHER = "into MLPs and logits"
NAMED_HEADS = 10
DRAWN_EDGES = 80
PARTS_IN_A_LINE = 4


class Link(NamedTuple):
    start: int  # nodes are numbered as senders are, and the logits come last
    end: int
    kind: str
    score: float


def circuit_figure(
    graph: EdgeGraph, circuit: Edges, scores: Float[np.ndarray, "edge"], count: int, title: str
) -> Block:
    """The first `count` edges. One into a group's keys or values is drawn to each of the circuit's heads there."""
    links, names = list(_links(graph, circuit, scores, count)), [*graph.senders, "logits"]
    places, plot = _places(graph, links), go.Figure()
    largest = max(abs(link.score) for link in links) or 1
    colours = dict(zip([*INTO.values(), OTHER], [*COLOURS[:3], CONTROL], strict=True))
    for kind in filter({link.kind for link in links}.__contains__, colours):
        plot.add_scatter(x=[None], y=[None], mode="lines", line_color=colours[kind], name=kind, legendgroup=kind)
    for link in reversed(links):
        is_scored = np.isfinite(link.score)
        width = 0.6 + 5 * (abs(link.score) / largest) ** 0.5 if is_scored else 2
        words = f"{names[link.start]} to {names[link.end]}, {link.kind}" + (f": {link.score:.3f}" if is_scored else "")
        plot.add_scatter(
            **_arc(places[link.start], places[link.end], list(colours).index(link.kind)),
            mode="lines",
            line={
                "color": colours[link.kind],
                "width": width,
                "dash": "3px,3px" if link.score < 0 else "solid",
                "shape": "spline",
            },
            opacity=0.65,
            hovertemplate=f"{words}<extra></extra>",
            legendgroup=link.kind,
            showlegend=False,
        )
    for node, (x, y) in places.items():
        plot.add_annotation(
            x=x, y=y, text=names[node], showarrow=False, bgcolor="white", bordercolor="#333", borderpad=3
        )
    rows = len({y for _, y in places.values()})
    plot.update_xaxes(visible=False, range=[-0.05, 1.05]).update_yaxes(visible=False, range=[-0.5, rows - 0.5])
    return figure(plot.update_layout(legend={"orientation": "h", "y": 0}), title, height=140 + 46 * rows)


def named_edges_figure(
    edges: Sequence[tuple[str, str]],
    scores: Sequence[float] | None,
    shape: Mapping[str, int] | None,
    placed: Sequence[str],
) -> Block:
    """With no `shape`, the model is the smallest that has these edges, and each head has its own keys.

    `placed` describes the edges that are kept only at some positions.
    """
    numbers = [[*map(int, re.findall(r"\d+", name)), 0, 0][:2] for edge in edges for name in edge]
    layers, heads = (np.max(numbers, axis=0) + 1).tolist()
    graph = EdgeGraph(shape["layers"], shape["heads"], shape["groups"]) if shape else EdgeGraph(layers, heads, heads)
    circuit = graph.numbered(edges)
    strengths = np.zeros(len(graph))
    strengths[circuit] = scores if scores and len(scores) == len(edges) else np.nan
    which = "strongest" if scores else "first"
    title = f"The {DRAWN_EDGES} {which} of its {len(edges):,} edges" if len(edges) > DRAWN_EDGES else ""
    where = ", ".join(placed) if len(placed) <= 2 else f"{len(placed):,} edges are kept only at some positions"
    return circuit_figure(graph, circuit, strengths, DRAWN_EDGES, "; ".join(filter(None, [title, where])))


def parts_figure(parts: Sequence[tuple[int, str, str]], title: str) -> Block:
    """Each (layer, name, positions) in a grid of layers by positions."""
    cells = defaultdict(list)
    for layer, name, place in parts:
        cells[layer, place].append(name)
    layers = sorted({layer for layer, _ in cells})
    places = list(dict.fromkeys(place for _, place in sorted(cells)))
    plot = go.Figure()
    most = 1
    for (layer, place), names in cells.items():
        lines = [", ".join(names[first : first + PARTS_IN_A_LINE]) for first in range(0, len(names), PARTS_IN_A_LINE)]
        most = max(most, len(lines))
        box = {"showarrow": False, "bgcolor": "white", "bordercolor": "#333", "borderpad": 3}
        plot.add_annotation(x=places.index(place), y=layers.index(layer), text="<br>".join(lines), **box)
    for update, names in ((plot.update_xaxes, places), (plot.update_yaxes, list(map(str, layers)))):
        ticks = {"tickvals": list(range(len(names))), "ticktext": [label(name) for name in names]}
        update(range=[-0.5, len(names) - 0.5], zeroline=False, **ticks)
    return figure(plot, title, "positions", "layer", height=140 + (14 + 18 * most) * len(layers))


def _links(graph: EdgeGraph, circuit: Edges, scores: Float[np.ndarray, "edge"], count: int) -> Iterator[Link]:
    senders, receivers = (ends[circuit] for ends in graph.ends)
    for edge, sender, receiver in zip(circuit[:count], senders, receivers, strict=False):
        fed = np.flatnonzero(graph.feeds[receiver])
        nodes = np.intersect1d(fed, senders).tolist() or fed.tolist() or [len(graph.senders)]
        kind = INTO.get(graph.receivers[receiver].split()[-1], OTHER)
        yield from (Link(int(sender), node, kind, float(scores[edge])) for node in nodes)


def _places(graph: EdgeGraph, links: Sequence[Link]) -> dict[int, tuple[float, float]]:
    """A row for each stage that is used. Rows are shifted against each other, so that long edges miss the nodes."""
    starts, rows = [stage.senders.start for stage in graph.stages], defaultdict(list)
    for node in sorted({node for link in links for node in link[:2]}):
        rows[np.searchsorted(starts, node, side="right")].append(node)
    places: dict[int, tuple[float, float]] = {}
    for y, nodes in enumerate(rows.values()):
        shift = 0.5 if y in (0, len(rows) - 1) else 0.1 + 0.8 * (y * 0.618 % 1)
        places |= {node: ((number + shift) / len(nodes), float(y)) for number, node in enumerate(nodes)}
    return places


def _arc(start: tuple[float, float], end: tuple[float, float], lane: int) -> dict[str, list[float]]:
    """Each kind of edge bends by its own amount, so that several between two nodes all show."""
    middle = (start[0] + end[0]) / 2 + 0.012 * (lane - 1.5), (start[1] + end[1]) / 2 + 0.1 * (lane - 1.5)
    return {axis: [start[i], middle[i], end[i]] for i, axis in enumerate("xy")}


def estimates_figure(names: Sequence[str], estimates: Estimate, exact: Estimate, count: int, method: str) -> Block:
    """The first `count` heads are the circuit's, and the rest are controls."""
    plot, named = go.Figure(), np.argsort(-np.abs(exact.value[:count]))[:NAMED_HEADS]
    both = [float(extreme([estimates.value, exact.value])) for extreme in (np.nanmin, np.nanmax)]
    plot.add_scatter(x=both, y=both, mode="lines", line={"color": "#bbbbbb", "dash": "dot"}, name="equal")
    labels = [name if number in named else "" for number, name in enumerate(names)]
    for name, part, colour in (
        ("in the circuit", slice(count), COLOURS[0]),
        ("outside it", slice(count, None), CONTROL),
    ):
        x, y = estimates.at(part), exact.at(part)
        points = {"x": x.value.tolist(), "y": y.value.tolist(), "error_x": _bars(x), "error_y": _bars(y)}
        words = {"name": name, "text": labels[part], "hovertext": names[part], "textposition": "top left"}
        plot.add_scatter(**points, **words, mode="markers+text", marker_color=colour)
    return figure(plot, "Estimates against exact effects", f"estimated effect ({method})", "exact effect", height=460)


def _bars(figures: Estimate) -> dict[str, object]:
    above, below = (figures.high - figures.value).tolist(), (figures.value - figures.low).tolist()
    return {"array": above, "arrayminus": below, "thickness": 1, "width": 0}
