"""Every check at its full size, then the benchmark. This takes hours on two cores.

Arguments go to pytest, and then the benchmark is left out: python scripts/acceptance.py tests/studies/rhyme
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    commands = [["-m", "pytest", "--slow", "--full", "-rP", *sys.argv[1:]]]
    if not sys.argv[1:]:
        commands += [[*commands[0], "tests/gpu"], ["scripts/benchmark.py"]]
    sys.exit(max([subprocess.run([sys.executable, *command], cwd=ROOT).returncode != 0 for command in commands]))
