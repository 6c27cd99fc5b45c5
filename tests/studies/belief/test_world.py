import numpy as np
import pytest
import worlds

import mechplan as mp
from mechplan.studies.agents.grid import LAYOUT, DoorKey, State
from mechplan.studies.belief.world import World

STEPS = {"LEFT": (0, -1), "RIGHT": (0, 1), "UP": (-1, 0), "DOWN": (1, 0)}


def moved(rows, state, action):
    """The rules, written apart from the grid's."""
    (row, column), key, door = state
    to = row + STEPS[action][0], column + STEPS[action][1]
    mark = rows[to[0]][to[1]]
    return state if mark == "#" or (mark == "D" and not key) else (to, key or mark == "K", door or mark == "D")


def steps_left(rows, state):
    """A search forwards from one state. The planner searches backwards from the goal."""
    reached = {state}
    for steps in range(200):
        if any(rows[row][column] == "G" for (row, column), _, _ in reached):
            return steps
        reached = {moved(rows, one, action) for one in reached for action in STEPS}


@pytest.mark.parametrize("layout", [LAYOUT, "#######\n#__K#G#\n#_#_D_#\n#___#_#\n#######"])
def test_the_planner_agrees_with_an_independent_search_on_every_state(layout):
    world, rows = World(DoorKey(layout)), layout.split()
    assert layout != LAYOUT or (len(world.states), len(world.classes["position"])) == (76, 39)
    for state in world.open:
        after = [moved(rows, tuple(state), action) for action in world.actions]
        left = np.array([steps_left(rows, one) for one in after])
        assert [world.states[i] for i in world.successors[world.index[state]]] == after
        assert (world.optimal[world.index[state]] == (left == left.min())).all()


def test_the_planner_in_a_second_environment():
    world = World(worlds.Corridor())
    for cell, lit in world.open:
        assert world.optimal[world.index[cell, lit]].tolist() == [False, cell < 5, not lit]
    assert world.distances[0, -1] == 5 and not world.questions(world.open[0])


def test_moves_are_classed():
    world = World(DoorKey())
    path = [((7, 1), "RIGHT"), ((7, 2), "DOWN"), ((7, 2), None), ((7, 2), "LEFT"), ((7, 1), "UP"), ((6, 1), "UP")]
    decisions = [worlds.decision(world, State(cell), answer) for cell, answer in [*path, ((5, 1), "UP")]]
    decisions.append(worlds.decision(world, State((6, 2)), "LEFT", trajectory="2"))
    classes = ["optimal", "wall hit", "invalid", "backtrack", "detour", "detour", "wall hit", "detour"]
    assert world.moves(decisions) == classes


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"factors": lambda _, state: {"position": state[0]}}, "same factors"),
        ({"factors": lambda _, state: state}, "Map the same names"),
        ({"actions": ("on", "on")}, "distinct names"),
        ({"done": lambda *_: False}, "No move leads"),
        ({"questions": lambda *_: [("q", "kind", "Q?", ("a", "b"), "c")]}, "answer among them"),
        ({"questions": lambda _, state: [(str(state), "kind", "Q?", ("a", "b"), "a")]}, "same ones in every state"),
    ],
)
def test_a_faulty_environment_is_named(members, words):
    with pytest.raises(mp.InputError, match=words):
        World(type("Faulty", (worlds.Corridor,), members)()).check_questions()


def test_what_is_no_environment_or_too_large():
    with pytest.raises(mp.InputError, match="lacks actions, starts"):
        World("grid.txt")
    with pytest.raises(mp.InputError, match="2,002 reachable states"):
        World(worlds.Corridor(1001))
