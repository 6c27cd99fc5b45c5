"""A type checker sees the public names, though they are imported lazily."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import mechplan as mp
from mechplan.studies import memory

site: mp.Site = mp.resid(3)
mp.patch_headz(1)
mp.resid("three")
memory.Controler()
"""


@pytest.mark.slow
def test_mypy_finds_a_users_mistakes(tmp_path):
    (tmp_path / "mine.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "mine.py"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert re.findall(r"mine.py:(\d+): error", ended.stdout) == ["6", "7", "8"], ended.stdout
