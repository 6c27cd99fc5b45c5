"""Every neuron's estimate, beside the time that the heads' take."""

from collections.abc import Iterator

from benchmarks.harness import Line, timed
from benchmarks.sweeps import GPT2, QUIET

import mechplan as mp

TARGET = 4


def run(quick: bool) -> Iterator[Line]:
    model = mp.load(GPT2, dtype="float32")
    pairs = mp.ioi_pairs(4 if quick else 24, model=model)
    mp.attribute_heads(model, pairs[:2], method="patching", runtime=QUIET)  # warms both sides up
    mp.attribute(model, pairs[:2], mp.neurons, check=0, runtime=QUIET)
    heads = timed(lambda: mp.attribute_heads(model, pairs, method="patching", runtime=QUIET).effect)
    for name, how in {"with the exact check": {}, "without it": {"check": 0}}.items():
        neurons = timed(lambda: mp.attribute(model, pairs, mp.neurons, runtime=QUIET, **how).effect)  # noqa: B023
        ratio = neurons.seconds / heads.seconds
        figures = f"{ratio:.1f} times the heads' time ({neurons.seconds:.1f} s against {heads.seconds:.1f} s)"
        label = f"{neurons.value.size:,} neurons on {len(pairs)} pairs, {name}"
        yield Line(label, f"{figures}; target at most {TARGET}", ratio <= TARGET)
