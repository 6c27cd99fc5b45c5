"""What a study will cost, from a model's configuration alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from mechplan.studies.rhyme import couplets, heads, paper, patching, probing, reading, sections, steering
from mechplan.studies.rhyme.prompts import MAX_TOKENS, OFFSETS, POSITIONS
from mechplan.studies.rhyme.settings import PARTS, Settings
from mechplan.toolkit import Handoff, Sizes

PROMPT_TOKENS = 24  # about; header and line one
PATCHES = (len(patching.PLACES) + 2) * len(patching.FILLS)
STEERS = (len(steering.PLACES) + 1) * 2
BACKWARD = 3  # the steered lines, and the finishes of those and of the unsteered
HEAD_TESTS = 5
HEAD_CONTROLS = 2


def forecast(
    size: Sizes,
    dtype: torch.dtype,
    weight_bytes: int,
    given: list[couplets.Couplet] | None,
    settings: Settings,
    parts: Sequence[str],
) -> str:
    """The samples and the memory, in words."""
    pairs = couplets.count_pairs(given, settings.pairs)
    lines = len(couplets.probe_lines(given, settings.probe_lines)[0])
    token = 2 * size.layers * size.kv_heads * size.head_width * dtype.itemsize
    # Keys and values are copied as they grow, and logits are held in float32 twice.
    sample = 2 * (PROMPT_TOKENS + MAX_TOKENS) * token + 8 * size.vocab
    layer_features = 4 * lines * len(probing.PLACES) * size.width
    features = 2 * probing.layers_at_once(layer_features) * layer_features
    vectors = 3 * 4 * pairs * len(steering.PLACES) * size.layers * size.width
    samples = most_samples(size, dtype, pairs, lines, settings, parts)
    kind = str(dtype).removeprefix("torch.")
    return (
        f"Model: {size.layers} layers of {size.heads} heads. Pairs: {pairs}, with {settings.samples} samples each.\n"
        f"Samples: at most {samples:,} lines of up to {MAX_TOKENS} tokens; "
        f"{pairs * settings.samples:,} if the model can't rhyme.\n"
        f"Memory: {_amount(weight_bytes)} of weights in {kind}, and about {_amount(sample)} for each sample in a "
        f"batch ({_amount(sample * settings.samples)} a pair). Batches fit the memory that is left, or "
        f"--memory-gb. Probes and steering take about {_amount(max(features, vectors))} of main memory."
    )


def most_samples(
    size: Sizes, dtype: torch.dtype, pairs: int, lines: int, settings: Settings, parts: Sequence[str] = PARTS
) -> int:
    """An upper bound: a cell that is known to change nothing, or is saved already, is not sampled."""
    settings = settings.for_model(size)
    given = settings.heads
    layers = size.layers
    half = math.ceil(pairs / 2)
    tested = half if given is None else pairs
    compared = len(paper.RATES) if paper.fits(size) else 0
    sizes = (len(given) if given else Handoff.MOST_HEADS) if settings.sample_all else 1
    draws = Handoff.RANDOM_DRAWS
    # Each sweep as (cells, pairs). Where there is no handoff, fewer cells test the reading heads.
    each = {
        "handoff": [(compared, pairs), *((n, tested) for n in (HEAD_TESTS, (1 + draws) * sizes, draws, HEAD_CONTROLS))],
        "patching": [(PATCHES, pairs)],
        "steering": [(STEERS, half), (BACKWARD, half)],
    }
    if given is not None:
        each["handoff"].append((len(reading.KEYS), half))
    if settings.sample_all:
        each["patching"] += [((1 + len(OFFSETS)) * layers + 2, pairs), (len(POSITIONS), pairs)]
        each["steering"].append((2 * layers, half))
    if settings.sample_all and given is None:
        searched = len(settings.head_layers or range(layers))
        each["handoff"] += [(searched * size.heads, half), (2 * Handoff.MOST_HEADS, half)]
    sweeps = [sweep for name in parts for sweep in each.get(name, ())]
    if sweeps:
        sweeps.append((1 + 2 * (layers if settings.sample_all else min(layers, heads.MOST_CONFIRMED_LAYERS)), pairs))
    rounding = 2 if dtype.itemsize < 4 else 0  # rows, for each sweep's noise floor
    cells = pairs + sum((count + rounding) * some for count, some in sweeps if count)
    shown = (PATCHES + STEERS + HEAD_TESTS + HEAD_CONTROLS + compared + 4) * sections.SHOWN_PAIRS if sweeps else 0
    return cells * settings.samples + shown * sections.SHOWN_SAMPLES + (lines if "probes" in parts else 0)


def _amount(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.{0 if count >= 1e7 else 1}f} MB"
