"""Find a circuit, test it on a second set of pairs, and draw it for print. Copy this file and change it.

python scripts/discover_circuit.py [PAIRS [SECOND]] [--model NAME] [--out DIR] [--workers N | --ray ADDRESS]
"""

import argparse
from pathlib import Path

import mechplan as mp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pairs", nargs="?", help="a pairs file; by default, generated indirect-object pairs")
parser.add_argument("second", nargs="?", help="pairs to test the circuit on; by default, those that didn't choose it")
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--out", type=Path, default=Path("runs/circuit"), help="run again with the same folder to resume")
parser.add_argument("--workers", type=int, default=0, help="start this many Ray workers on this machine")
parser.add_argument("--ray", metavar="ADDRESS", help="join this Ray cluster")
arguments = parser.parse_args()
out = arguments.out

pairs = mp.Pairs.read(arguments.pairs) if arguments.pairs else None
second = mp.Pairs.read(arguments.second) if arguments.second else None
model = mp.load(arguments.model)
if pairs is None:
    pairs = mp.ioi_pairs(96, model=model)
    second = mp.ioi_pairs(24, seed=1, model=model)
runtime = mp.Runtime(workers=arguments.workers, ray=arguments.ray)

found = mp.discover_circuit(model, pairs, threshold=0.95, out=out, runtime=runtime)
print(found)
print(f"Report: {out / 'report.html'}")

if found.heads:
    circuit = mp.Circuit.load(out / "circuit.json")
    second = second or pairs[[row.id in found.reported_pairs for row in pairs.base.rows]]
    tested = mp.evaluate_circuit(model, second, circuit, out=out / "second", runtime=runtime)
    print(tested)

    # Whose queries does the strongest head feed directly?
    sender = mp.head(*circuit.heads[0])
    paths = mp.patch_paths(
        model, second, senders=sender, receivers=mp.query, direct=True, out=out / "paths", runtime=runtime
    )
    print(paths)

    mp.Report("A circuit", [tested, paths]).save_figures(out / "circuit.pdf")
    print(f"Figures: {out / 'circuit.pdf'}")
