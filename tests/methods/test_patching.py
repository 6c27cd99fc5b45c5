import hooked
import numpy as np
import pytest
import tiny
import torch
from transformer_lens import patching

import mechplan as mp

UNEVEN = {
    "base": ["When John gave the bag to", "When Tom and James gave a ball to"],
    "donor": ["When Mary gave the bag to", "When Sid gave a ball to"],
}
UNEVEN |= {"base_answer": [" Mary", " Sid"], "donor_answer": [" John", " Tom"]}


@pytest.mark.parametrize("family", ["gpt2", "hooked-gpt2"])
def test_sweeps_equal_transformer_lenss_own(family, tiny_model):
    model, pairs = tiny_model(family), tiny.pairs()[[0, 2]]
    base, donor = mp.Run(model, pairs.base), mp.Run(model, pairs.donor)
    answers = torch.tensor(
        [[one.answers(name)[0][0] for name in ("donor_answer", "base_answer")] for one in base.examples]
    )
    _, cache = model.run_with_cache(donor.tokens)

    def metric(logits):
        return logits[:, -1].gather(1, answers).mean(0) @ torch.tensor([1.0, -1])

    cases = [
        (mp.patch_residual(model, pairs), patching.get_act_patch_resid_pre),
        (mp.patch_residual(model, pairs, site=mp.mlp_out), patching.get_act_patch_mlp_out),
        (mp.patch_heads(model, pairs), patching.get_act_patch_attn_head_out_all_pos),
        (mp.patch_heads(model, pairs, site=mp.key), patching.get_act_patch_attn_head_k_all_pos),
        (mp.patch_heads(model, pairs, site=mp.pattern), patching.get_act_patch_attn_head_pattern_all_pos),
    ]
    for ours, theirs in cases:
        with torch.no_grad():
            expected = theirs(model, base.tokens, cache, metric)
        np.testing.assert_allclose(ours.values.mean("example"), expected, atol=1e-4)


def test_mixed_lengths_align_at_the_end(tiny_model):
    result = mp.patch_residual(tiny_model("llama"), tiny.pairs())
    assert result.effect.dims == ("layer", "position") and list(result.effect.position) == list(range(-21, 0))
    assert np.isnan(result.values.sel(position=-16, example="1")).all()
    assert (result.effect.sel(position=slice(None, -6)) == 0).all()
    np.testing.assert_allclose(result.effect.sel(layer=0, position=-5), 1, atol=1e-4)
    assert result.interval.dims == ("layer", "position", "bound")


def test_unequal_pairs_are_refused_by_row_unless_spans_are_aligned(tiny_model):
    model, pairs = tiny_model("llama"), mp.Pairs(**UNEVEN)
    message = r'row 2: the source has 3 tokens in the base \(" Tom", " and", " James"\) and 1 .*align="last"'
    for options in ({}, {"positions": ["source"]}):
        with pytest.raises(mp.InputError, match=message):
            mp.patch_residual(model, pairs, **options)
    with pytest.raises(mp.InputError, match=message):
        mp.patch_heads(model, pairs)
    aligned = mp.patch_residual(model, pairs, positions=["source", "target"], align="last")
    last = mp.patch_residual(model, pairs, positions=[mp.span("source")[-1], -1])
    np.testing.assert_allclose(aligned.values, last.values, atol=1e-5)


def test_layers_without_heads_are_nan_and_groups_are_labelled(tiny_model):
    effect = mp.patch_heads(tiny_model("qwen3.5"), tiny.pairs(), site=mp.value).effect
    assert dict(effect.sizes) == {"layer": 4, "group": 2}
    assert np.isnan(effect).all("group").values.tolist() == [True, False, True, False]


def test_no_gap_is_refused_and_a_weak_one_warns(tiny_model):
    with pytest.raises(mp.InputError, match="The base scores 0 and the donor 0"):
        mp.patch_heads(tiny_model("llama"), tiny.pairs(donor_answer=tiny.ANSWERS["base_answer"]))
    with pytest.warns(mp.MechplanWarning) as said:
        mp.patch_heads(tiny_model("llama"), mp.ioi_pairs(12, model=tiny_model("llama")))
    assert "weak contrast" in str(said[0].message)
    with pytest.warns(mp.MechplanWarning, match="Intervals from 3"):
        mp.patch_heads(tiny_model("llama"), tiny.pairs())


@pytest.fixture(scope="module", params=["bridge", "hooked"])
def either_gpt2(request):
    return hooked.gpt2() if request.param == "hooked" else request.getfixturevalue("gpt2")


@pytest.mark.slow
def test_reference_values_on_gpt2(either_gpt2, data):
    pairs = mp.Pairs.read(data("ioi-8.jsonl"))
    found = mp.find_handoff(either_gpt2, pairs, heads=[(8, 6), (8, 10), (7, 9), (7, 3)])
    np.testing.assert_allclose(found.source_effect[6:], [0.968, 0.923, 0.657, 0.027, -0.027, -0.006], atol=0.003)
    np.testing.assert_allclose(found.target_effect[6:], [-0.001, 0.017, 0.319, 0.938, 1.005, 0.991], atol=0.003)
    np.testing.assert_allclose([found.effects["simple"], found.effects["strict"]], [0.972, 0.905], atol=0.003)
    assert (found.handoff_layer, found.executor, len(found.reported_pairs)) == (9, "fast", 8)
    heads = mp.patch_heads(either_gpt2, pairs)
    expected = {(10, 7): -0.480, (5, 5): 0.344, (8, 6): 0.319, (11, 10): -0.278, (8, 10): 0.278, (9, 9): 0.264}
    np.testing.assert_allclose([heads.effect[one] for one in expected], list(expected.values()), atol=0.003)
    np.testing.assert_allclose([heads.base.mean(), heads.donor.mean()], [-3.5519, 3.5519], atol=0.003)
