"""Head and residual sweeps, beside TransformerLens's own `patching` functions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmarks.harness import Line, Timing, compare, timed
from transformer_lens import patching

import mechplan as mp

GPT2 = "openai-community/gpt2"
QUIET = mp.Runtime(progress=False)
SWEEPS = {
    "heads": (mp.patch_heads, patching.get_act_patch_attn_head_out_all_pos),
    "residual": (mp.patch_residual, patching.get_act_patch_resid_pre),
}
TARGETS = {"heads": 9, "residual": 25}


def short_pairs(count: int, model: Any) -> mp.Pairs:
    """Pairs shaped like those of TransformerLens's patching demo: 15 tokens in GPT-2, and the 11th differs."""
    generated = mp.ioi_pairs(6 * count, model=model)[::6]
    texts = [
        [row.content.replace("reached", "went to") for row in side.rows] for side in (generated.base, generated.donor)
    ]
    answers = [[row.columns[name] for row in generated.base.rows] for name in ("base_answer", "donor_answer")]
    return mp.Pairs(*texts, *answers)


def answer_ids(run: Any) -> torch.Tensor:
    rows = [[one.answers(name)[0][0] for name in ("donor_answer", "base_answer")] for one in run.examples]
    return torch.tensor(rows, device=run.tokens.device)


def ours(model: Any, pairs: mp.Pairs, sweep: str, **options: Any) -> Timing:
    options = {"runtime": QUIET, **options}
    return timed(lambda: SWEEPS[sweep][0](model, pairs, **options).values.mean("example").values)


def theirs(model: Any, pairs: mp.Pairs, sweep: str) -> Timing:
    base, donor = mp.Run(model, pairs.base), mp.Run(model, pairs.donor)
    answers = answer_ids(base)

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return -logits[:, -1].gather(1, answers).float().diff().mean()

    @torch.no_grad()
    def work() -> np.ndarray:
        _, cache = model.run_with_cache(donor.tokens)
        return SWEEPS[sweep][1](model, base.tokens, cache, metric).cpu().numpy()

    return timed(work)


def warmed(name: str) -> Any:
    model = mp.load(name, dtype="float32")
    run = mp.Run(model, ["Once upon a time"])
    run[mp.logits()]
    with torch.no_grad():
        model(run.tokens)
    return model


def matmul_rate(model: Any) -> float:
    """This machine's best float32 matrix-multiply rate, in operations a second."""
    square = torch.randn(2048, 2048, device=next(model.parameters()).device)
    return 2 * 2048**3 / min(timed(lambda: square @ square).seconds for _ in range(5))


def multiplications(model: Any, pairs: mp.Pairs, sweep: str) -> int:
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        ours(model, pairs, sweep)
    return counter.get_total_flops()


def run(quick: bool, file: Path | None = None) -> Iterator[Line]:
    model = warmed("distilbert/distilgpt2" if quick else GPT2)
    pairs = mp.Pairs.read(file) if file else short_pairs(1 if quick else 8, model)
    for sweep, target in TARGETS.items():
        timing = ours(model, pairs, sweep)
        yield compare(f"{sweep}, {len(pairs)} pairs", timing, theirs(model, pairs, sweep), target)
        share = multiplications(model, pairs, sweep) / timing.seconds / matmul_rate(model)
        yield Line(f"{sweep}, share of the matrix-multiply rate", f"{share:.0%}")
    yield _scaling(model, 1 if quick else 8)


def _scaling(model: Any, count: int) -> Line:
    budget = mp.Runtime(memory_gb=0.5, progress=False)
    few, many = (ours(model, short_pairs(n, model), "heads", runtime=budget) for n in (count, 10 * count))
    growth = many.seconds / few.seconds
    figures = f"{growth:.1f} times as long; peak +{many.peak_mb:.0f} MB of a 512 MB budget; target 11 times"
    return Line("heads, ten times the pairs", figures, growth <= 11 and many.peak_mb <= 512)
