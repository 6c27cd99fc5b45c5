"""What a study will cost, from a model's configuration alone."""

from __future__ import annotations

import math

from mechplan.core.errors import InputError
from mechplan.loading import Size
from mechplan.methods.handoff.confirm import MOST_CONFIRMED_LAYERS
from mechplan.methods.handoff.heads import MOST_HEADS, RANDOM_DRAWS
from mechplan.studies.rhyme import couplets, paper, patching, probing, sections, steering
from mechplan.studies.rhyme.prompts import MAX_TOKENS, OFFSETS, POSITIONS
from mechplan.studies.rhyme.settings import Settings

PROMPT_TOKENS = 24  # about; header and line one
PATCHES = (len(patching.PLACES) + 2) * len(patching.FILLS)
STEERS = (len(steering.PLACES) + 1) * 2
HEAD_TESTS, HEAD_CONTROLS = 5, 2


def forecast(size: Size, given: list[couplets.Couplet] | None, settings: Settings) -> str:
    """The samples and the memory in words. Heads and layers that the model lacks are refused here."""
    _check(size, settings)
    pairs, lines = (
        couplets.count_pairs(given, settings.pairs),
        len(couplets.probe_lines(given, settings.probe_lines)[0]),
    )
    # Keys and values are copied as they grow, and logits are held in float32 twice.
    sample = 2 * (PROMPT_TOKENS + MAX_TOKENS) * size.token_bytes + 8 * size.vocab
    layer_features = 4 * lines * len(probing.PLACES) * size.width
    features = 2 * probing.layers_at_once(layer_features) * layer_features
    vectors = 3 * 4 * pairs * len(steering.PLACES) * size.layers * size.width
    dtype = str(size.dtype).removeprefix("torch.")
    return (
        f"Model: {size.layers} layers of {size.heads} heads. Pairs: {pairs}, with {settings.samples} samples each.\n"
        f"Samples: at most {most_samples(size, pairs, lines, settings):,} lines of up to {MAX_TOKENS} tokens; "
        f"{pairs * settings.samples:,} if the model can't rhyme.\n"
        f"Memory: {_amount(size.weight_bytes)} of weights in {dtype}, and about {_amount(sample)} for each sample in a "
        f"batch ({_amount(sample * settings.samples)} a pair). Batches fit the memory that is left, or "
        f"--memory-gb. Probes and steering take about {_amount(max(features, vectors))} of main memory."
    )


def most_samples(size: Size, pairs: int, lines: int, settings: Settings) -> int:
    """An upper bound: a cell that is known to change nothing, or is saved already, is not sampled."""
    half, layers = math.ceil(pairs / 2), size.layers
    given, searched = settings.given_heads(layers, size.heads), settings.searched_layers(layers, size.heads)
    tested, compared = half if given is None else pairs, len(paper.RATES) * paper.fits(layers, size.heads)
    sizes = (len(given) if given else MOST_HEADS) if settings.sample_all else 1
    sweeps = [  # (cells, pairs)
        (2 * (layers if settings.sample_all else min(layers, MOST_CONFIRMED_LAYERS)), pairs),
        (PATCHES, pairs),
        (compared, pairs),
        (STEERS, half),
        *((cells, tested) for cells in (HEAD_TESTS, (1 + RANDOM_DRAWS) * sizes, RANDOM_DRAWS, HEAD_CONTROLS)),
    ]
    if settings.sample_all:
        sweeps += [((1 + len(OFFSETS)) * layers + 2, pairs), (len(POSITIONS), pairs), (2 * layers, half)]
        sweeps += [(len(searched or range(layers)) * size.heads, half), (2 * MOST_HEADS, half)] * (given is None)
    # Each sweep has an unedited row too. Its noise floor, in half precision, takes at most two more.
    beside = 3 if size.dtype.itemsize < 4 else 1
    cells = 3 * pairs + sum((count + beside) * some for count, some in sweeps if count)
    shown = (PATCHES + STEERS + HEAD_TESTS + HEAD_CONTROLS + compared + 7) * sections.SHOWN_PAIRS
    return cells * settings.samples + shown * sections.SHOWN_SAMPLES + lines


def _check(size: Size, settings: Settings) -> None:
    heads = settings.given_heads(size.layers, size.heads) or []
    wrong = [f"head {layer}.{one}" for layer, one in heads if layer >= size.layers or one >= size.heads]
    if wrong := wrong + [f"layer {layer}" for layer in settings.head_layers or () if layer >= size.layers]:
        raise InputError(
            f"There is no {wrong[0]}: this model has layers 0 to {size.layers - 1} and heads 0 to {size.heads - 1}. "
            "Choose among them."
        )


def _amount(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.{0 if count >= 1e7 else 1}f} MB"
