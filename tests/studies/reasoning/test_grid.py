import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.sparse.csgraph import floyd_warshall

import mechplan as mp
from mechplan.studies.agents.environment import Planner
from mechplan.studies.agents.grid import LAYOUT, DoorKey, State
from mechplan.studies.agents.questions import questions

STEPS = {"LEFT": (0, -1), "RIGHT": (0, 1), "UP": (-1, 0), "DOWN": (1, 0)}


def searched(layout):
    """Distances and best moves from the layout's characters, by Floyd and Warshall over every conceivable state."""
    marks = {(r, c): x for r, row in enumerate(layout.split()) for c, x in enumerate(row) if x != "#"}
    states = list(itertools.product(marks, (False, True), (False, True)))

    def after(state, move):
        (r, c), key, door = state
        cell = (r + STEPS[move][0], c + STEPS[move][1])
        mark = marks.get(cell, "#")
        return state if mark == "#" or (mark == "D" and not key) else (cell, key or mark == "K", door or mark == "D")

    edges = np.zeros((len(states), len(states)))
    for (i, state), move in itertools.product(enumerate(states), STEPS):
        edges[i, states.index(after(state, move))] = 1
    far = dict(zip(states, floyd_warshall(edges)[:, [marks[s[0]] == "G" for s in states]].min(1), strict=True))
    return far, {s: tuple(move for move in STEPS if far[after(s, move)] == far[s] - 1) for s in states}


def assert_agrees(layout):
    planner, (far, best) = Planner(DoorKey(layout)), searched(layout)
    assert planner.distance == {state: far[state] for state in planner.states}
    assert all(planner.best(state) == best[state] for state in planner.states)
    return planner


def test_the_planner_agrees_with_another_search_on_every_state():
    planner = assert_agrees(LAYOUT)
    assert len(planner.states) == 76
    assert len({state.position for state in planner.states}) == 39


@given(st.permutations("GKD###______"))
def test_the_planner_agrees_on_random_layouts(cells):
    layout = "\n".join("".join(cells[i : i + 4]) for i in (0, 4, 8))
    try:
        DoorKey(layout)
    except mp.InputError:
        assume(False)
    assert_agrees(layout)


def test_keys_doors_and_walls():
    grid = DoorKey()
    assert (grid.door, grid.key, grid.goal) == ((4, 1), (5, 5), (1, 5))
    assert grid.step(State((5, 1)), "UP") == grid.step(State((5, 1)), "LEFT") == State((5, 1))
    assert grid.step(State((6, 5)), "UP") == State((5, 5), True, False)
    assert grid.step(State((5, 1), True), "UP") == State((4, 1), True, True)


def test_the_prompt_draws_the_state_and_no_two_states_share_one():
    grid = DoorKey()
    assert "# D # # # # # # #\n# A _ _ # K _ _ #\n" in grid.prompt(State((5, 1)))
    assert "# O # # # # # # #\n# A _ _ # _ _ _ #\n" in grid.prompt(State((5, 1), True, True))
    assert len({grid.prompt(state) for state in Planner(grid).states}) == 76


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("A_K#DG", "no path to the goal"),
        ("A_DKG", "no path to the goal"),
        ("AKKDG", r"2 keys, at \[\(0, 1\), \(0, 2\)\]"),
        ("AK_G", "no door"),
        ("#####\nAKDG\n#####", "row 2: found 4 cells"),
        ("AKDGx", "row 1: found 'x'"),
        ("AKDG" + "_" * 80, "1 to 64"),
    ],
)
def test_a_bad_layout_is_refused_by_name(tmp_path, layout, message):
    (path := tmp_path / "maze.txt").write_text(layout)
    with pytest.raises(mp.InputError, match=f"maze.txt.*{message}"):
        DoorKey.read(path)


def test_a_layout_may_be_spaced_as_in_the_prompt():
    assert DoorKey("A K D G\r\n\r\n").starts == (State((0, 0)),)


def test_the_questions_and_their_true_answers():
    asked = questions(DoorKey(), State((5, 1), True, False))
    assert Counter(x.kind for x in asked) == {"status": 2, "wall": 4, "adjacent": 12, "effect": 12, "coordinate": 8}
    held = {f"has_key_after_{move}" for move in STEPS}
    expected = {"has_key", "wall_LEFT", "door_UP", "blocked_LEFT", "door_open_after_UP", *held}
    assert {x.name for x in asked if x.truth == "yes"} == expected
    assert [x.truth for x in asked if x.kind == "coordinate"] == list("51155141")
