"""Which plotly figures `traces` draws as plotly would. It is given no other, since it would draw that wrongly."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mechplan.views.traces import Spec, unpacked

# What is drawn, or changes nothing that a reader would take from the figure.
_ANY = "type x y xaxis yaxis name showlegend legendgroup opacity customdata ids meta uid textfont"
_ERRORS = " ".join(f"error_{x}.{key}" for x in "xy" for key in ("array", "arrayminus", "thickness", "width", "color"))
_KNOWN = {
    "scatter": f"{_ANY} {_ERRORS} mode fill fillcolor text textposition orientation line.color line.width line.dash "
    "line.shape marker.color marker.size marker.symbol marker.opacity",
    "bar": f"{_ANY} {_ERRORS} orientation marker.color marker.pattern alignmentgroup offsetgroup textposition",
    "heatmap": f"{_ANY} z colorscale zmin zmax zmid coloraxis colorbar showscale xgap ygap text texttemplate",
}
_COLOURED = ("line", "marker", "fillcolor", "colorscale", "error_x", "error_y")
_BY_HUE = re.compile(r"hs[lv]a?\(")
_DATE = re.compile(r"\d{4}-\d\d(-\d\d.*)?")


def why_not(figure: Spec) -> str | None:
    found = [*(problem for trace in figure["data"] for problem in _of_trace(trace)), *_of_layout(figure)]
    return f"it has {found[0]}" if found else None


def _of_trace(trace: Spec) -> Iterator[str]:
    kind = trace.get("type", "scatter").removesuffix("gl")
    if kind not in _KNOWN:
        yield f'a trace of the kind "{kind}"'
        return
    known = _KNOWN[kind].split()
    for key, value in trace.items():
        names = [f"{key}.{inner}" for inner in value] if key not in known and isinstance(value, Mapping) else [key]
        yield from (f'"{name}"' for name in names if name not in known and not name.startswith("hover"))
    colours = unpacked(trace.get("marker", {}).get("color", ""))
    axes = {letter: unpacked(trace.get(letter, [])) for letter in "xy"}
    distinct = {"scatter": "", "bar": "y" if trace.get("orientation") == "h" else "x", "heatmap": "xy"}[kind]
    faults = {
        "filled areas": trace.get("fill", "toself") not in ("toself", "none"),
        "lines in steps": trace.get("line", {}).get("shape", "linear") not in ("linear", "spline"),
        "colours by value": not isinstance(colours, str) and not (kind == "bar" and _all_text(colours)),
        "text from a template": "texttemplate" in trace and (trace["texttemplate"] != "%{text}" or "text" not in trace),
        "a label twice on one axis": any(len(set(map(str, axes[x]))) < len(axes[x]) for x in distinct),
        "colours in HSL or HSV": bool(_BY_HUE.search(str([trace.get(part) for part in _COLOURED]))),
        "dates": any(values and all(_DATE.fullmatch(str(x)) for x in values) for values in axes.values()),
    }
    yield from (name for name, is_so in faults.items() if is_so)


def _all_text(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def _of_layout(figure: Spec) -> Iterator[str]:
    layout = figure["layout"]
    if _BY_HUE.search(str([layout.get(part) for part in ("colorway", "coloraxis")])):
        yield "colours in HSL or HSV"
    bars = [(trace.get("xaxis"), trace.get("yaxis")) for trace in figure["data"] if trace.get("type") == "bar"]
    if len(set(bars)) < len(bars) and layout.get("barmode", "group") != "group":
        yield "stacked bars"
    for part in (part for part in layout.values() if isinstance(part, Mapping)):
        yield from (f'"{name}"' for name in ("overlaying", "reversescale", "categoryorder") if part.get(name))
    for shape in layout.get("shapes", []):
        if shape.get("type") != "line" or "domain" not in f"{shape.get('xref')}{shape.get('yref')}":
            yield "shapes other than lines across a panel"
