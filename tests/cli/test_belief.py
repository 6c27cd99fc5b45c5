import inspect
import json

import pandas as pd
import pytest

from mechplan.cli.belief import belief
from mechplan.cli.main import main
from mechplan.organisms.reasoner import is_whim
from mechplan.studies.belief import study_belief

LAYOUT = "#######\n#__K#G#\n#___D_#\n#___#_#\n#######\n"
PARTS = ("gap", "information", "regret", "entropy")


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["belief", *map(str, arguments)])
    return stop.value.code


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (LAYOUT.replace("D_#", "D##"), "no path to the goal"),
        (LAYOUT.replace("#___D", "#K__D"), "found 2 keys"),
        (LAYOUT.replace("#___D", "#__D"), "row 3: found 6 cells"),
    ],
)
def test_a_bad_layout_is_refused_before_the_model_loads(layout, words, tmp_path, capsys):
    (tmp_path / "grid.txt").write_text(layout)
    assert run("--layout", tmp_path / "grid.txt", "--model", "no-such-model", "--out", tmp_path / "out") == 2
    error = capsys.readouterr().err
    assert words in error and "grid.txt" in error and "Loading" not in error


def test_the_commands_defaults_are_the_functions():
    command, function = (inspect.signature(one).parameters for one in (belief, study_belief))
    shared = (command.keys() & function.keys()) - {"model"}
    assert len(shared) == 13 and all(command[name].default == function[name].default for name in shared)


def test_a_short_run_on_another_layout_says_what_it_lacks(tiny_folder, tmp_path, capsys):
    (tmp_path / "grid.txt").write_text(LAYOUT)
    sizes = ["--trajectories", 3, "--max-steps", 2, "--max-tokens", 3, "--questioned", 0]
    assert run("--layout", tmp_path / "grid.txt", "--model", tiny_folder("llama"), *sizes, "--out", tmp_path / "o") == 0
    found, printed = summary(tmp_path / "o"), capsys.readouterr()
    assert found["verdict"] == "too little data" and found["counts"]["states"] == 29
    assert all(found[stage][part] is None for stage in ("pre", "post") for part in PARTS)
    assert "30 more usable steps" in " ".join(printed.out.split()) and "too few for a fit" in printed.err


@pytest.mark.slow
def test_the_organisms_planted_bad_moves_have_a_larger_gap(full, tmp_path):
    assert run("--out", tmp_path, *([] if full else ["--max-steps", 3, "--questioned", 8])) == 0
    found, table = summary(tmp_path), pd.read_csv(tmp_path / "decisions.csv").dropna(subset="post_planner_gap")
    whim = table["reasoning"].map(is_whim)
    planted, good = table["post_planner_gap"][whim], table["post_planner_gap"][~whim & (table["move"] == "optimal")]
    assert len(planted) >= 30 and planted.mean() > 5 * good.mean()
    assert found["intervals"]["gap_by_move"]["bad_minus_optimal"][0] > found["gap_by_move"]["optimal"]
    assert found["action_accuracy"]["post"]["planner_one_hot"] >= 0.99
    assert found["decoded"]["post"]["probes"]["whole_state"] > 0.8 > 0.1 > found["decoded"]["post"]["blind"]["position"]
    for kind in ("probes", "blind"):
        assert all(0 <= low < high <= 1 for low, high in found["intervals"]["decoded"]["post"][kind].values())
    for scores in found["reported"]["post"].values():
        assert scores["all"]["accuracy"] > 0.97 > scores["all"]["commonest"]
    assert found["says_blocked"]["post"]["wall hit"] > 0.9 > 0.1 > found["says_blocked"]["post"]["optimal"]
    assert "says nothing of real models" in found["finding"]


@pytest.mark.acceptance
def test_a_real_chat_models_poor_play_is_reported_as_it_is(tmp_path):
    sizes = {"--trajectories": 12, "--max-steps": 1, "--max-tokens": 160, "--questioned": 1, "--max-cuts": 1}
    flags = [part for pair in sizes.items() for part in pair]
    assert run("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu", *flags, "--out", tmp_path) == 0
    found, table = summary(tmp_path), pd.read_csv(tmp_path / "decisions.csv")
    assert found["counts"]["moves"]["invalid"] == table["answer"].isna().sum() > 0
    assert found["play"]["optimal"] == (table["move"] == "optimal").mean() < 0.5
    assert found["verdict"] == "too little data" and found["post"]["gap"] is None and found["needs"]["post"]["steps"]
    assert 0 < found["play"]["forced_outside"] < 1
