"""The same sweeps on a deeper model and on long prompts.

Both sides run every third layer, and on long prompts every twentieth position, to keep this short.
"""

from collections.abc import Iterator
from typing import Any

from benchmarks.harness import Line, compare
from benchmarks.sweeps import GPT2, ours, short_pairs, theirs, warmed

import mechplan as mp

FILLER = " The road was long and the day was warm."


def long_pair(model: Any, length: int, first_word: bool) -> mp.Pairs:
    """One pair of this many tokens, which differs at its first word or five tokens from its end."""

    def tokens(text: str) -> list[int]:
        return model.tokenizer.encode(text, add_special_tokens=False)

    def prompt(name: str) -> list[int]:
        start = tokens(f"{name if first_word else 'John'} and Mary set out.")
        end = tokens(f" {'John' if first_word else name} gave the bag to")
        filler = tokens(FILLER * length)[: length - 1 - len(start) - len(end)]
        return [model.tokenizer.bos_token_id, *start, *filler, *end]

    return mp.Pairs([prompt("John")], [prompt("Mary")], tokens(" Mary"), tokens(" John"))


def both(name: str, model: Any, pairs: mp.Pairs, step: int) -> Iterator[Line]:
    layers, length = range(1, model.cfg.n_layers, 3), mp.Run(model, pairs.base).tokens.shape[1]
    positions = range((length - 1) % step, length, step)
    heads = {"layer": layers, "head": range(model.cfg.n_heads)}
    yield compare(f"heads, {name}", ours(model, pairs, "heads", layers=layers), theirs(model, pairs, "heads", heads))
    timing = ours(model, pairs, "residual", layers=layers, positions=positions)
    yield compare(f"residual, {name}", timing, theirs(model, pairs, "residual", {"layer": layers, "pos": positions}))


def run(quick: bool) -> Iterator[Line]:
    if not quick:
        model = warmed("HuggingFaceTB/SmolLM2-135M-Instruct")
        yield from both("SmolLM2-135M-Instruct, 4 pairs", model, short_pairs(4, model), 1)
    model, length = (warmed("distilbert/distilgpt2"), 20) if quick else (warmed(GPT2), 200)
    for first_word, place in ((False, "near the end"), (True, "at the first word")):
        yield from both(f"{length} tokens that differ {place}", model, long_pair(model, length, first_word), 20)
