"""A plotly figure's JSON, drawn in matplotlib. It knows scatters, bars and heatmaps, which are all that we draw."""

from __future__ import annotations

import base64
import html
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, Normalize
from plotly.colors import sequential

from mechplan.views.figures import COLOURS, literal

Spec = Mapping[str, Any]

MOST_TICKS = 40
CHARACTERS_TO_THE_INCH = 13
TITLE_CHARACTERS = 85
POINTS = 0.72  # to a pixel
_DASHES = {"solid": "-", "dash": "--"}
_SYMBOLS = {"diamond": "D", "triangle-down": "v", "triangle-up": "^", "square": "s", "x": "x", "cross": "P"}


def panels(canvas: Any, figure: Spec) -> list[Any]:
    """Axes for each of a figure's panels, in the same grid."""
    corners = [[_axis(figure, name).get("domain", [0])[0] for name in pair] for pair in _pairs(figure)]
    lefts, bottoms = (sorted(set(ends)) for ends in zip(*corners, strict=True))
    grid = canvas.add_gridspec(len(bottoms), len(lefts))
    return [canvas.add_subplot(grid[-1 - bottoms.index(y), lefts.index(x)]) for x, y in corners]


def draw(figure: Spec, axes: Sequence[Any]) -> None:
    layout = figure["layout"]
    drawn = [_Panel(figure, pair, ax) for pair, ax in zip(_pairs(figure), axes, strict=True)]
    title = "\n".join(textwrap.wrap(_title(layout), TITLE_CHARACTERS))
    notes = layout.get("annotations", [])
    if len(axes) > 1:
        axes[0].figure.suptitle(title)
        for panel, pair in zip(drawn, _pairs(figure), strict=True):
            panel.ax.set_title(_panel_title(notes, *(_axis(figure, name).get("domain", [0, 1]) for name in pair)))
    else:
        axes[0].set_title(title, pad=14 if any(note.get("yref") == "paper" for note in notes) else 6)
    for image, scale in {id(scale): (image, scale) for panel in drawn for image, scale in panel.images}.values():
        own = [panel.ax for panel in drawn if any(scale is other for _, other in panel.images)]
        words = textwrap.fill(_title(scale.get("colorbar", {})), max(20, _room(own[0], "y")))
        own[0].figure.colorbar(image, ax=own, label=words, shrink=1 if len(own) == 1 else 0.6)


def _panel_title(notes: Sequence[Spec], across: Sequence[float], up: Sequence[float]) -> str:
    """Plotly has none, but only notes that stand above a panel or beside it."""
    places = [(sum(across) / 2, up[1]), (across[1], sum(up) / 2)]
    on_paper = [note for note in notes if note.get("xref") == note.get("yref") == "paper"]
    own = [note for note in on_paper for place in places if np.allclose([note["x"], note["y"]], place, atol=1e-3)]
    return ", ".join(_text(note["text"]) for note in own)


def _pairs(figure: Spec) -> list[tuple[str, str]]:
    return list(dict.fromkeys(map(_pair, figure["data"]))) or [("x", "y")]


def _pair(trace: Spec) -> tuple[str, str]:
    return trace.get("xaxis", "x"), trace.get("yaxis", "y")


def _axis(figure: Spec, name: str) -> Spec:
    return figure["layout"].get(f"{name[0]}axis{name[1:]}", {})


def _room(ax: Any, letter: str) -> int:
    """About how many characters fit along one of a panel's axes."""
    pixels = ax.bbox.width if letter == "x" else ax.bbox.height
    return max(1, int(CHARACTERS_TO_THE_INCH * pixels / ax.figure.dpi))


def _text(words: Any) -> str:
    return literal(html.unescape(re.sub(r"</?[a-z]+>", "", str(words).replace("<br>", "\n"))))


def _title(owner: Spec) -> str:
    return _text(owner.get("title", {}).get("text", ""))


