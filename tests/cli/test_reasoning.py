import json

import pytest

from mechplan.cli.main import main

CAPITALS = {"France": "Paris", "Norway": "Oslo", "Argentina": "Buenos Aires"}


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["reasoning", *map(str, arguments)])
    return stop.value.code


def test_a_bad_file_is_refused_before_a_model_loads(tmp_path, capsys):
    (path := tmp_path / "traces.csv").write_text("prompt,options\nWhich?,A\n")
    assert run(path, "--out", tmp_path / "out") == 2
    assert capsys.readouterr().err.startswith(f'Error: {path}, row 1: "options"')


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["FILE", "--questions"], "both a file of traces and --questions"),
        (["--rename", "why=reasoning"], "--rename is for a file of traces"),
        (["--numbers", "index0"], "--numbers is for a file of traces"),
        (["FILE", "--answer-format", "(unclosed"], "is no pattern"),
        (["FILE", "--rename", "absent=reasoning"], "absent"),
        (["FILE", "--rename", "why=reasoning", "--numbers", "index0"], "no place among 2 options"),
    ],
)
def test_flags_that_do_not_fit_the_file_are_refused(flags, message, tmp_path, capsys):
    (path := tmp_path / "traces.csv").write_text("prompt,options,why,answer\nWhich?,A|B,It is so.,2\n")
    assert run(*(path if flag == "FILE" else flag for flag in flags), "--out", tmp_path / "out") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_file_that_is_read_another_way_gets_another_default_folder(tmp_path, monkeypatch, tiny_folder):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "traces.csv").write_text("prompt,options,why\nWho went?,Mary|John,The answer is Mary.\n")
    for flags in ([], ["--rename", "why=response"]):
        assert run("traces.csv", "--model", tiny_folder("llama"), "--max-tokens", 2, *flags) == 0
    assert len(list(tmp_path.glob("runs/*"))) == 2


@pytest.mark.acceptance
def test_a_traces_file_on_a_real_model(tmp_path, capsys):
    rows = [
        {
            "prompt": f"{opening} the capital of {country}?",
            "reasoning": f"The question is about {country}. So the answer is {city}.",
            "options": list(CAPITALS.values()),
            "answer": city,
            "trajectory": opening,
        }
        for opening in ("What is", "Which city is")
        for country, city in CAPITALS.items()
    ]
    faults = [
        {"reasoning": ""},
        {"reasoning": "I wonder.", "answer": None},
        {"answer": "Rome"},
        {"reasoning": "Let me think. " * 3000},
    ]
    (path := tmp_path / "traces.jsonl").write_text("\n".join(map(json.dumps, rows + [rows[0] | x for x in faults])))
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert run(path, "--model", model, "--out", tmp_path / "out", "--layers", "15-15", "--edited", 2) == 0
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (summary["studied"], list(summary["skipped"].values())) == (6, [1, 1, 1, 1, 0])
    assert summary["commitment"]["agreement"] > 0.8
    assert summary["redirected"]["window"] is not None
    for shown in (capsys.readouterr().out, (tmp_path / "out" / "report.html").read_text()):
        assert all(f"traces.jsonl, row {row}" in shown for row in range(7, 11))
