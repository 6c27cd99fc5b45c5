"""Head and residual sweeps, beside TransformerLens's own `patching` functions."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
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


def theirs(model: Any, pairs: mp.Pairs, sweep: str, cells: dict[str, range] | None = None) -> Timing:
    """TransformerLens's sweep, over every cell or over a grid of some."""
    base, donor = mp.Run(model, pairs.base), mp.Run(model, pairs.donor)
    answers = answer_ids(base)

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return -logits[:, -1].gather(1, answers).float().diff().mean()

    @torch.no_grad()
    def work() -> np.ndarray:
        _, cache = model.run_with_cache(donor.tokens)
        if cells is None:
            return SWEEPS[sweep][1](model, base.tokens, cache, metric).cpu().numpy()
        grid = pd.MultiIndex.from_product(cells.values(), names=list(cells)).to_frame(index=False)
        values = SWEEPS[sweep][1](model, base.tokens, cache, metric, index_axis_names=None, index_df=grid)
        return values.cpu().numpy().reshape([len(axis) for axis in cells.values()])

    return timed(work)


def nnsight_heads(model: Any, pairs: mp.Pairs) -> Timing:
    """A loop as its users batch it by hand: one trace for each layer, with a block of rows for each head."""
    import nnsight
    import transformers

    base, donor = mp.Run(model, pairs.base), mp.Run(model, pairs.donor)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model.cfg.mechplan_name).to(base.tokens.device)
    traced, heads, width, answers = nnsight.NNsight(plain.eval()), model.cfg.n_heads, model.cfg.d_head, answer_ids(base)

    @torch.no_grad()
    def one_layer(block: Any, donor_heads: torch.Tensor) -> torch.Tensor:
        with traced.trace(base.tokens.repeat(heads, 1), logits_to_keep=1):
            outputs = block.attn.c_proj.input.view(heads, len(base), -1, heads, width)
            for head in range(heads):
                outputs[head, :, :, head] = donor_heads[:, :, head]
            logits = traced.lm_head.output.save()
        return -logits[:, -1].gather(1, answers.repeat(heads, 1)).diff().view(heads, -1).mean(1)

    @torch.no_grad()
    def work() -> np.ndarray:
        saved = []
        with traced.trace(donor.tokens, logits_to_keep=1):
            for block in traced.transformer.h:
                saved.append(block.attn.c_proj.input.unflatten(-1, (heads, width)).clone())
        return torch.stack(list(map(one_layer, traced.transformer.h, saved))).cpu().numpy()

    return timed(work)


def warmed(name: str) -> Any:
    model = mp.load(name, dtype="float32")
    run = mp.Run(model, ["Once upon a time"])
    run.edit(mp.patch(mp.head(0, 0), 0))[mp.logits()]  # the checks that a model gets only once
    with torch.no_grad():
        model(run.tokens)
    return model


def matmul_rate(model: Any) -> float:
    """This machine's best float32 matrix-multiply rate, in operations a second."""
    square = torch.randn(2048, 2048, device=next(model.parameters()).device)
    return 2 * 2048**3 / min(timed(lambda: square @ square).seconds for _ in range(5))


def multiplications(model: Any, pairs: mp.Pairs, sweep: str) -> int:
    with torch.profiler.profile(with_flops=True) as profile:
        ours(model, pairs, sweep)
    return sum(event.flops for event in profile.key_averages() if event.key.endswith("mm"))


def run(quick: bool) -> Iterator[Line]:
    model = warmed("distilbert/distilgpt2" if quick else GPT2)
    pairs = short_pairs(1 if quick else 8, model)
    if file := os.environ.get("BENCHMARK_PAIRS"):  # any file of single-token answers and prompts of one length
        pairs = mp.Pairs.read(file)
    for sweep, target in TARGETS.items():
        timing = ours(model, pairs, sweep)
        yield compare(f"{sweep}, {len(pairs)} pairs", timing, theirs(model, pairs, sweep), target)
        if sweep == "heads":
            yield compare("heads, against a batched nnsight loop", timing, nnsight_heads(model, pairs))
        share = multiplications(model, pairs, sweep) / timing.seconds / matmul_rate(model)
        yield Line(f"{sweep}, share of the matrix-multiply rate", f"{share:.0%}")
