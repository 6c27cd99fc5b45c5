"""The package as others install it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.acceptance)])
def test_the_command_runs_when_installed(route, tmp_path, tiny_folder):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "mechplan", source / "mechplan", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *step, cwd=source)
        package = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}

    assert files(site / "mechplan") == files(source / "mechplan")
    away = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert call(sys.executable, "-c", "import mechplan; print(mechplan.__file__)", **away).startswith(str(site))
    arguments = ["--model", tiny_folder("gpt2"), "--heads", "1.1", "--force", "--out", "run"]
    call(sys.executable, site / "bin" / "mechplan", "handoff", *arguments, **away)
    assert "CircuitsVis" in (tmp_path / "run" / "report.html").read_text()
