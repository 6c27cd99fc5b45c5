"""What a sweep costs on the pretend GPU, by us and by TransformerLens. The tests and the benchmark share it."""

import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pretend_gpu
import tiny
import torch
from transformer_lens import patching

import mechplan as mp

# A fixed budget makes the counts the same on every machine. At GPT-2's width it would be 64 GB.
RUNTIME = mp.Runtime(memory_gb=2, progress=False)
LAUNCH_SHARE = 1 / 4
WAITS_PER_CELL = 400 / 144
SAMPLING_GROWTH = 1.3
BYTES_PER_TOKEN = 64


def patch_paths(model, pairs, **options):
    """From every head to one in the last layer, so that few cells are known to be zero."""
    return mp.patch_paths(model, pairs, receivers=mp.query(model.cfg.n_layers - 1, 0), **options)


# Ours, TransformerLens's, and the name of its second axis. It has no path sweep.
SWEEPS = {
    "heads": (mp.patch_heads, patching.get_act_patch_attn_head_out_all_pos, "head"),
    "residual": (mp.patch_residual, patching.get_act_patch_resid_pre, "pos"),
    "paths": (patch_paths, patching.get_act_patch_attn_head_out_all_pos, "head"),
}


def measured(work):
    """What `work` returns, and its counts, with "host" in seconds and uploads among the "launches"."""
    with pretend_gpu.timing() as clock, pretend_gpu.counting() as counts:
        found = work()
    counts["host"] = clock.host
    counts["launches"] = counts["launch"] + counts["upload"]
    return found, counts


def our_sweep(model, pairs, sweep):
    """Each cell's mean, and the counts. The checks that a model gets only once are left out."""
    method = SWEEPS[sweep][0]
    method(model, tiny.pairs(), layers=[model.cfg.n_layers - 2], runtime=RUNTIME)
    result, counts = measured(lambda: method(model, pairs, runtime=RUNTIME))
    return result.values.mean("example").values, counts


@torch.no_grad()
def their_sweep(model, pairs, sweep, sample):
    """The means of a `sample` of cells, and the counts for all "cells": each is one whole forward pass."""
    _, method, axis = SWEEPS[sweep]
    base = mp.Run(model, pairs.base)
    tokens, donor_tokens, metric = base.tokens, base.on(pairs.donor).tokens, _logit_diff(base)
    across = model.cfg.n_heads if axis == "head" else tokens.shape[1]
    cells = list(itertools.product(range(model.cfg.n_layers), range(across)))
    chosen = [cells[i] for i in np.linspace(0, len(cells) - 1, sample, dtype=int)]
    grid = pd.DataFrame(chosen, columns=["layer", axis])
    (_, cache), once = measured(lambda: model.run_with_cache(donor_tokens))
    values, some = measured(lambda: method(model, tokens, cache, metric, index_axis_names=None, index_df=grid))
    scaled = Counter({kind: count * len(cells) / sample for kind, count in some.items()})
    return dict(zip(chosen, values.tolist(), strict=True)), once + scaled + Counter(cells=len(cells))


def _logit_diff(run):
    """As a user of TransformerLens writes it for prompts that are padded on the right."""
    device = run.tokens.device
    ids = [[one.answers(name)[0][0] for name in ("base_answer", "donor_answer")] for one in run.examples]
    answers = torch.tensor(ids, device=device)
    last = torch.tensor([len(one.tokens) - 1 for one in run.examples], device=device)
    rows = torch.arange(len(run), device=device)
    return lambda logits: logits[rows, last].gather(1, answers).diff().mean()


def steered_sampling(model, prompts, samples):
    """The counts for top_p sampling, with the "tokens" that it generated."""
    vector = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    run = mp.Run(model, tiny.ragged_pairs(prompts).base, runtime=RUNTIME)
    run = run.edit(mp.steer(mp.resid(model.cfg.n_layers // 2), vector))
    run.subset([0]).generate(mp.Sampling(2))  # the checks that a model gets only once
    texts, counts = measured(lambda: run.generate(mp.Sampling(20, samples, temperature=1.0, top_p=0.9)))
    counts["tokens"] = sum(len(text.tokens) for own in texts for text in own)
    return counts
