"""What all seven analysis commands have in common."""

import json
import os
import subprocess
import sys

import pytest
import tiny

from mechplan.cli import options
from mechplan.cli.main import main
from mechplan.core.store.files import MAX_BYTES
from mechplan.core.store.folder import Folder

COMMANDS = ["handoff", "discover", "plan", "rhyme", "reasoning", "belief", "probe", "memory"]


def exit_code(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


@pytest.fixture
def refusal(capsys, monkeypatch, tmp_path):
    """Runs a command that must be refused before a model is loaded, and returns its one message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(options, "load", lambda *_: pytest.fail("a model was loaded"))

    def run(*arguments):
        assert exit_code(*arguments) == 2
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return run


def oversized(path):
    with path.open("wb") as file:
        file.truncate(MAX_BYTES + 1)


FILES = {
    "empty": lambda path: path.write_text(""),
    "image": lambda path: path.write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"),
    "other json": lambda path: path.write_text('{"name": "left-pad", "version": "1.0.0"}'),
    "nested": lambda path: path.write_text("[" * 100_000 + "]" * 100_000),
    "oversized": oversized,
    "missing": lambda path: None,
}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("command", COMMANDS)
def test_a_bad_file_is_named_at_once(command, kind, refusal, tmp_path):
    FILES[kind](tmp_path / "input.json")
    assert "input.json" in refusal(command, *["--layout"] * (command == "belief"), "input.json")


@pytest.mark.parametrize("command", COMMANDS)
def test_an_out_that_cannot_be_written_is_refused_at_once(command, refusal, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "not a folder" in refusal(command, "--out", "file/run")
    (tmp_path / "locked").mkdir(mode=0o555)
    # Permissions don't bind root, but nobody can make a folder in /proc.
    assert "--out" in refusal(command, "--out", "/proc/run" if os.geteuid() == 0 else "locked/run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "module", "extra"),
    [
        (["rhyme"], "pronouncing", "rhyme"),
        (["memory"], "sentence_transformers", "memory"),
        (["discover", "--workers", "2"], "ray", "ray"),
    ],
)
def test_a_missing_extra_says_what_to_install(arguments, module, extra, tmp_path):
    without = f"import sys; sys.modules[{module!r}] = None; from mechplan.cli.main import main; main()"
    command = [sys.executable, "-c", without, *arguments, "--model", "./absent"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert ended.returncode == 2 and f'".[{extra}]"' in ended.stderr


SMALL = {
    "handoff": ["--force"],
    "discover": ["--force", "--steps", "1"],
    "plan": ["--force", "--layers", "1"],
    "rhyme": ["--pairs", "4", "--samples", "2", "--probe-lines", "0", "--align", "last"],
    "reasoning": ["--trajectories", "3", "--max-steps", "1", "--max-tokens", "4"],
    "belief": ["--trajectories", "3", "--max-steps", "1", "--max-tokens", "4", "--questioned", "0"],
    "probe": ["--limit", "8", "--no-cache"],
    "memory": ["--min-tokens", "200", "--no-cache"],
}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_ctrl_c_keeps_finished_work_and_the_same_command_goes_on(command, tmp_path, monkeypatch, capsys):
    model = tiny.save("llama", tmp_path / "model", max_position_embeddings=16384)
    if command == "rhyme":  # its words have to be single tokens
        model = "organism:rhyme-handoff"
    monkeypatch.setattr("mechplan.studies.memory.replay.study.GENERATED", {"count": 6, "turns": 8})
    arguments, save = [command, *SMALL[command], "--model", model, "--out", tmp_path / "run"], Folder.save

    def interrupted(*given):
        save(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "save", interrupted)
        assert exit_code(*arguments) == 130
    assert "run the same command" in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "run" / "writer.lock").exists()
    pieces = {path: path.stat().st_mtime_ns for path in (tmp_path / "run" / "pieces").iterdir()}
    assert exit_code(*arguments) == 0
    assert pieces and all(path.stat().st_mtime_ns == written for path, written in pieces.items())
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["command"] == command
