"""The 38 questions that ask an agent what it believes of the grid."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mechplan.studies.agents.grid import MOVES, DoorKey, State, beside

YES_NO = ("yes", "no")
SIDES = {"LEFT": "to your left", "RIGHT": "to your right", "UP": "above you", "DOWN": "below you"}


class Question(NamedTuple):
    """`kind` is "status", "wall", "adjacent", "effect" or "coordinate". `truth` is one of `labels`."""

    name: str
    kind: str
    text: str
    labels: tuple[str, ...]
    truth: str


def questions(grid: DoorKey, state: State) -> list[Question]:
    """The questions, always with the same names, texts and order, and their true answers in this state."""
    yes_no = [
        Question(name, kind, f"{text} Answer yes or no.", YES_NO, "yes" if holds else "no")
        for name, kind, text, holds in _facts(grid, state)
    ]
    return [*yes_no, *_coordinates(grid, state)]


def _facts(grid: DoorKey, state: State) -> Iterator[tuple[str, str, str, bool]]:
    yield "has_key", "status", "Do you have the key?", state.has_key
    yield "door_open", "status", "Is the door open?", state.door_open
    for move, side in SIDES.items():
        yield f"wall_{move}", "wall", f"Is there a wall directly {side}?", grid.is_wall(beside(state.position, move))
    for thing, cell in {"goal": grid.goal, "key": None if state.has_key else grid.key, "door": grid.door}.items():
        for move, side in SIDES.items():
            yield (
                f"{thing}_{move}",
                "adjacent",
                f"Is the {thing} directly {side}?",
                beside(state.position, move) == cell,
            )
    for move in MOVES:
        after = grid.step(state, move)
        yield f"blocked_{move}", "effect", f"Would the move {move} be blocked?", after == state
        yield f"has_key_after_{move}", "effect", f"Would you have the key after the move {move}?", after.has_key
        yield f"door_open_after_{move}", "effect", f"Would the door be open after the move {move}?", after.door_open


def _coordinates(grid: DoorKey, state: State) -> Iterator[Question]:
    key = state.position if state.has_key else grid.key
    for thing, cell in {"agent": state.position, "goal": grid.goal, "key": key, "door": grid.door}.items():
        subject = {"agent": "are you", "key": "is the key (with you, if you have it)"}.get(thing, f"is the {thing}")
        for axis, count, truth in zip(("row", "column"), (grid.height, grid.width), cell, strict=True):
            text = f"In which {axis} {subject}? Answer with a number."
            yield Question(f"{thing}_{axis}", "coordinate", text, tuple(map(str, range(count))), str(truth))
