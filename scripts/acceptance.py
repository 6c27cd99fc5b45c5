"""Every check at its full size, then the benchmark. This takes 2.5 to 3 hours on two cores, and 17 GB of memory.

Arguments go to pytest, and then the benchmark is left out: python scripts/acceptance.py tests/studies/rhyme
"""

import os
import subprocess
import sys
from pathlib import Path

from allocator import KEEP_MEMORY

ROOT = Path(__file__).resolve().parents[1]
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def python(*arguments: str, **variables: str) -> int:
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=os.environ | variables).returncode


def tests(*arguments: str) -> int:
    """Two workers with one thread each finish sooner than one with two."""
    options = ("--slow", "--full", "-rPfE", "-n2", "--dist=worksteal")
    allocator = KEEP_MEMORY if any("tests/gpu" in argument for argument in arguments) else {}
    return python("-m", "pytest", *options, *arguments, **ONE_THREAD, **allocator)


if __name__ == "__main__":
    codes = [tests(*sys.argv[1:])]
    if not sys.argv[1:]:
        codes += [tests("tests/gpu"), python("scripts/benchmark.py")]
    sys.exit(any(codes))
