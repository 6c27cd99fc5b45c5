import json
import signal
import subprocess
import sys

import pytest
import tiny

from mechplan.cli.main import main

HEADER = "base;donor;Base Answer;Donor Answer\r\n"
ROWS = [";".join(row) + "\r\n" for row in zip(tiny.BASES, tiny.DONORS, *tiny.ANSWERS.values(), strict=True)]


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def summary(folder):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads((folder / "summary.json").read_text(), parse_constant=refuse)


@pytest.fixture
def options(tiny_folder):
    return ["--model", tiny_folder("llama"), "--heads", "0.1,1.2", "--force"]


def test_a_spreadsheets_file_gives_the_clean_files_result(options, tmp_path, capsys):
    (tmp_path / "sheet.csv").write_text("Pairs;;;\r\n" + HEADER + ";;;\r\n".join(ROWS), encoding="utf-8-sig")
    (tmp_path / "clean.json").write_text(json.dumps({"base": tiny.BASES, "donor": tiny.DONORS, **tiny.ANSWERS}))
    for name in ("sheet.csv", "clean.json"):
        assert run("handoff", tmp_path / name, *options, "--out", tmp_path / name[:5]) == 0
    found = summary(tmp_path / "sheet")
    assert found == summary(tmp_path / "clean")
    assert found["heads"] == [[0, 1], [1, 2]] and len(found["source_effect"]) == 3
    assert set(found["recovered"]) == {"simple", "two_stage", "strict", "random_heads"}
    assert {"format_version", "model", "revision", "versions", "settings", "verdict"} <= set(found)
    printed = capsys.readouterr()
    assert "two-stage" in printed.out and "Warning: Intervals from 3" in printed.err


@pytest.mark.parametrize("row", ["a b;a b; c; d\r\n", "When Tom and James;When Sid; c; d\r\n"])
def test_a_bad_row_exits_with_2_and_is_named(row, options, tmp_path, capsys):
    (tmp_path / "pairs.csv").write_text(HEADER + ROWS[0] + row)
    assert run("handoff", tmp_path / "pairs.csv", *options, "--out", tmp_path / "out") == 2
    assert "pairs.csv, row 2: " in capsys.readouterr().err.splitlines()[-1]


def test_a_verdict_of_cannot_do_task_exits_with_0(tiny_folder, tmp_path):
    assert run("handoff", "--model", tiny_folder("llama"), "--out", tmp_path) == 0
    assert summary(tmp_path)["verdict"] == "cannot do task"


KILLED = """
import os, signal, sys
from mechplan.cli.main import main
from mechplan.core.store.folder import Folder
save, saved = Folder.save, []
def save_then_die(*arguments):
    save(*arguments)
    saved.append(1)
    if len(saved) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
Folder.save = save_then_die
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_values(options, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, "handoff", *options, "--out", tmp_path / "broken"])
    pieces = {path: path.stat().st_mtime_ns for path in (tmp_path / "broken" / "pieces").iterdir()}
    assert killed.returncode == -signal.SIGKILL and len(pieces) == 4
    for name in ("broken", "whole"):
        assert run("handoff", *options, "--out", tmp_path / name) == 0
    assert summary(tmp_path / "broken") == summary(tmp_path / "whole")
    assert all(path.stat().st_mtime_ns == written for path, written in pieces.items())


WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, transformers=None); from mechplan.cli.main import main; main()"
)


@pytest.mark.slow
def test_help_and_report_need_neither_torch_nor_transformers(options, tmp_path):
    assert run("handoff", *options, "--out", tmp_path) == 0
    page = (tmp_path / "report.html").read_bytes()
    (tmp_path / "report.html").unlink()
    for arguments in (["--help"], ["report", tmp_path]):
        subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], check=True)
    assert (tmp_path / "report.html").read_bytes() == page
    assert run("report", tmp_path / "nowhere") == 2