def unpacked(values: Any) -> Any:
    """Plotly packs numpy's arrays."""
    if not isinstance(values, dict):
        return values
    shape = [int(size) for size in values.get("shape", "-1").split(",")]
    return np.frombuffer(base64.b64decode(values["bdata"]), values["dtype"]).reshape(shape).tolist()


def _colour(given: Any) -> Any:
    if isinstance(given, list):
        return list(map(_colour, given))
    if isinstance(given, str) and given.startswith("rgb"):
        red, green, blue, *alpha = map(float, re.findall(r"[\d.]+", given))
        return red / 255, green / 255, blue / 255, *alpha
    return given


class _Scale:
    """One axis. Categories are numbered in the order in which they come."""

    def __init__(self, spec: Spec):
        self.spec = spec
        self.categories: dict[Any, int] = {}

    def places(self, given: Any) -> np.ndarray:
        values = unpacked(given)
        if self.spec.get("type") == "category" or any(isinstance(value, str) for value in values):
            values = [None if x is None else self.categories.setdefault(x, len(self.categories)) for x in values]
        return np.array(values, dtype=float)

    def finish(self, ax: Any, letter: str) -> None:
        axis = getattr(ax, f"{letter}axis")
        is_log = self.spec.get("type") == "log"
        ax.set(**{f"{letter}label": _title(self.spec)}, **({f"{letter}scale": "log"} if is_log else {}))
        if is_log:
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        if self.categories:
            self._name_ticks(axis, letter)
        elif "tickvals" in self.spec:
            axis.set_ticks(self.spec["tickvals"], [_text(x) for x in self.spec.get("ticktext", self.spec["tickvals"])])
        if ends := self.spec.get("range"):
            ax.set(**{f"{letter}lim": [10**end if is_log else end for end in ends]})
        elif self.spec.get("rangemode") == "tozero":
            ax.set(**{f"{letter}lim": [0, None]})
        if self.spec.get("autorange") == "reversed":
            axis.set_inverted(True)

    def _name_ticks(self, axis: Any, letter: str) -> None:
        step = math.ceil(len(self.categories) / (MOST_TICKS if letter == "x" else 5 * axis.figure.get_figheight()))
        names = [_text(name) for name in self.categories]
        room = _room(axis.axes, letter)
        if letter == "x" and all(name.isdigit() for name in names):  # a reader can count between numbers
            step = max(step, math.ceil(len(names) * (max(map(len, names)) + 1) / room))
        names = names[::step]
        crowded = letter == "x" and len(names) * max(map(len, names)) > room
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        axis.set_ticks(range(0, len(self.categories), step), names, **slant)


