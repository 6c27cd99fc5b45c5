"""Values and beliefs, drawn on the grid."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots

from mechplan import toolkit
from mechplan.studies.agents.grid import DoorKey, State
from mechplan.studies.belief.findings import Findings
from mechplan.studies.belief.world import World
from mechplan.toolkit import nanmean

STAGES = {"pre": "before reasoning", "post": "after reasoning"}
PHASES = {(False, False): "no key", (True, False): "key, door shut", (True, True): "door open"}
ARROWS = {"LEFT": "←", "RIGHT": "→", "UP": "↑", "DOWN": "↓"}
WALL, UNMEASURED = "#444444", "#d9d9d9"
SCALES = {"belief": [[0, "#ffffff"], [1, "#3a9ad9"]], "value": [[0, "#e8803a"], [0.5, "#ffffff"], [1, "#3a9ad9"]]}

Cells = Float[np.ndarray, "row column"]
Panel = tuple[Cells, Mapping[tuple[int, int], str]]  # and the marks to write on it


def belief_maps(found: Findings) -> Iterator[Any]:
    visited = found.world.visited(found.decisions)
    in_state = visited == np.arange(len(found.world.states))[:, None]
    for name, stage in found.stages.items():
        if stage.belief is not None:
            truth = nanmean(np.where(in_state, stage.belief, np.nan))
            yield _state_map(found.world, truth, f"Belief in the true state, {STAGES[name]}", "belief")


def value_maps(found: Findings) -> Iterator[Any]:
    titles = {
        ("pre", "own"): "Values fitted to the actions forced before reasoning",
        ("post", "own"): "Values fitted to the actions after reasoning",
        ("post", "planner"): "Control: values fitted to the planner's actions",
    }
    for (name, kind), title in titles.items():
        if kind in (values := found.stages[name].values):
            yield _state_map(found.world, values[kind] - nanmean(values[kind]), title, "value")


def decision_maps(found: Findings, numbers: Sequence[int]) -> Iterator[Any]:
    """For each of some decisions, the belief over positions after reasoning, with the move that was made."""
    world, belief = found.world, found.stages["post"].belief
    if (grid := world.grid) is None or belief is None or not numbers:
        return
    panels = {}
    for number in numbers:
        decision = found.decisions[number]
        marks = {**_marks(grid, decision.state), decision.state.position: f"A{ARROWS[str(decision.answer)]}"}
        cells = _cells(grid, world.states, belief[:, number])
        panels[f"trajectory {decision.trajectory}, step {decision.step}"] = cells, marks
    yield _draw(grid, panels, "Where the decoded belief puts the agent (A), and the move that it made", "belief")


def _state_map(world: World, values: Float[np.ndarray, "state"], title: str, units: str) -> Any:
    if (grid := world.grid) is None:
        return toolkit.table(["state", units], zip(world.states, values, strict=True), fold=title)
    panels = {}
    for phase, name in PHASES.items():
        if within := [i for i, state in enumerate(world.states) if state[1:] == phase]:
            states = [world.states[i] for i in within]
            panels[name] = _cells(grid, states, values[within]), _marks(grid, states[0])
    return _draw(grid, panels, title, units)


def _cells(grid: DoorKey, states: Sequence[State], values: Float[np.ndarray, "state"]) -> Cells:
    """The sum over the states in each cell."""
    cells, where = np.full((grid.height, grid.width), np.nan), tuple(np.array([one.position for one in states]).T)
    cells[where] = 0
    np.add.at(cells, where, values)
    return cells


def _marks(grid: DoorKey, state: State) -> dict[tuple[int, int], str]:
    return {grid.goal: "G", grid.key: "" if state.has_key else "K", grid.door: "O" if state.door_open else "D"}


def _draw(grid: DoorKey, panels: Mapping[str, Panel], title: str, units: str) -> Any:
    plot = make_subplots(1, len(panels), subplot_titles=list(panels), horizontal_spacing=0.04)
    walls = [[int(mark == "#") for mark in row] for row in grid.rows]
    ground = {"colorscale": [[0, UNMEASURED], [1, WALL]], "zmin": 0, "zmax": 1, "showscale": False, "hoverinfo": "skip"}
    hover = {"hovertemplate": "(%{y}, %{x}): %{z:.3f}<extra></extra>", "hoverongaps": False}
    for column, (cells, marks) in enumerate(panels.values(), 1):
        rows, columns = zip(*marks, strict=True)
        plot.add_trace(go.Heatmap(z=walls, xgap=1, ygap=1, **ground), 1, column)
        plot.add_trace(go.Heatmap(z=cells.tolist(), xgap=1, ygap=1, coloraxis="coloraxis", **hover), 1, column)
        words = {"text": list(marks.values()), "textfont": {"color": "black"}, "hoverinfo": "skip"}
        plot.add_trace(go.Scatter(x=columns, y=rows, mode="text", showlegend=False, **words), 1, column)
        plot.update_yaxes(scaleanchor=f"x{column}".removesuffix("1"), row=1, col=column)
    ends = {"cmin": 0, "cmax": 1} if units == "belief" else {"cmid": 0}
    bare = {
        "showgrid": False,
        "zeroline": False,
        "constrain": "domain",
        "dtick": 1 + max(grid.width, grid.height) // 16,
    }
    plot.update_layout(coloraxis={"colorscale": SCALES[units], "colorbar": {"title": {"text": units}}, **ends})
    plot.update_xaxes(range=[-0.5, grid.width - 0.5], **bare).update_yaxes(range=[grid.height - 0.5, -0.5], **bare)
    return plot.update_annotations(font_size=13).update_layout(title_text=title, height=360)
