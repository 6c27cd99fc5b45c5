"""Saving, resuming, and refusing a folder."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import mechplan as mp
from mechplan.core.store import lock
from mechplan.core.store.fingerprint import fingerprint
from mechplan.core.store.folder import open_folder
from mechplan.engine import ledger

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-v1"


@pytest.fixture
def computed(monkeypatch):
    """Makes pieces small, and lists the number of cells in each block that is computed."""
    counts, record = [], ledger.Ledger.record
    monkeypatch.setattr(ledger, "PIECE_VARIANTS", 4)
    monkeypatch.setattr(ledger.Ledger, "record", lambda *args: counts.append(len(args[1].values)) or record(*args))
    return counts


def test_only_missing_or_damaged_pieces_are_computed_again(tiny_model, tmp_path, computed):
    first = mp.patch_heads(tiny_model("llama"), tiny.pairs(), out=tmp_path)
    assert sum(computed) == (2 + 12) * 3
    (gone,), (damaged,) = (tmp_path.glob(f"pieces/*-{variant}-0.safetensors") for variant in (4, 8))
    gone.unlink()
    damaged.write_bytes(damaged.read_bytes()[:30])
    computed.clear()
    again = mp.patch_heads(tiny_model("llama"), tiny.pairs(), out=tmp_path, runtime=mp.Runtime(memory_gb=0.5))
    assert sum(computed) == 2 * 4 * 3
    np.testing.assert_allclose(again.values, first.values, atol=1e-5)
    assert mp.Result.load(tmp_path).values.equals(again.values)


def test_a_kill_within_a_piece_loses_only_the_work_since_the_last_save(tiny_model, tmp_path, computed, monkeypatch):
    monkeypatch.setattr(ledger, "PIECE_VARIANTS", 256)
    monkeypatch.setattr(ledger, "SAVE_SECONDS", 0)
    record, out, killed = ledger.Ledger.record, tmp_path / "whole", tmp_path / "killed"

    def copying(*args):  # what a kill leaves, with no chance to tidy up
        record(*args)
        if sum(computed) >= 10 and not killed.exists():
            shutil.copytree(out, killed, ignore=shutil.ignore_patterns("writer.lock"))
            copying.saved = sum(computed)

    monkeypatch.setattr(ledger.Ledger, "record", copying)
    whole = mp.patch_heads(tiny_model("llama"), tiny.pairs(), out=out, runtime=mp.Runtime(memory_gb=1e-4))
    computed.clear()
    resumed = mp.patch_heads(tiny_model("llama"), tiny.pairs(), out=killed)
    assert 0 < sum(computed) == 14 * 3 - copying.saved
    np.testing.assert_allclose(resumed.values, whole.values, atol=1e-5)
    assert [path.name for path in killed.glob("pieces/*")] == [path.name for path in out.glob("pieces/*")]


def test_a_different_run_is_refused_and_the_first_is_kept(tiny_model, tmp_path):
    model = tiny_model("llama")
    first = mp.patch_heads(model, tiny.pairs(), out=tmp_path)
    others = {
        "model": lambda: mp.patch_heads(tiny_model("qwen3"), tiny.pairs(), out=tmp_path),
        "prompts": lambda: mp.patch_heads(model, tiny.pairs(base_answer=[" cat"] * 3), out=tmp_path),
        "edits": lambda: mp.patch_heads(model, tiny.pairs(), position="target", out=tmp_path),
        "metric": lambda: mp.patch_heads(model, tiny.pairs(), metric=mp.log_prob(), out=tmp_path),
    }
    for part, other in others.items():
        with pytest.raises(mp.InputError, match=f"different run.*{part}"):
            other()
    assert mp.Result.load(tmp_path).values.equals(first.values)


@pytest.mark.filterwarnings("ignore:Using the plain")
def test_a_hook_attached_since_makes_a_different_run(tiny_model, tmp_path):
    model = tiny_model("llama")
    mp.patch_heads(model, tiny.pairs(), out=tmp_path)
    with model.hooks([("blocks.0.hook_resid_pre", lambda x, hook: x * 2)]), pytest.raises(mp.InputError, match="model"):
        mp.patch_heads(model, tiny.pairs(), out=tmp_path)


SCALE = 2


def test_a_users_function_is_known_by_its_code_and_what_it_refers_to(monkeypatch):
    def make(vector):
        return lambda x: x * SCALE + vector

    same = fingerprint(make(torch.ones(3)))
    assert same == fingerprint(make(torch.ones(3))) != fingerprint(make(torch.zeros(3)))
    assert fingerprint(lambda x: x + 1) != fingerprint(lambda x: x + 2)
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert fingerprint(make(torch.ones(3))) != same


def test_a_run_refused_before_it_began_leaves_the_folder_free(tmp_path):
    with open_folder(tmp_path, {"inputs": 1}):
        pass
    with open_folder(tmp_path, {"inputs": 2}) as folder:
        folder.save("a", {"x": np.ones(2)})
    with pytest.raises(mp.InputError, match="different run"), open_folder(tmp_path, {"inputs": 1}):
        pass


def test_someone_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "summary.json").write_text("mine")
    with pytest.raises(mp.InputError, match="something else"), open_folder(tmp_path, {}):
        pass
    assert (tmp_path / "summary.json").read_text() == "mine"


HOLD = """
import pathlib, sys
from mechplan.core.store.lock import Lock
Lock(pathlib.Path(sys.argv[1])).acquire()
print()
input()
"""


def test_a_living_writer_blocks_the_folder_and_a_dead_one_does_not(tmp_path):
    command = [sys.executable, "-uc", HOLD, tmp_path / "writer.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(mp.InputError, match="another run"), open_folder(tmp_path, {}):
            pass
        writer.kill()
    with open_folder(tmp_path, {}) as folder:
        assert folder.path == tmp_path


def test_a_writer_on_another_machine_is_known_by_its_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    elsewhere = json.dumps({"machine": "elsewhere", "pid": 1, "started": 0})
    with open_folder(tmp_path, {}):
        (tmp_path / "writer.lock").write_text(elsewhere)
        with pytest.raises(mp.InputError, match="another run"), open_folder(tmp_path, {}):
            pass
    (tmp_path / "writer.lock").write_text(elsewhere)
    with open_folder(tmp_path, {}):
        assert "elsewhere" not in (tmp_path / "writer.lock").read_text()


def test_a_version_1_run_opens_whole(tmp_path):
    report = mp.Report.load(FIXTURE)
    result = report.results["heads"]
    assert report.verdict == "example" and "plotly" in report.write_html(tmp_path / "page.html").read_text()
    assert result.effect.sel(layer=1).item() == 0.5 and result.provenance["metric"] == "score"
    with open_folder(shutil.copytree(FIXTURE, tmp_path / "run"), {"seed": 0, "added_later": 1}) as folder:
        assert folder.load("first")["values"].tolist() == [1, 2]


def test_a_later_format_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    (folder / "report.json").write_text('{"format_version": 99}')
    with pytest.raises(mp.InputError, match="Upgrade mechplan"):
        mp.Report.load(folder)


def test_exported_text_stays_text_in_a_spreadsheet(tmp_path):
    labels = ["=1+1", "+a", "-b", "@c", "plain"]
    mp.Result.from_arrays(-np.ones((5, 2)), {"prompt": labels, "example": ["1", "2"]}).to_csv(tmp_path / "t.csv")
    rows = [line.split(",")[:2] for line in (tmp_path / "t.csv").read_text().splitlines()[1:]]
    assert rows == [[label, "-1.0"] for label in ("'=1+1", "'+a", "'-b", "'@c", "plain")]
