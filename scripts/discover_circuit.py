"""Find a circuit, then follow its strongest head by exact path patching. Copy this file and change it.

python scripts/discover_circuit.py [PAIRS] [--model NAME] [--out DIR] [--workers N | --ray ADDRESS]
"""

import argparse
from pathlib import Path

import mechplan as mp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pairs", nargs="?", help="a pairs file; by default, generated indirect-object pairs")
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--out", type=Path, default=Path("runs/circuit"), help="run again with the same folder to resume")
parser.add_argument("--workers", type=int, default=0, help="start this many Ray workers on this machine")
parser.add_argument("--ray", metavar="ADDRESS", help="join this Ray cluster")
arguments = parser.parse_args()

model = mp.load(arguments.model)
pairs = mp.Pairs.read(arguments.pairs) if arguments.pairs else mp.ioi_pairs(96, model=model)
runtime = mp.Runtime(workers=arguments.workers, ray=arguments.ray)

report = mp.discover_circuit(model, pairs, threshold=0.95, out=arguments.out, runtime=runtime)
print(report)

if report.heads:
    # Whose queries does the strongest head feed directly? Ask on the pairs that did not choose it.
    held_out = pairs[[i for i, row in enumerate(pairs.base.rows) if row.id in report.reported_pairs]]
    sender, out = mp.head(*report.heads[0]), arguments.out / "paths"
    print(mp.patch_paths(model, held_out, senders=sender, receivers=mp.query, direct=True, out=out, runtime=runtime))
print(f"Report: {arguments.out / 'report.html'}")
