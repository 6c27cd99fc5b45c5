import json
import runpy
import sys
from pathlib import Path

import pandas as pd
import planted_circuit
import pytest

import mechplan as mp
from mechplan.cli import options
from mechplan.cli.main import main

ROOT = Path(__file__).parents[2]
MINE = """
import mechplan as mp

lead = mp.Metric(lambda scores: scores[0] - scores[1], mp.answers("base_answer", "donor_answer"), name="lead")
norm = mp.Metric(lambda state: state.norm(), mp.resid(1))
labelled = mp.Metric(lambda label: label, mp.column("label"))
made = lambda: lead
bare = lambda scores: scores.max()
broken = lambda: 1 / 0
"""


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_circuit.save(tmp_path_factory.mktemp("planted"))


@pytest.fixture
def frame(planted, tmp_path, monkeypatch):
    """The planted pairs, which the working folder holds with their answers and without, beside a user's metrics."""
    monkeypatch.chdir(tmp_path)
    found = pd.read_json(planted / "pairs.jsonl", lines=True)[:20]
    found.to_csv("pairs.csv", index=False)
    found[["base", "donor"]].to_csv("bare.csv", index=False)
    Path("mine.py").write_text(MINE)
    return found


def summaries():
    return [json.loads(path.read_text()) for path in Path("runs").glob("*/summary.json")]


@pytest.mark.slow
def test_each_metric_gives_its_own_gap_in_a_folder_of_its_own(frame, planted):
    model = mp.load(planted, device="cpu")
    pairs = mp.Pairs.read(frame)
    base, donor = mp.Run(model, pairs.base), mp.Run(model, pairs.donor)
    metrics = {"prob_diff": mp.prob_diff(), "log_prob": mp.log_prob(), "kl": mp.kl(base)}
    metrics["mine.py:made"] = runpy.run_path("mine.py")["lead"]
    for name in metrics:
        assert run("handoff", "bare.csv" if name == "kl" else "pairs.csv", "--model", planted, "--metric", name) == 0
    gaps = {one.name: (donor.measure(one).values - base.measure(one).values).mean().item() for one in metrics.values()}
    assert {found["settings"]["metric"]: found["gap"] for found in summaries()} == pytest.approx(gaps, rel=1e-3)
    assert gaps["lead"] < 0 and {found["verdict"] for found in summaries()} == {"handoff"}


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["bare.csv --metric kl --steps 2", "pairs.csv --metric mine.py:lead --steps 1"])
def test_discovery_finds_the_planted_head_with_another_metric(flags, frame, planted):
    for _ in range(2):  # the second resumes
        assert run("discover", *flags.split(), "--model", planted) == 0
    (found,) = summaries()
    assert (found["verdict"], found["heads"]) == ("circuit", [planted_circuit.HEAD])


@pytest.mark.parametrize("command", ["handoff", "discover"])
def test_columns_are_renamed_and_bad_rows_dropped(command, frame, planted, capsys):
    frame.loc[1, "donor"] = frame.base[1]
    frame.loc[[2, 5], "donor"] = "When the cat and the dog and Tom gave the bag to"
    frame.rename(columns={"base": "My prompt", "donor": "b", "base_answer": "c"}).to_csv("pairs.csv")
    flags = ["pairs.csv", "--model", planted, "--rename", "My prompt=base", "--rename", "b=donor,c=base_answer"]
    assert run(command, *flags) == 2
    assert run(command, *flags, "--drop-bad-rows") == 0
    assert [found["pairs"] for found in summaries()] == [17]
    said = capsys.readouterr().err
    assert said.count("Left out") == 2 and said.count(": took ") == 1 and "row 1, as tokens" in said


@pytest.mark.slow
def test_a_metric_may_import_its_neighbour_as_it_runs(frame, planted, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("metrics").mkdir()
    Path("metrics/lazy_scale.py").write_text("SCALE = 3")
    lazy = "def scaled(scores):\n    from lazy_scale import SCALE\n    return SCALE * lead.fn(scores)\n"
    Path("metrics/mine.py").write_text(f"{MINE}{lazy}lazy = mp.Metric(scaled, *lead.reads, name='lazy')")
    for name in ("lazy", "lead"):
        assert run("handoff", "pairs.csv", "--model", planted, "--metric", f"metrics/mine.py:{name}") == 0
    gaps = {found["settings"]["metric"]: found["gap"] for found in summaries()}
    assert gaps["lazy"] == pytest.approx(3 * gaps["lead"], rel=1e-4)


BAD = {
    "handoff pairs.csv --metric logit-diff": "Give logit_diff, prob_diff",
    "handoff pairs.csv --metric absent.py:lead": "no file absent.py",
    "handoff pairs.csv --metric mine.py:led": "Its metrics are ['lead', 'norm', 'labelled']",
    "handoff pairs.csv --metric mine.py:bare": "which is not a Metric",
    "handoff pairs.csv --metric mine.py:broken": "mine.py, line 9 raised ZeroDivisionError",
    "handoff --metric mine.py:labelled": "has no label",
    "handoff bare.csv": "--metric kl, which needs no answers",
    "handoff pairs.csv --rename base": "as in --rename prompt=base",
    "handoff pairs.csv --rename prompt=base": 'no column "prompt"',
    "handoff --rename a=base": "is for a file",
    "discover --drop-bad-rows": "is for a file",
    "discover pairs.csv --metric mine.py:norm": "need a metric of the logits",
    "discover bare.csv --metric kl --steps 1": "no gradient at the base",
}


@pytest.mark.parametrize("command", BAD)
def test_a_bad_flag_is_refused_before_the_weights_load(command, frame, capsys, monkeypatch):
    monkeypatch.setattr(options, "load", lambda *_, **__: pytest.fail("a model was loaded"))
    assert run(*command.split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert BAD[command] in message


@pytest.mark.acceptance
def test_gpt2s_greater_than_circuit_has_the_published_heads_and_mlps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "years.csv"])
    runpy.run_path(str(ROOT / "scripts/greater_than.py"))
    assert run("discover", "years.csv", "--metric", "prob_diff", "--device", "cpu") == 0
    (found,) = summaries()
    print(found["finding"], found["heads"], found["mlps"])
    assert found["faithfulness"] > 0.8 and found["lead_over_shuffled"] > 0.5
    assert found["verdict"] == "circuit"
    assert all(head in found["heads"][:20] for head in ([5, 1], [5, 5], [6, 9], [7, 10], [8, 8], [8, 11], [9, 1]))
    assert {8, 9, 10, 11} <= set(found["mlps"][:6])
