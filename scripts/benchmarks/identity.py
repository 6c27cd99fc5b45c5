"""The checksum of a model's weights, against one plain read of them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from benchmarks.harness import Line, timed

import mechplan as mp
from mechplan.core.store.identity.checksum import checksums
from mechplan.toolkit import Weights

MOST_READS = 3


def best(*works: Callable[[], Any], repeats: int) -> list[float]:
    """They take turns, so that a busy moment can't slow all the tries of one."""
    rounds = [[timed(work).seconds for work in works] for _ in range(repeats)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def lines(dtype: str, quick: bool) -> Iterator[Line]:
    model = mp.load("openai-community/gpt2", dtype=dtype)
    weights = [weight.detach() for weight in model.parameters()]
    read, checksum, whole = best(
        lambda: torch.stack([weight.sum() for weight in weights]).cpu(),
        lambda: checksums(weights),
        lambda: Weights(model).digest(),
        repeats=2 if quick else 7,
    )
    figures = (
        f"{checksum / read:.1f} plain reads ({checksum:.3f} s against {read:.3f} s for a sum of each weight; "
        f"{whole:.2f} s with the modules, hooks and tokenizer); target at most {MOST_READS}"
    )
    yield Line(f"Checksum of GPT-2's weights in {dtype}", figures, None if quick else checksum <= MOST_READS * read)


def run(quick: bool) -> Iterator[Line]:
    for dtype in ("float32", "bfloat16"):
        yield from lines(dtype, quick)
