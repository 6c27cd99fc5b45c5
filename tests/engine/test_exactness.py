"""The fast executor against the plain one, and both against hooks on an untouched Hugging Face model."""

from contextlib import contextmanager

import hooked
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import mechplan as mp

ALL = [*tiny.FAMILIES, *hooked.FAMILIES]
SITES = [mp.resid, mp.attn_out, mp.mlp_in, mp.mlp_out, mp.head, mp.query, mp.key, mp.value, mp.pattern]
ATTENDS = 1  # a layer that has heads in every family


def hf_blocks(model):
    stack = model.get_decoder()
    return getattr(stack, "h", None) or getattr(stack, "layers", None) or model.base_model.layers


def hf_heads_input(block):
    attention = next(getattr(block, name) for name in ("attn", "attention", "self_attn") if hasattr(block, name))
    return next(getattr(attention, name) for name in ("c_proj", "dense", "o_proj") if hasattr(attention, name))


@contextmanager
def on_input(module, fn):
    handle = module.register_forward_pre_hook(lambda _, args: (fn(args[0].clone()), *args[1:]))
    try:
        yield
    finally:
        handle.remove()


@torch.no_grad()
def hf_patched(model, module, index, base, donor):
    """The base's last logits with part of a module's input taken from the donor."""
    seen = []

    def put(x):
        x[index] = seen[0][index]
        return x

    with on_input(module, lambda x: seen.append(x) or x):
        model(torch.tensor([donor.tokens]))
    with on_input(module, put):
        return model(torch.tensor([base.tokens])).logits[0, -1]


def hf_scores(model, module, index, base, donor):
    scores = []
    for ours, theirs in zip(base.examples, donor.examples, strict=True):
        logits = hf_patched(model, module, index(ours), ours, theirs)
        scores.append(float(logits[ours.answers("donor_answer")[0][0]] - logits[ours.answers("base_answer")[0][0]]))
    return scores


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("executor", ["fast", "plain"])
def test_sweeps_equal_hugging_face_hooks(family, executor, tiny_model, tiny_folder):
    model, reference = tiny_model(family), tiny.reference(tiny_folder(family))
    (base, donor), blocks, runtime = tiny.runs(model), hf_blocks(reference), mp.Runtime(executor)
    assert min(len(one.tokens) for one in base.examples) > 2 * tiny.WINDOW

    residual = mp.patch_residual(model, tiny.pairs(), positions=["source", -3, "target"], runtime=runtime)
    places = [lambda one: (0, list(one.spans["source"])), lambda _: (0, -3), lambda _: (0, -1)]
    expected = [[hf_scores(reference, block, place, base, donor) for place in places] for block in blocks]
    np.testing.assert_allclose(residual.values, expected, atol=1e-4)

    heads, width = mp.patch_heads(model, tiny.pairs(), runtime=runtime), model.cfg.d_head
    module = hf_heads_input(blocks[ATTENDS])
    columns = [(..., slice(one * width, (one + 1) * width)) for one in range(4)]
    expected = [hf_scores(reference, module, lambda _, part=part: part, base, donor) for part in columns]
    np.testing.assert_allclose(heads.values[ATTENDS], expected, atol=1e-4)

    for result in (residual, heads):
        assert result.provenance["executor"] == executor
        assert abs(result.values - result.base).max() > 0.01


@pytest.mark.parametrize("family", ALL)
def test_every_site_agrees_between_the_executors(family, tiny_model):
    def sweep(executor):
        base, donor = tiny.runs(tiny_model(family), executor)
        return base.sweep(
            lambda site, pos: mp.patch(SITES[site](ATTENDS, pos=pos), donor),
            {"site": range(len(SITES)), "pos": [None, "source", -1, 2]},
            mp.kl(base),
        )

    fast, plain = sweep("fast"), sweep("plain")
    assert (fast.provenance["executor"], plain.provenance["executor"]) == ("fast", "plain")
    np.testing.assert_allclose(fast.values, plain.values, atol=1e-5)
    assert (fast.values[:, 0].max("example") > 1e-5).all(), "every site has an effect"
    assert (fast.values[:, 3] == fast.base).all(), "and none before the first difference"


@pytest.mark.parametrize("family", ALL)
def test_a_row_equals_its_prompt_run_alone(family, tiny_model):
    model = tiny_model(family)
    # Token 0 is the pad token. The rows share prefixes, and one is a prefix of another.
    trunk = [1, 40, 0, 0, 41, 42, 43, 44, 45, 46, 47, 0]
    rows = [trunk, trunk[:5], [*trunk[:7], 9, 8], [*trunk[:7], 9, 7, 6, 5, 4, 3], [0], [5, 6, 7]]
    run = mp.Run(model, rows)
    names = ["blocks.2.hook_resid_pre", "blocks.1.attn.hook_pattern"]
    for row, found in zip(rows, run.stream(mp.logits(None), *map(mp.Site, names)), strict=True):
        tokens = torch.tensor([row])
        logits, cache = model.run_with_cache(tokens, attention_mask=torch.ones_like(tokens))
        expected = [logits[0], cache[names[0]][0], cache[names[1]][0].transpose(0, 1)]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "qwen3.5", "hooked-gemma"])
