"""What a study will cost, from a model's configuration alone."""

from __future__ import annotations

import math

import torch

from mechplan.studies.rhyme import couplets, heads, paper, patching, probing, sections, steering
from mechplan.studies.rhyme.prompts import MAX_TOKENS, OFFSETS, POSITIONS
from mechplan.studies.rhyme.settings import Settings
from mechplan.toolkit import Handoff, Sizes

PROMPT_TOKENS = 24  # about; header and line one
PATCHES = (len(patching.PLACES) + 2) * len(patching.FILLS)
STEERS = (len(steering.PLACES) + 1) * 2
HEAD_TESTS = 5
HEAD_CONTROLS = 2


def forecast(
    size: Sizes, dtype: torch.dtype, weight_bytes: int, given: list[couplets.Couplet] | None, settings: Settings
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
    kind = str(dtype).removeprefix("torch.")
    return (
        f"Model: {size.layers} layers of {size.heads} heads. Pairs: {pairs}, with {settings.samples} samples each.\n"
        f"Samples: at most {most_samples(size, dtype, pairs, lines, settings):,} lines of up to {MAX_TOKENS} tokens; "
        f"{pairs * settings.samples:,} if the model can't rhyme.\n"
        f"Memory: {_amount(weight_bytes)} of weights in {kind}, and about {_amount(sample)} for each sample in a "
        f"batch ({_amount(sample * settings.samples)} a pair). Batches fit the memory that is left, or "
        f"--memory-gb. Probes and steering take about {_amount(max(features, vectors))} of main memory."
    )


def most_samples(size: Sizes, dtype: torch.dtype, pairs: int, lines: int, settings: Settings) -> int:
    """An upper bound: a cell that is known to change nothing, or is saved already, is not sampled."""
    settings = settings.for_model(size)
    given = settings.heads
    layers = size.layers
    half = math.ceil(pairs / 2)
    tested = half if given is None else pairs
    compared = len(paper.RATES) if paper.fits(size) else 0
    sizes = (len(given) if given else Handoff.MOST_HEADS) if settings.sample_all else 1
    draws = Handoff.RANDOM_DRAWS
    sweeps = [  # (cells, pairs)
        (2 * (layers if settings.sample_all else min(layers, heads.MOST_CONFIRMED_LAYERS)), pairs),
        (PATCHES, pairs),
        (compared, pairs),
        (STEERS, half),
        *((cells, tested) for cells in (HEAD_TESTS, (1 + draws) * sizes, draws, HEAD_CONTROLS)),
    ]
    if settings.sample_all:
        sweeps += [((1 + len(OFFSETS)) * layers + 2, pairs), (len(POSITIONS), pairs), (2 * layers, half)]
    if settings.sample_all and given is None:
        sweeps += [(len(settings.head_layers or range(layers)) * size.heads, half), (2 * Handoff.MOST_HEADS, half)]
    # Each sweep has an unedited row too. Its noise floor, in half precision, takes at most two more.
    beside = 3 if dtype.itemsize < 4 else 1
    cells = 3 * pairs + sum((count + beside) * some for count, some in sweeps if count)
    shown = (PATCHES + STEERS + HEAD_TESTS + HEAD_CONTROLS + compared + 7) * sections.SHOWN_PAIRS
    return cells * settings.samples + shown * sections.SHOWN_SAMPLES + lines


def _amount(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.{0 if count >= 1e7 else 1}f} MB"
