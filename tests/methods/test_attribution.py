import copy

import hooked
import numpy as np
import pytest
import tiny
import torch

import mechplan as mp

EVERY = [*tiny.FAMILIES, *hooked.FAMILIES]


def answer_ids(example):
    (answer,), (other,) = example.answers("donor_answer")[0], example.answers("base_answer")[0]
    return answer, other


@pytest.mark.parametrize("family", EVERY)
def test_the_parts_sum_to_the_score_before_any_cap(tiny_model, family):
    model = tiny_model(family)
    parts, cap = mp.attribute_heads(model, tiny.pairs(), parts="all", within="donor"), model.cfg.output_logits_soft_cap
    for pair, example in enumerate(tiny.runs(model)[1].examples):
        logits = model(torch.tensor([example.tokens]))[0, -1, list(answer_ids(example))].detach()
        logits = cap * torch.atanh(logits / cap) if (cap or 0) > 0 else logits
        assert float(parts.values[:, pair].sum()) == pytest.approx(float(logits[0] - logits[1]), abs=1e-4)
    if (cap or 0) <= 0:
        assert float(mp.attribute_heads(model, tiny.pairs(), parts="all").effect.sum()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3", "hooked-gemma"])
def test_a_head_contributes_what_is_lost_without_it_when_all_else_is_held(tiny_model, family):
    model = tiny_model(family)
    example = tiny.runs(model)[0].examples[0]
    tokens, (answer, other), seen = torch.tensor([example.tokens]), answer_ids(example), {}
    held = [
        n for n in model.hook_dict if n.endswith(("hook_z", "hook_mlp_out", "ln1_post.hook_scale", "final.hook_scale"))
    ]
    model.run_with_hooks(
        tokens, fwd_hooks=[(n, lambda x, hook, n=n: seen.update({n: x.detach().clone()})) for n in held]
    )

    def score():
        logits = model.run_with_hooks(tokens, fwd_hooks=[(n, lambda x, hook, n=n: seen[n]) for n in seen])
        cap = model.cfg.output_logits_soft_cap or 0
        logits = (cap * torch.atanh(logits / cap) if cap > 0 else logits).detach()
        return float(logits[0, -1, answer] - logits[0, -1, other])

    whole = score()
    seen["blocks.1.attn.hook_z"][:, :, 2] = 0
    found = float(mp.attribute_heads(model, tiny.pairs(), within="base").values.sel(layer=1, head=2, example="1"))
    assert found == pytest.approx(whole - score(), abs=1e-4) and abs(found) > 1e-3


@pytest.mark.parametrize("family", EVERY)
def test_attribution_patching_is_the_slope_of_exact_patching(tiny_model, family):
    model, step = tiny_model(family), 0.02
    base, donor = tiny.runs(model)
    for parts, site, cell in (("heads", mp.head(1, 2), {"layer": 1, "head": 2}), ("mlps", mp.mlp_out(0), {"layer": 0})):
        nudged = [base.edit(mp.Edit(site, lambda x, y, s=s: torch.lerp(x, y, s), donor)) for s in (step, -step)]
        up, down = (run.measure(mp.logit_diff()).values.values for run in nudged)
        found = mp.attribute_heads(model, tiny.pairs(), method="patching", parts=parts)
        estimate = (found.values.sel(cell) - found.base).values
        assert estimate == pytest.approx((up - down) / (2 * step), rel=0.03, abs=3e-4)
        assert np.abs(estimate).max() > 1e-3 and "estimates" in found.provenance["note"]


def test_attention_is_the_patterns_weight_on_a_span(tiny_model):
    model = tiny_model("gemma3")
    example = tiny.runs(model)[1].examples[1]
    pattern = model.run_with_cache(torch.tensor([example.tokens]))[1]["blocks.1.attn.hook_pattern"][0]
    found = mp.attribute_heads(model, tiny.pairs(), method="attention", within="donor", between=(-2, "source"))
    expected = pattern[:, -2, example.spans["source"][0]].detach().numpy()
    assert found.values.sel(layer=1, example="2").values == pytest.approx(expected, abs=1e-5)


def test_longer_answers_are_attributed_where_they_part(tiny_model):
    model = tiny_model("llama")
    later = {name: [" the" + answer for answer in answers] for name, answers in tiny.ANSWERS.items()}
    moved = tiny.pairs(base=[x + " the" for x in tiny.BASES], donor=[x + " the" for x in tiny.DONORS])
    assert np.allclose(*(mp.attribute_heads(model, pairs).effect for pairs in (tiny.pairs(**later), moved)))
    with pytest.warns(mp.MechplanWarning, match="row 1: an answer goes on"):
        mp.attribute_heads(model, tiny.pairs(base_answer=[" Mary and", " James", " Dan"]))


@pytest.mark.filterwarnings("ignore:Using the plain executor")
@pytest.mark.parametrize("method", [mp.attribute_heads, mp.score_edges])
def test_a_model_whose_parts_do_not_add_up_is_refused(tiny_folder, method):
    model = mp.load(tiny_folder("llama"), device="cpu")
    model.hook_dict["blocks.1.hook_attn_out"].add_hook(lambda x, hook: x / 2)
    with pytest.raises(mp.InputError, match="can't be split"):
        method(model, tiny.pairs())


def test_attribution_saves_and_refuses_another_runs_folder(tiny_model, tmp_path):
    first = mp.attribute_heads(tiny_model("llama"), tiny.pairs(), out=tmp_path)
    assert mp.Result.load(tmp_path).effect.equals(first.effect)
    with pytest.raises(mp.InputError, match="different run"):
        mp.attribute_heads(tiny_model("llama"), tiny.pairs(), method="patching", out=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dla"}, "method is one of"),
        ({"method": "patching", "within": "base"}, "no use for within"),
        ({"method": "patching", "steps": 0}, "1 or more"),
        ({"method": "attention", "between": "target"}, "two positions"),
        ({"method": "attention", "between": ("target", "verb")}, 'no span "verb"'),
        ({"metric": mp.log_prob()}, "difference of two logits"),
    ],
)
def test_bad_options_are_refused(tiny_model, options, message):
    with pytest.raises(mp.InputError, match=message):
        mp.attribute_heads(tiny_model("llama"), tiny.pairs(), **options)


@pytest.mark.slow
def test_gpt2_gives_the_reference_attribution_on_folded_weights(gpt2, data):
    folded = hooked.gpt2() if hooked.AVAILABLE else copy.deepcopy(gpt2)
    if not hooked.AVAILABLE:
        folded.enable_compatibility_mode(disable_warnings=True)
    pairs, metric = mp.Pairs.read(data("ioi-8.jsonl")), mp.logit_diff("base_answer", "donor_answer")
    expected = {(9, 9): 2.986, (10, 7): -1.899, (9, 6): 1.385, (11, 10): -0.970, (10, 0): 0.561}
    logits = mp.attribute_heads(folded, pairs, within="base", metric=metric).effect.values
    assert {head: logits[head] for head in expected} == pytest.approx(expected, abs=0.01)
    attention = mp.attribute_heads(gpt2, pairs, method="attention").effect.values
    assert [attention[8, 6], attention[7, 9]] == pytest.approx([0.85, 0.48], abs=0.01)
