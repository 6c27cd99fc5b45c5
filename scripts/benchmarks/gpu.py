"""Launches, waits and host time on the tests' pretend GPU, and what they predict for a real one.

The pretend GPU can't be unregistered, so `run` starts this file as a process of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from allocator import KEEP_MEMORY
from benchmarks.harness import Line

import mechplan as mp

SCRIPTS = Path(__file__).resolve().parents[1]
HOST_SHARE = 1 / 3
SAMPLED_CELLS = 12
# Assumed of an H100 and its host. None was measured.
LAUNCH_SECONDS = 8e-6
WAIT_SECONDS = 20e-6
FLOPS = {"float32": 40e12, "bfloat16": 500e12}


class Real(NamedTuple):
    """A real model, whose layers and heads a narrow one stands in for."""

    name: str
    layers: int
    heads: int
    layer_weights: float
    unembedding_weights: float
    dtype: str


GPT2 = Real("GPT-2", 12, 12, 7.1e6, 768 * 50257, "float32")
GEMMA_2B = Real("Gemma-2-2B", 26, 8, 78e6, 2304 * 256000, "bfloat16")
GEMMA_27B = Real("Gemma-3-27B", 62, 32, 413e6, 5376 * 262208, "bfloat16")
# The numbers of pairs. The pretend GPU does its arithmetic on the CPU, which limits the larger shapes.
SIZES = {
    GPT2: {"heads": (8, 64, 256), "residual": (8, 64, 256), "paths": (8, 64, 256)},
    GEMMA_2B: {"heads": (8, 64, 256), "residual": (8, 64), "paths": (8, 64)},
    GEMMA_27B: {"heads": (8,), "residual": (8,), "paths": (8,)},
}
NOTES = [
    Line(
        "Pretend GPU",
        "narrow models, ragged pairs, ours against TransformerLens's. Launches include uploads. Host time is CPU time "
        "outside the device's operations; it errs high on the side with more of them, which is to our advantage. "
        f"TransformerLens's side is scaled from a sample of {SAMPLED_CELLS} cells, "
        "each a whole forward pass; for paths it is its head sweep",
    ),
    Line(
        "Predictions for an H100",
        f"NOT MEASURED. Seconds = max(host time + {LAUNCH_SECONDS * 1e6:g} us x launches, arithmetic / rate) + "
        f"{WAIT_SECONDS * 1e6:g} us x waits. Arithmetic is 2 x the real model's weights for each token that went "
        f"through a layer or the unembedding. The assumed rates are {FLOPS['float32'] / 1e12:g} TFLOP/s in float32 and "
        f"{FLOPS['bfloat16'] / 1e12:g} in bfloat16. Left out: attention, memory traffic, and the further passes that "
        "a wide model's memory forces",
    ),
]


def run(quick: bool) -> Iterator[Line]:
    command = [sys.executable, "-m", "benchmarks.gpu", *(["--quick"] if quick else [])]
    paths = [str(SCRIPTS), str(SCRIPTS.parent / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    # With one thread, none of the device's work is hidden from this thread's clock.
    settings = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"} | KEEP_MEMORY
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            yield Line(*json.loads(line))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def predicted_seconds(counts: Counter, model: Any, real: Real) -> float:
    width = model.cfg.d_model

    def tokens_through(outputs: int) -> float:
        return counts["flops", width, outputs] / (2 * width * outputs)

    in_layers = tokens_through(4 * width) * real.layer_weights  # only an MLP has a matrix of that shape
    unembedding = tokens_through(model.cfg.d_vocab) * real.unembedding_weights
    device = 2 * (in_layers + unembedding) / FLOPS[real.dtype]
    host = counts["host"] + LAUNCH_SECONDS * counts["launches"]
    return max(host, device) + WAIT_SECONDS * counts["sync"]


def sweep_lines(model: Any, real: Real, sweep: str, count: int) -> Iterator[Line]:
    pairs = tiny.ragged_pairs(count)
    _, ours = gpu_costs.our_sweep(model, pairs, sweep)
    _, theirs = gpu_costs.their_sweep(model, pairs, sweep, SAMPLED_CELLS)
    launches, host = (ours[kind] / theirs[kind] for kind in ("launches", "host"))
    most_waits = gpu_costs.WAITS_PER_CELL * theirs["cells"]
    yield Line(
        f"{sweep}, {real.layers} x {real.heads} heads, {count} pairs",
        f"{ours['launches']:,} launches against {theirs['launches']:,.0f} ({launches:.3f}; target "
        f"{gpu_costs.LAUNCH_SHARE:.2f}); {ours['sync']:,} waits against {theirs['sync']:,.0f} (target "
        f"{most_waits:,.0f}); host time {ours['host']:.2f} s against {theirs['host']:.2f} s ({host:.2f}; target "
        f"{HOST_SHARE:.2f})",
        launches <= gpu_costs.LAUNCH_SHARE and ours["sync"] <= most_waits and host <= HOST_SHARE,
    )
    our_seconds, their_seconds = (predicted_seconds(counts, model, real) for counts in (ours, theirs))
    yield Line(
        f"  predicted for {real.name} in {real.dtype} on an H100",
        f"{their_seconds / our_seconds:.1f}x ({our_seconds:.2f} s against {their_seconds:.2f} s)",
    )


def sampling_line(model: Any, rows: int) -> Line:
    few, many = (gpu_costs.steered_sampling(model, prompts, 1) for prompts in (8, rows))
    growth = many["launches"] / few["launches"]
    down = max(counts["bytes down"] / counts["tokens"] for counts in (few, many))
    return Line(
        f"steered top_p sampling, 8 rows to {rows}",
        f"{few['launches']:,} launches to {many['launches']:,} ({growth:.2f}-fold; target "
        f"{gpu_costs.SAMPLING_GROWTH}); {down:.0f} bytes down for each token (target {gpu_costs.BYTES_PER_TOKEN})",
        growth <= gpu_costs.SAMPLING_GROWTH and down <= gpu_costs.BYTES_PER_TOKEN,
    )


def lines(quick: bool, folder: Path) -> Iterator[Line]:
    yield from NOTES
    for real, sizes in ({GPT2: {"heads": (8,)}} if quick else SIZES).items():
        model = mp.load(tiny.save_shaped(real.layers, real.heads, folder / real.name), device="gpu:0")
        for sweep, counts in sizes.items():
            for count in counts:
                yield from sweep_lines(model, real, sweep, count)
        if real == GPT2:
            yield sampling_line(model, 16 if quick else 256)


if __name__ == "__main__":
    import gpu_costs
    import tiny

    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for line in lines("--quick" in sys.argv, Path(folder)):
            print(json.dumps(line), flush=True)
