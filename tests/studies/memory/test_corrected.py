"""Folders and stores that version 0.1.0 wrote, whose work has since been corrected."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import released
from conversations import controller

import mechplan as mp

pytestmark = pytest.mark.filterwarnings("ignore::mechplan.MechplanWarning")

FIXTURES = Path(__file__).parents[2] / "fixtures"
CASES = {
    "memory": (released.SETS / "0.1.0" / "memory.zip", released.COMMANDS["memory"], "the user's latest message"),
    "compress": (
        FIXTURES / "memory-v1" / "compress.zip",
        "probe runs.jsonl --model agent --target compress --no-cache",
        "compress is now scored only where there are older blocks",
    ),
}


@pytest.fixture
def folder(case, tmp_path, monkeypatch, resumable):
    monkeypatch.chdir(tmp_path)
    for archive in (released.SETS / "0.1.0" / "inputs.zip", CASES[case][0]):
        with zipfile.ZipFile(archive) as packed:
            packed.extractall()
    return next(Path("runs").iterdir())


@pytest.mark.parametrize("case", ["memory", pytest.param("compress", marks=pytest.mark.slow)])
def test_the_work_is_set_aside_once_and_another_runs_is_refused(case, folder, capsys):
    def run(*more):
        return released.command(*CASES[case][1].split(), "--device", "cpu", *more), capsys.readouterr().err

    before = json.loads((folder / "summary.json").read_text())
    logs = Path("runs.jsonl").read_text()
    Path("runs.jsonl").write_text(logs.replace("parcel", "packet"))
    code, said = run("--out", str(folder))
    assert code == 2 and "different run" in said
    Path("runs.jsonl").write_text(logs)
    assert run("--out", str(folder), "--seed", "1")[0] == 2

    code, said = run()
    assert code == 0 and "is computed again" in said and CASES[case][2] in said
    assert mp.Report.load(folder / "version-0.1.0").summary.items() >= before.items()
    now = mp.Report.load(folder).summary
    assert before.keys() <= now.keys()
    if case == "memory":
        assert all(own.keys() <= now["policies"][name].keys() for name, own in before["policies"].items())
        assert now["policies"]["full"]["tokens"] == before["policies"]["full"]["tokens"]
    else:
        assert now["targets"]["compress"]["points"] == before["targets"]["compress"]["points"] - 5 * now["runs"]
    saved = released.saved(folder)
    assert "computed again" not in run()[1] and released.saved(folder) == saved


def test_a_store_that_lost_the_users_request_goes_on_and_sends_it(tmp_path):
    messages = json.loads((FIXTURES / "logs" / "log-request-lost.json").read_text())
    shutil.copy(FIXTURES / "memory-v1" / "request-lost.sqlite", tmp_path / "s")
    turn = controller(tmp_path / "s", lambda _: False, select=None).prepare(messages)
    assert not turn.compressed and turn.recalled and len(turn.messages) < len(messages)
    assert messages[3] in turn.messages