class _Panel:
    def __init__(self, figure: Spec, pair: tuple[str, str], ax: Any):
        self.layout = figure["layout"]
        self.ax = ax
        self.x, self.y = (_Scale(_axis(figure, name)) for name in pair)
        self.images: list[tuple[Any, Spec]] = []
        self.traces = [trace for trace in figure["data"] if _pair(trace) == pair]
        self.all_traces = figure["data"]
        colours = self.layout.get("colorway", COLOURS)
        for trace in self.traces:
            kinds = {"bar": self._bars, "heatmap": self._heatmap}
            number = next(i for i, other in enumerate(figure["data"]) if other is trace)
            kinds.get(trace.get("type"), self._scatter)(trace, _colour(colours[number % len(colours)]))
        self.x.finish(ax, "x")
        self.y.finish(ax, "y")
        self._marks(pair)
        self._frame()

    def _frame(self) -> None:
        self.ax.spines[["top", "right"]].set_visible(False)
        if self.x.spec.get("visible") is False:
            self.ax.set_axis_off()
        names = self.ax.get_legend_handles_labels()[1]
        if len(names) > 1 and self.layout.get("showlegend", True):
            below = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": 4}
            beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
            self.ax.legend(
                frameon=False, **(below if self.layout.get("legend", {}).get("orientation") == "h" else beside)
            )

    def _points(self, trace: Spec) -> tuple[np.ndarray, np.ndarray]:
        count = len(unpacked(trace.get("x", trace.get("y", []))))
        return self.x.places(trace.get("x", range(count))), self.y.places(trace.get("y", range(count)))

    def _scatter(self, trace: Spec, usual: Any) -> None:
        x, y = self._points(trace)
        mode = trace.get("mode", "lines+markers")
        line = trace.get("line", {})
        marker = trace.get("marker", {})
        own = line.get("color") or marker.get("color")
        colour = _colour(own) if isinstance(own, str) else usual
        style = {"color": colour, "alpha": trace.get("opacity"), "label": _legend(trace)}
        if trace.get("fill") == "toself" and len(x):
            self.ax.fill(x, y, color=_colour(trace.get("fillcolor", colour)), alpha=trace.get("opacity"), linewidth=0)
        if "lines" in mode:
            shape = _bent(x, y) if line.get("shape") == "spline" and len(x) == 3 else (x, y)
            dash = _DASHES.get(line.get("dash", "solid"), ":")
            self.ax.plot(*shape, linestyle=dash, linewidth=POINTS * line.get("width", 2), **style)
            style["label"] = None
        if "markers" in mode:
            symbol = str(marker.get("symbol", "circle"))
            sizes = np.square(POINTS * np.array(unpacked(marker.get("size", 6)), dtype=float))
            hollow = {"facecolors": "none"} if symbol.endswith("-open") else {}
            self.ax.scatter(x, y, sizes, marker=_SYMBOLS.get(symbol.removesuffix("-open"), "o"), **style, **hollow)
        self._errors(trace, x, y, colour)
        if "text" in mode:
            beside = {"ha": "right", "va": "bottom"} if "markers" in mode else {"ha": "center", "va": "center"}
            for *place, words in zip(x, y, trace.get("text", ()), strict=False):
                self.ax.annotate(_text(words), place, fontsize=8, **beside)

    def _errors(self, trace: Spec, x: np.ndarray, y: np.ndarray, colour: Any) -> None:
        for letter in "xy":
            if "array" in (error := trace.get(f"error_{letter}", {})):
                sides = np.array(
                    [unpacked(error.get("arrayminus", error["array"])), unpacked(error["array"])], dtype=float
                )
                self.ax.errorbar(x, y, **{f"{letter}err": sides.clip(0)}, fmt="none", ecolor=colour, elinewidth=0.8)

    def _bars(self, trace: Spec, usual: Any) -> None:
        x, y = self._points(trace)
        siblings = [other for other in self.traces if other.get("type") == "bar"]
        thickness = 0.8 / len(siblings)
        shift = thickness * (next(i for i, other in enumerate(siblings) if other is trace) + 0.5) - 0.4
        style = {"color": _colour(trace.get("marker", {}).get("color", usual)), "label": _legend(trace)}
        if trace.get("orientation") == "h":
            y = y + shift
            self.ax.barh(y, x, thickness, **style)
            self.ax.axvline(0, color="#999999", linewidth=0.6)
            self.ax.margins(y=0.4 / max(1, len(y)))
        else:
            x = x + shift
            self.ax.bar(x, y, thickness, **style)
        self._errors(trace, x, y, "#333333")

    def _heatmap(self, trace: Spec, _: Any) -> None:
        values = np.array(unpacked(trace["z"]), dtype=float)
        x = self.x.places(trace.get("x", range(values.shape[1])))
        y = self.y.places(trace.get("y", range(values.shape[0])))
        scale = self.layout.get(trace["coloraxis"], {}) if "coloraxis" in trace else trace
        stops = scale.get("colorscale") or list(zip(np.linspace(0, 1, 10), sequential.Viridis, strict=True))
        colours = LinearSegmentedColormap.from_list("", [(place, _colour(colour)) for place, colour in stops])
        norm = self._limits(trace, scale)
        # Cells as shapes stay sharp in print, but very many make a heavy file.
        image = self.ax.pcolormesh(
            _borders(x), _borders(y), values, cmap=colours, norm=norm, rasterized=values.size > 5000
        )
        self.ax.set_facecolor(self.layout.get("plot_bgcolor", "white"))
        if "scaleanchor" in self.y.spec:
            self.ax.set_aspect("equal")
        if scale.get("showscale", True):
            self.images.append((image, scale))
        lengths = [max(1, len(_text(words))) for words in np.ravel(trace.get("text", ""))]
        size = min(8, 620 / values.shape[1] / np.quantile(lengths, 0.95))
        for (row, column), words in np.ndenumerate(trace["text"]) if "texttemplate" in trace else ():
            is_dark = np.dot(colours(norm(values[row, column]))[:3], [0.3, 0.6, 0.1]) < 0.5
            ink = "white" if is_dark else "black"
            self.ax.text(x[column], y[row], _text(words), ha="center", va="center", fontsize=size, color=ink)

    def _limits(self, trace: Spec, scale: Spec) -> Normalize:
        letter = "z" if scale is trace else "c"
        sharing = (
            [trace] if scale is trace else [x for x in self.all_traces if x.get("coloraxis") == trace["coloraxis"]]
        )
        values = np.concatenate([np.array(unpacked(one["z"]), dtype=float).ravel() for one in sharing])
        known = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
        if (middle := scale.get(f"{letter}mid")) is not None:
            reach = np.abs(known - middle).max() or 1
            return Normalize(middle - reach, middle + reach)
        return Normalize(scale.get(f"{letter}min", known.min()), scale.get(f"{letter}max", known.max()))

    def _marks(self, pair: tuple[str, str]) -> None:
        """Lines across the panel, and notes at places in it."""
        for shape in self.layout.get("shapes", []):
            style = {"color": "#555555", "linestyle": ":", "linewidth": 1}
            if (shape.get("type"), shape.get("xref"), shape.get("yref")) == ("line", pair[0], f"{pair[1]} domain"):
                self.ax.axvline(self.x.places([shape["x0"]])[0], **style)
            if (shape.get("type"), shape.get("xref"), shape.get("yref")) == ("line", f"{pair[0]} domain", pair[1]):
                self.ax.axhline(self.y.places([shape["y0"]])[0], **style)
        for note in self.layout.get("annotations", []):
            if note.get("xref", "x") == pair[0] and "x" in note and "y" in note:
                self._note(note)

    def _note(self, note: Spec) -> None:
        x = self.x.places([note["x"]])[0]
        x = 10**x if self.x.spec.get("type") == "log" else x
        if note.get("yref", "y").endswith(("paper", "domain")):
            place = {"transform": self.ax.get_xaxis_transform(), "va": "bottom"}
            self.ax.text(x, note["y"], _text(note["text"]), ha="center", fontsize=8, **place)
            return
        box = {"facecolor": "white", "edgecolor": "#333333", "linewidth": 0.6, "pad": 2} if "bgcolor" in note else None
        self.ax.text(
            x, self.y.places([note["y"]])[0], _text(note["text"]), ha="center", va="center", fontsize=8, bbox=box
        )


def _legend(trace: Spec) -> str | None:
    return _text(trace["name"]) if "name" in trace and trace.get("showlegend", True) else None


def _borders(centres: np.ndarray) -> np.ndarray:
    halves = np.diff(centres) / 2 if len(centres) > 1 else np.array([0.5])
    return np.concatenate(
        [[centres[0] - halves[0]], centres[:-1] + halves[: len(centres) - 1], [centres[-1] + halves[-1]]]
    )


def _bent(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The parabola through three points."""
    along = np.linspace(0, 2, 17)
    return np.polyval(np.polyfit([0, 1, 2], x, 2), along), np.polyval(np.polyfit([0, 1, 2], y, 2), along)
