"""mechplan beside the alternatives. Run it on an idle machine.

python scripts/benchmark.py [NAME ...] [--quick]
"""

import argparse
import importlib
import platform
import sys
import warnings
from pathlib import Path

import torch
from benchmarks.harness import apart

NAMES = sorted(path.stem for path in Path(__file__).with_name("benchmarks").glob("*.py") if path.stem != "harness")


def run(name: str, quick: bool) -> int:
    """Prints one benchmark's lines, and returns how many of them missed their target."""
    warnings.simplefilter("ignore")
    missed = 0
    for line in importlib.import_module(f"benchmarks.{name}").run(quick):
        failed = line.met is not None and not line.met and not quick
        missed += failed
        print(f"{line.name}: {line.figures}{'  MISSED' * failed}", flush=True)
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it runs; targets don't apply")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}. Choose among {', '.join(NAMES)}")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    print(f"{platform.machine()}, {device}, torch {torch.__version__}", flush=True)
    missed = sum(apart(run, name, arguments.quick) for name in arguments.names or NAMES)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
