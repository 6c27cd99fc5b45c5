"""The memory and the page of edge scores, on a random model with a large one's layers and heads, and a tiny width.

Memory is what isn't mapped from a file (RssAnon), so it needs Linux. The full case needs 16 GB of temporary files.
"""

import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from benchmarks.harness import Line
from tokenizers import Tokenizer, models

import mechplan as mp

PAIRS = 48
VOCABULARY = 64
MOST_MEMORY = 4e9
MOST_PAGE = 10e6


class Usage(NamedTuple):
    """In bytes, but for the time."""

    start: int  # with the model loaded
    peak: int
    values: int
    page: int
    seconds: float


def measured(layers: int, heads: int) -> Usage:
    """Call it in a process of its own, as the peak counts all that the process holds."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = _model(layers, heads, folder / "model")
        started = time.perf_counter()
        with _sampling_memory() as samples:
            result = mp.score_edges(model, _pairs(), out=folder / "run")
            _use(result, folder / "run")
        page = (folder / "run/report.html").stat().st_size
        return Usage(samples[0], max(samples), result.values.nbytes, page, time.perf_counter() - started)


def _use(result: mp.Result, folder: Path) -> None:
    """What a user does next: look, save over the file, and open it."""
    result._repr_png_()
    loaded = mp.Result.load(folder)
    result.save(folder)
    assert repr(loaded) == repr(result) and loaded.effect.equals(result.effect)


def _model(layers: int, heads: int, folder: Path) -> Any:
    """Every head has its own keys and values, which gives the most edges."""
    torch.manual_seed(0)
    shape = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": 2 * heads}
    config = hf.LlamaConfig(**shape, intermediate_size=16, vocab_size=VOCABULARY, initializer_range=0.1)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(number): number for number in range(VOCABULARY)}, unk_token="0"))
    special = {"eos_token": "0", "pad_token": "0", "bos_token": "1"}
    hf.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return mp.load(folder, device="cpu")


def _pairs() -> mp.Pairs:
    base = np.random.default_rng(0).integers(4, VOCABULARY - 1, (PAIRS, 15))
    donor = base.copy()
    donor[:, -5] += 1
    return mp.Pairs(base.tolist(), donor.tolist(), [2] * PAIRS, [3] * PAIRS)


@contextmanager
def _sampling_memory() -> Iterator[list[int]]:
    samples = [_unmapped_bytes()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(_unmapped_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def _unmapped_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run(quick: bool) -> Iterator[Line]:
    if sys.platform != "linux":
        yield Line("edges", "skipped: memory is read from Linux's /proc")
        return
    layers, heads = (12, 12) if quick else (62, 32)
    used = measured(layers, heads)
    figures = (
        f"peak {used.peak / 1e9:.2f} GB not mapped from a file ({used.start / 1e9:.2f} GB at the start; target "
        f"{MOST_MEMORY / 1e9:g}), for {used.values / 1e9:.2f} GB of values; page {used.page / 1e6:.1f} MB "
        f"(target {MOST_PAGE / 1e6:g}); {used.seconds:.0f} s"
    )
    met = used.peak < MOST_MEMORY and used.page < MOST_PAGE
    yield Line(f"edge scores, {layers} layers of {heads} heads, {PAIRS} pairs", figures, met)
