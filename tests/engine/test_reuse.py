"""Counts of the tokens that each block processes, so that lost reuse fails."""

from collections import Counter
from contextlib import contextmanager

import hooked
import numpy as np
import pytest
import tiny
import torch

import mechplan as mp
from mechplan.engine.planning.budget import Budget


def check_once(model):
    """The checks of a model, its hooks and a table's answers happen once, and are not counted."""
    mp.patch_heads(model, PAIRS)


@contextmanager
def counting(model):
    """Tokens by block, and by MLP in the last one."""
    counts = Counter()

    def count(name):
        return lambda _, args, output: counts.update({name: args[0].shape[:2].numel()})

    last = model.blocks[-1].mlp
    watched = {layer: block.hook_resid_pre for layer, block in enumerate(model.blocks)}
    inner = getattr(last, "out", None) or getattr(last, "hook_post", None)
    handles = [module.register_forward_hook(count(name)) for name, module in watched.items()]
    handles += [inner.register_forward_hook(count("last mlp"))] if inner is not None else []
    try:
        check_once(model)
        counts.clear()
        yield counts
    finally:
        for handle in handles:
            handle.remove()


ONE = {
    "base": [list(range(10, 30))],
    "donor": [[*range(10, 25), 3, *range(26, 30)]],
    "base_answer": [5],
    "donor_answer": [6],
}
PAIRS = mp.Pairs(**ONE)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *hooked.FAMILIES])
def test_a_head_sweep_runs_only_from_each_corner(family, tiny_model):
    model, pairs = tiny_model(family), PAIRS
    with counting(model) as counts:
        result = mp.patch_heads(model, pairs)
    assert result.provenance["executor"] == "fast"
    # Twice over: the base's 20 tokens, and the donor's last 5. A recurrent state is also saved at the branch.
    unedited = 2 * (20 + 5 + 15 * (family == "qwen3.5"))
    variants = np.isfinite(result.effect).sum("head").cumsum("layer").values
    for layer, count in enumerate(variants):
        assert 5 * count <= counts[layer] <= 5 * count + unedited + 2 * 15


def test_the_plain_executor_runs_everything(tiny_model):
    model = tiny_model("llama")
    with counting(model) as counts:
        mp.patch_heads(model, PAIRS, runtime=mp.Runtime("plain"))
    assert counts[0] == counts[2] >= 12 * 20


def test_the_last_mlp_runs_only_where_it_is_read(tiny_model):
    model = tiny_model("llama")
    with counting(model) as counts:
        mp.patch_heads(model, PAIRS)
    assert 12 <= counts["last mlp"] < 12 * 5 / 2 < counts[2]


def test_a_patched_heads_layer_projects_no_queries_again(tiny_model):
    model, counts = tiny_model("llama"), []
    with counting(model):
        weight, linear = model.blocks[2].attn.q.original_component.weight, torch.nn.functional.linear
        with pytest.MonkeyPatch.context() as patch:
            count = lambda x, w, b=None: counts.append(x.shape[:2].numel() * (w is weight)) or linear(x, w, b)  # noqa: E731
            patch.setattr(torch.nn.functional, "linear", count)
            mp.patch_heads(model, PAIRS, layers=[2])
    assert sum(counts) == 20 + 5


def test_nothing_runs_above_or_after_what_is_read(tiny_model):
    model = tiny_model("llama")
    with counting(model) as counts:
        mp.Run(model, ONE["base"])[mp.head(1, pos=6)]
    assert (counts[0], counts[1], counts[2]) == (7, 7, 0)


def test_prompts_share_their_prefixes(tiny_model):
    model, trace = tiny_model("llama"), list(range(10, 210))
    with counting(model) as counts:
        mp.Run(model, [[*trace[:cut], 3, 4] for cut in range(80, 201, 10)] + [trace[:50]])[mp.logits()]
    assert counts[0] == 200 + 13 * 2


def test_samples_share_their_prompt_and_leave_when_finished(tiny_model):
    model = tiny_model("llama")
    with counting(model) as counts:
        (samples,) = mp.Run(model, ONE["base"]).generate(mp.Sampling(12, samples=20, temperature=0.3, stop=("a", "e")))
    lengths = [len(sample.tokens) for sample in samples]
    assert min(lengths) < max(lengths) == 12
    beginnings = {sample.tokens[:count] for sample in samples for count in range(1, len(sample.tokens))}
    assert 20 + len(beginnings) <= counts[0] <= 20 + len(beginnings) + 3 < sum(lengths)


def test_the_unembedding_is_not_run_for_a_logit_difference(tiny_model, monkeypatch):
    model, widths, linear = tiny_model("llama"), set(), torch.nn.functional.linear
    check_once(model)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, w, b=None: widths.add(len(w)) or linear(x, w, b))
    mp.patch_heads(model, PAIRS)
    assert 2 in widths and model.cfg.d_vocab not in widths


def test_a_small_budget_makes_small_batches_and_the_same_values(tiny_model, monkeypatch):
    model, sizes, pack = tiny_model("gemma3"), [], Budget.pack
    monkeypatch.setattr(Budget, "pack", lambda *a: (sizes.append(len(batch)) or batch for batch in pack(*a)))
    roomy = mp.patch_heads(model, tiny.pairs())
    largest, sizes[:] = max(sizes), []
    tight = mp.patch_heads(model, tiny.pairs(), runtime=mp.Runtime(memory_gb=1e-4))
    assert max(sizes) <= 2 < 12 <= largest
    np.testing.assert_allclose(tight.values, roomy.values, atol=1e-5)


def test_running_out_of_memory_halves_the_batch(tiny_model):
    model, failures = tiny_model("llama"), []
    expected = mp.patch_heads(model, tiny.pairs())

    def scarce(_, args):
        if len(args[0]) > 4:
            failures.append(len(args[0]))
            raise torch.OutOfMemoryError("CUDA out of memory")

    with model.blocks[2].ln1.register_forward_pre_hook(scarce):
        found = mp.patch_heads(model, tiny.pairs())
    assert failures and found.provenance["executor"] == "fast"
    np.testing.assert_allclose(found.values, expected.values, atol=1e-5)
