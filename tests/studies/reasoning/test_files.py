import json
from pathlib import Path

import pytest

import mechplan as mp
from mechplan.studies.reasoning import read_decisions

ROW = {"prompt": "Which?", "reasoning": "Think.", "options": ["A", "B"], "answer": "A"}


def written(tmp_path, *rows):
    (path := tmp_path / "traces.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def test_the_first_stored_format_still_reads():
    first, second = read_decisions(Path(__file__).parents[2] / "fixtures" / "decisions-v1.jsonl")
    assert (first.answer, first.best, first.trajectory, first.options) == ("UP", ("UP",), "7", ("UP", "DOWN"))
    assert (second.answer, second.final, second.step) == (None, "sideways", 1)


@pytest.mark.parametrize("options", ["yes|no", '"yes, no"', '"[""yes"", ""no""]"'])
def test_a_spreadsheet(tmp_path, options):
    (path := tmp_path / "t.csv").write_text(f"Prompt,Reasoning,Options,Answer,Trajectory ID\nQ,Hm.,{options},No,t1\n")
    (one,) = read_decisions(path)
    assert (one.options, one.answer, one.trajectory) == (("yes", "no"), "no", "t1")


def test_numbers_are_options_too(tmp_path):
    (one,) = read_decisions(written(tmp_path, ROW | {"options": [0, 1], "answer": 0, "best": 0, "trajectory": 0}))
    assert (one.options, one.answer, one.best, one.trajectory) == (("0", "1"), "0", ("0",), "0")


def test_rows_with_one_prompt_are_one_trajectory_unless_told(tmp_path):
    found = read_decisions(written(tmp_path, ROW, ROW | {"prompt": "And?"}, ROW))
    assert [one.trajectory for one in found] == ["row 1", "row 2", "row 1"]


def test_reasoning_is_sampled_only_where_the_file_has_none(tmp_path):
    bare = {"prompt": "Which?", "options": ["A", "B"]}
    assert [one.reasoning for one in read_decisions(written(tmp_path, bare, bare))] == [None, None]
    assert [one.reasoning for one in read_decisions(written(tmp_path, ROW, bare))] == ["Think.", ""]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"options": ["A"]}, "2 to 100 options"),
        ({"options": ["A", "A"]}, "all differ"),
        ({"options": ["A", None]}, "none empty"),
        ({"prompt": 3}, "chat messages"),
        ({"reasoning": ["a"]}, "Give text"),
        ({"best": "C"}, "Choose among them"),
        ({"format_version": 99}, "Upgrade"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, message):
    with pytest.raises(mp.InputError, match=f"traces.jsonl, row 2.*{message}"):
        read_decisions(written(tmp_path, ROW, ROW | change))