def test_a_long_prompt_fed_in_pieces_equals_one_pass(family, tiny_model):
    tokens = np.random.default_rng(0).integers(2, 200, size=(2, 150))
    tokens[1, :70] = tokens[0, :70]

    def read(runtime):
        run = mp.Run(tiny_model(family), tokens, runtime=runtime)
        edits = [mp.steer(mp.resid(1, slice(20, 120)), torch.ones(32)), mp.patch(mp.head(1, 0), run.shuffled())]
        mixing = mp.Edit(mp.resid(1, slice(10, 100)), lambda x: x - x.mean(0))
        return [
            one[site] for one in (run, run.edit(edits), run.edit(mixing)) for site in (mp.logits(None), mp.pattern(1))
        ]

    torch.testing.assert_close(read(mp.Runtime(memory_gb=1e-4)), read(mp.Runtime("plain")), atol=1e-4, rtol=1e-4)


POSITIONS = st.sampled_from([None, "source", "target", 0, 3, slice(2, 9), [1, -2], mp.span("source").onward()])
STEPS = st.tuples(st.sampled_from(SITES), st.integers(0, 2), POSITIONS, st.integers(0, 5))


@pytest.mark.parametrize("family", ["gemma2", "neox", "qwen3.5", "hooked-llama"])
def test_any_chain_of_edits_agrees_between_the_executors(family, tiny_model):
    model = tiny_model(family)

    @given(st.lists(STEPS, min_size=1, max_size=4), STEPS)
    def check(steps, read):
        def place(site, layer, pos):
            return site(ATTENDS if family == "qwen3.5" and site in SITES[4:] + [mp.attn_out] else layer, pos=pos)

        def outcome(executor):
            base, donor = tiny.runs(model, executor)
            run = earlier = base
            for *where, how in steps:
                site = place(*where)
                sources = [donor, base, 0.1, earlier]
                edit = mp.patch(site, sources[how]) if how < 4 else mp.Edit(site, lambda x: x.flip(0) * 0.5)
                earlier, run = run.edit(edit), run if how == 5 else run.edit(edit)
            return list(run.stream(place(*read[:3]), mp.logits(), mp.answers("base_answer")))

        torch.testing.assert_close(outcome("fast"), outcome("plain"), atol=1e-4, rtol=1e-4)

    check()


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt-oss", "qwen3.5"])
def test_answers_of_several_tokens_sum_their_log_probabilities(family, tiny_model, tiny_folder):
    reference = tiny.reference(tiny_folder(family))
    options = [[" Mary", " Mary and Tom", " Mary and Sid", " the cat sat"]] * 3
    pairs = tiny.pairs(
        columns={"options": options}, base_answer=[" Mary and Tom"] * 3, donor_answer=[" Mary and Sid"] * 3
    )
    run = mp.Run(tiny_model(family), pairs.base)

    def by_hand(one, answer):
        scores = reference(torch.tensor([one.tokens + answer])).logits[0].log_softmax(-1).detach()
        return sum(scores[len(one.tokens) - 1 + i, token] for i, token in enumerate(answer))

    expected = torch.tensor([[by_hand(one, answer) for answer in one.answers("options")] for one in run.examples])
    torch.testing.assert_close(run[mp.answers("options")], expected, atol=1e-4, rtol=0)
    np.testing.assert_allclose(run.measure(mp.logit_diff()).values, expected[:, 2] - expected[:, 1], atol=1e-4)
    np.testing.assert_allclose(run.measure(mp.log_prob()).values, expected[:, 2], atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3", "hooked-gpt2"])
def test_the_middle_of_the_residual_is_the_residual(family, tiny_model):
    """On a bridge, `hook_resid_mid` alone is only the MLP's input."""
    base, donor = tiny.runs(tiny_model(family))
    patched = base.edit(mp.patch(mp.Site("hook_resid_mid", 1), donor))
    torch.testing.assert_close(patched[mp.logits()], donor[mp.logits()], atol=1e-4, rtol=0)
    assert not torch.allclose(base[mp.logits()], donor[mp.logits()], atol=1e-2)


@pytest.mark.parametrize("family", ALL)
def test_greedy_text_equals_an_uncached_loop_with_plain_hooks(family, tiny_model):
    model, vector = tiny_model(family), torch.linspace(-2, 2, 32)
    base, donor = tiny.runs(model)
    edits = mp.patch(mp.resid(1, "source"), donor), mp.steer(mp.resid(2, mp.span("target").onward()), vector)
    sampling = mp.Sampling(max_tokens=3 * tiny.WINDOW)
    found = [samples[0].tokens for samples in base.edit(edits).generate(sampling)]
    assert found != [samples[0].tokens for samples in base.generate(sampling)]
    for one, state, written in zip(base.examples, donor.read(mp.resid(1, "source")), found, strict=True):

        def put(x, hook, one=one, state=state):
            x[0, list(one.spans["source"])] = state
            return x

        def push(x, hook, one=one):
            x[0, len(one.tokens) - 1 :] += vector
            return x

        tokens, hooks = list(one.tokens), [("blocks.1.hook_resid_pre", put), ("blocks.2.hook_resid_pre", push)]
        with torch.no_grad():
            while len(tokens) < len(one.tokens) + sampling.max_tokens and tokens[-1] != model.tokenizer.eos_token_id:
                tokens.append(int(model.run_with_hooks(torch.tensor([tokens]), fwd_hooks=hooks)[0, -1].argmax()))
        assert written == tuple(t for t in tokens[len(one.tokens) :] if t != model.tokenizer.eos_token_id)
