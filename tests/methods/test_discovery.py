import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import planted_circuit
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from peak import on_linux, peak_bytes

import mechplan as mp
from mechplan.cli.main import main
from mechplan.methods.circuits import edges
from mechplan.methods.circuits.discovery import RESOLUTION, fewest

ROOT = Path(__file__).parents[2]
KNOWN = [[9, 9], [9, 6], [10, 0], [10, 7], [11, 10], [7, 3], [7, 9], [8, 6], [8, 10], [5, 5], [6, 9], [3, 0]]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_circuit.save(tmp_path_factory.mktemp("planted"))


@pytest.fixture(scope="module")
def found(planted):
    return mp.discover_circuit(*planted_circuit.load(planted), out=planted / "out")


def discover(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["discover", *map(str, arguments)])
    return stop.value.code


def test_the_planted_head_is_found_and_the_controls_fail(found, planted):
    assert found.verdict == "circuit" and found.heads == [planted_circuit.HEAD]
    assert found.faithfulness > 0.9 and found.random_faithfulness < 0.1 and found.shuffled_faithfulness < 0.6
    circuit = {(x["sender"], x["receiver"]) for x in json.loads((planted / "out/circuit.json").read_text())["edges"]}
    assert (
        {("input", "1.1 v"), ("1.2", "logits")}
        <= circuit
        <= {("input", "1.1 k"), ("input", "1.1 v"), ("1.2", "logits")}
    )
    exact = found.results["exact"].effect.values
    assert exact[0] == pytest.approx(1, abs=1e-3) and np.abs(exact[1:]).max() < 1e-3


def test_the_pairs_that_choose_are_not_those_that_are_reported(found):
    chosen, reported = (set(found.results[name].values.example.values) for name in ("edges", "curve"))
    assert not chosen & reported and len(chosen | reported) == 45 and reported == set(found.reported_pairs)
    assert found.results["curve"].effect.sel(circuit="strongest edges", edges=found.edges) == found.faithfulness


def test_the_circuit_file_keeps_its_format(found, planted):
    now, first = (
        json.loads(x.read_text()) for x in (planted / "out/circuit.json", ROOT / "tests/fixtures/circuit-v1.json")
    )
    assert now["format_version"] == first["format_version"] and len(now["edges"]) == found.edges
    for new, old in ((now, first), (now["edges"][0], first["edges"][0]), (now["shape"], first["shape"])):
        assert all(isinstance(new[key], type(entry)) for key, entry in old.items())


def test_a_stopped_run_resumes_to_the_same_circuit(found, planted, tmp_path, monkeypatch):
    model, pairs = planted_circuit.load(planted)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "mechplan.methods.circuits.discover.measure_faithfulness", mock.Mock(side_effect=KeyboardInterrupt)
        )
        mp.discover_circuit(model, pairs, out=tmp_path)
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.glob("pieces/*")}
    assert mp.discover_circuit(model, pairs, out=tmp_path).summary == found.summary
    assert len(saved) > 4 and saved == {path: path.stat().st_mtime_ns for path in saved}
    with pytest.raises(mp.InputError, match="not the same: threshold"):
        mp.discover_circuit(model, pairs, threshold=0.5, out=tmp_path)


@given(st.integers(1, 40000), st.integers(0, 40000))
def test_the_search_ends_just_above_the_smallest_size_that_is_enough(needed, spare):
    count, value = fewest(lambda counts: [float(count >= needed) for count in counts], needed + spare, 0.95)
    assert needed <= count <= needed * (1 + RESOLUTION) and value == 1


def test_a_model_that_cannot_do_the_task_gets_that_verdict(planted, tmp_path, capsys, monkeypatch):
    swapped = (planted / "pairs.jsonl").read_text().replace("base_", "x_").replace("donor_", "base_")
    (tmp_path / "pairs.jsonl").write_text(swapped.replace("x_", "donor_"))
    arguments = [tmp_path / "pairs.jsonl", "--model", planted, "--out", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.delattr(edges, "estimates")
        assert discover(*arguments) == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert [summary[key] for key in ("verdict", "heads", "edges", "faithfulness")] == ["cannot do task", [], 0, None]
    assert not (tmp_path / "out/circuit.json").exists()
    assert discover(*arguments, "--force") == 0
    assert json.loads((tmp_path / "out/summary.json").read_text())["heads"] == [planted_circuit.HEAD]
    assert "may be noise" in " ".join(capsys.readouterr().out.split())


def test_bad_input_is_refused_before_any_work(planted, tiny_model, tmp_path, capsys):
    assert discover("--model", planted, "--threshold", "95", "--out", tmp_path) == 2
    assert "--threshold: found 95" in capsys.readouterr().err
    mirrored = mp.Pairs([" Tom to", " Dan to"], [" Dan to", " Tom to"], [" Dan", " Tom"], [" Tom", " Dan"])
    with pytest.raises(mp.InputError, match="one distinct pair"):
        mp.discover_circuit(tiny_model("llama"), mirrored)
    with pytest.raises(mp.InputError, match="ordinary attention"):
        mp.discover_circuit(tiny_model("qwen3.5"), tiny.pairs(), out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_script_goes_from_pairs_to_a_circuit_tested_on_others(planted, tmp_path, monkeypatch):
    lines = (planted / "pairs.jsonl").read_text().splitlines()
    files = [tmp_path / "first.jsonl", tmp_path / "second.jsonl"]
    for file, some in zip(files, (lines[:30], lines[30:]), strict=True):
        file.write_text("\n".join(some))
    out = tmp_path / "out"
    monkeypatch.setattr(sys, "argv", ["", *map(str, files), "--model", str(planted), "--out", str(out)])
    runpy.run_path(str(ROOT / "scripts/discover_circuit.py"))
    tested = mp.Report.load(out / "second")
    assert tested.verdict == "circuit" and tested.pairs == 15 and tested.faithfulness > 0.8
    assert tested.adds == pytest.approx({"1.2": tested.faithfulness}, abs=1e-4)  # nothing is left without it
    assert (out / "circuit.pdf").read_bytes().startswith(b"%PDF")
    assert mp.Result.load(out / "paths").effect.shape == (3, 4)


@pytest.mark.slow
def test_gpt2s_strongest_edges_are_sent_by_the_known_heads(gpt2):
    strength = abs(mp.score_edges(gpt2, mp.ioi_pairs(6), steps=2).effect).sum("receiver").to_series()
    strongest = strength.filter(like=".").nlargest(26).index
    assert sum(f"{layer}.{head}" in strongest for layer, head in KNOWN) >= 10


@pytest.mark.acceptance
@on_linux
def test_the_default_command_finds_the_known_circuit_in_gpt2(tmp_path):
    command = "from mechplan.cli.main import main; main()"
    assert peak_bytes(command, "discover", "--device", "cpu", "--out", tmp_path) < 4e9
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["chosen_faithfulness"] >= 0.95 and summary["faithfulness"] >= 0.85
    assert summary["edges"] <= 0.05 * 32491 and summary["random_faithfulness"] <= 0.2
    assert sum(head in summary["heads"][:26] for head in KNOWN) >= 10
