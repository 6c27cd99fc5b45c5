"""What Ma and Rui report (arXiv 2605.07984). These are the paper's figures, and never stand in for a measurement."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import mechplan as mp
from mechplan.toolkit import Sizes, brief, heading, table

PRESET = "paper"
MODEL = "google/gemma-3-27b-it"
LAYERS = 62
QUERY_HEADS = 32
HEADS = [(30, 4), (28, 14), (28, 15), (30, 5), (28, 29)]
LAST_RANKED_LAYER = 45
# The donor's rhyme rate with all layers patched: at the word, and at the newline.
ALL_LAYERS = {
    "Qwen3-1.7B": (0.15, 0.02),
    "Qwen3-32B": (0.76, 0.01),
    "Llama-3.2-1B-Instruct": (0.59, 0.02),
    "Llama-3.2-3B-Instruct": (0.87, 0.00),
    "gemma-3-1b-it": (0.37, 0.01),
    "gemma-3-4b-it": (0.78, 0.00),
    "gemma-3-27b-it": (0.85, 0.67),
}
# The donor's rhyme rate in gemma-3-27b-it.
RATES = {"newline, best layer": 0.63, "five heads, simple": 0.46, "five heads, two-stage": 0.57, "random heads": 0.0}

Head = tuple[int, int]


def named(heads: Iterable[Head]) -> str:
    return ", ".join(f"{layer}.{head}" for layer, head in heads)


def fits(sizes: Sizes) -> bool:
    return (sizes.layers, sizes.heads) == (LAYERS, QUERY_HEADS)


def preset(name: str, sizes: Sizes) -> list[Head]:
    """The paper's heads, for a model of their shape."""
    if name != PRESET:
        raise mp.InputError(f'heads is "{PRESET}" or a list of (layer, head) pairs: found {brief(name)}.')
    if not fits(sizes):
        raise mp.InputError(
            f"The paper's heads are those of {MODEL}, which has {LAYERS} layers of {QUERY_HEADS} query heads. "
            f"This model has {sizes.layers} layers of {sizes.heads}. Use that model, name other heads, or let the "
            "study find them."
        )
    return list(HEADS)


def parts(model: str, figures: Mapping[str, Any]) -> Iterator[Any]:
    """The paper's table, and under it this run's `figures` where it has them."""
    yield heading("What the paper reports")
    yield (
        'These figures are from Ma and Rui, "Where\'s the Plan?" (arXiv 2605.07984), on their own five pairs. '
        f"None was measured in this run. They find a handoff only in {MODEL}, near layer 30, through the heads "
        f"{named(HEADS)}."
    )
    rows = [(name, *rates) for name, rates in ALL_LAYERS.items()]
    yield table(["The paper: donor's rhyme, all layers patched", "at the word", "at the newline"], rows)
    if "patching" in figures:
        rates = figures["patching"]["donor_rhyme_rate"]
        ours = [rates[f"{place}_all_layers"]["donor"] for place in ("word", "newline")]
        yield table(["This run, on its own pairs", "at the word", "at the newline"], [(model, *ours)])
