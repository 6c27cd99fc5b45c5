"""A small sweep's time, beside that of TransformerLens's own function."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from mechplan.core.pairs import Pairs
from mechplan.core.sites import head, resid
from mechplan.engine.run import Run
from mechplan.methods.check.comparisons import QUIET
from mechplan.methods.patching import patch_heads, patch_residual

THEIR_CELLS = 6  # each is one whole pass, so a few give the time for all


class Speed(NamedTuple):
    sweep: str
    cells: int
    pairs: int
    seconds: float
    transformer_lens_seconds: float | None  # None where its function can't run this model


def timed_sweep(model: Any, pairs: Pairs) -> Speed:
    """Of heads where there are any, in the layers a third and two thirds of the way up."""
    base, donor = Run.paired(model, pairs, runtime=QUIET)
    survey = base.session.survey
    available = survey.attention_layers or list(range(survey.layers))
    layers = sorted({available[len(available) // 3], available[2 * len(available) // 3]})
    sweep = patch_heads if survey.attention_layers else patch_residual
    across = min(map(survey.head_count, layers)) or len(base.examples[0].tokens)
    cells = list(itertools.product(layers, range(across)))
    ours = _seconds(lambda: sweep(model, pairs, layers=layers, runtime=QUIET))
    try:
        theirs = _their_seconds(base, donor, cells)
    except (KeyError, IndexError, RuntimeError, AttributeError):
        theirs = None
    return Speed(sweep.__name__, len(cells), len(pairs), ours, theirs)


@torch.no_grad()
def _their_seconds(base: Run, donor: Run, cells: list[tuple[int, int]]) -> float:
    from transformer_lens import patching

    with_heads = bool(base.session.survey.attention_layers)
    sweep = patching.get_act_patch_attn_head_out_all_pos if with_heads else patching.get_act_patch_resid_pre
    names = [(head if with_heads else resid)(layer).hook for layer in dict(cells)]
    some = [cells[i] for i in np.linspace(0, len(cells) - 1, min(THEIR_CELLS, len(cells)), dtype=int)]
    grid = pd.DataFrame(some, columns=["layer", "head" if with_heads else "pos"])
    start = time.perf_counter()
    logits, cache = base.model.run_with_cache(donor.tokens, names_filter=names)
    float(logits[0, 0, 0])  # waits for the device
    cached = time.perf_counter() - start
    options = {"index_axis_names": None, "index_df": grid}
    patched = _seconds(lambda: sweep(base.model, base.tokens, cache, lambda x: x[:, -1, 0].mean(), **options).cpu())
    return cached + patched * len(cells) / len(some)


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
