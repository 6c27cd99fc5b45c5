import hooked
import numpy as np
import pytest
import tiny
import torch
from edge_oracle import near_pairs

import mechplan as mp

Z, MLP = "blocks.{}.attn.hook_z", "blocks.{}.hook_mlp_out"


def by_hand(model, pair, senders, receivers, direct=False):
    """Both stages in TransformerLens's own hooks. An end is a list of (hook name, index); None is the logits."""
    base, donor = (mp.Run(model, side).examples[pair] for side in (near_pairs().base, near_pairs().donor))
    tokens, layers = torch.tensor([base.tokens]), range(model.cfg.n_layers)
    (answer,), (other,) = base.answers("donor_answer")[0], base.answers("base_answer")[0]

    def recorded(tokens, names, hooks=()):
        seen = {}
        notes = [(name, lambda x, hook, name=name: seen.update({name: x.clone()})) for name in names]
        return seen, model.run_with_hooks(tokens, fwd_hooks=[*hooks, *notes])[0, -1]

    def putting(seen, ends):
        def put(x, name, index):
            x = x.clone()
            x[0][index] = seen[name][0][index]
            return x

        return [(name, lambda x, hook, name=name, index=index: put(x, name, index)) for name, index in ends]

    mixers = [Z.format(i) if Z.format(i) in model.hook_dict else f"blocks.{i}.linear_attn.hook_out" for i in layers]
    held = mixers + [MLP.format(i) for i in layers] * direct
    with torch.no_grad():
        ours, theirs = recorded(tokens, held)[0], recorded(torch.tensor([donor.tokens]), dict(senders))[0]
        hooks = putting(ours, [(name, ...) for name in held]) + putting(theirs, senders)
        received, logits = recorded(tokens, dict(receivers or ()), hooks)
        if receivers:
            logits = recorded(tokens, (), putting(received, receivers))[1]
    return float(logits[answer] - logits[other])


def agrees(model, result, senders, receivers, direct=False, **cell):
    found = result.values.sel(cell).values
    assert found == pytest.approx([by_hand(model, i, senders, receivers, direct) for i in range(3)], abs=1e-4)
    assert np.abs(found - result.base.values).max() > 1e-3
    assert result.provenance["executor"] == "fast"


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *hooked.FAMILIES])
def test_paths_equal_plain_hooks(tiny_model, family, direct):
    model, (low, high) = tiny_model(family), (1, 3) if family == "qwen3.5" else (0, 2)
    sender = [(Z.format(low), np.s_[:, 1])]
    to_logits = mp.patch_paths(model, near_pairs(), receivers=mp.logits(), direct=direct, layers=[low])
    agrees(model, to_logits, sender, None, direct, layer=low, head=1)
    receivers = [mp.query(high, [0, 3]), mp.key(high, 1), mp.value(high, 0)]
    indices = {"q": np.s_[:, [0, 3]], "k": np.s_[:, 1], "v": np.s_[:, 0]}
    if family == "qwen3.5":  # whose hook_q interleaves queries with gates
        with pytest.raises(mp.InputError, match="not cut into heads"):
            mp.patch_paths(model, near_pairs(), receivers=receivers)
        del receivers[0], indices["q"]
    named = [(f"blocks.{high}.attn.hook_{letter}", index) for letter, index in indices.items()]
    inward = mp.patch_paths(model, near_pairs(), senders=mp.head(low, 1), receivers=receivers, direct=direct)
    agrees(model, inward, sender, named, direct)


def test_sets_positions_and_swept_receivers_on_gemma(tiny_model):
    model, pairs = tiny_model("gemma3"), near_pairs()
    senders = [mp.head(0, [0, 2]), mp.mlp_out(0), mp.head(1, 3)]
    named = [(Z.format(0), np.s_[-1, [0, 2]]), (MLP.format(0), -1), (Z.format(1), np.s_[-1, 3])]
    mlps = mp.patch_paths(model, pairs, senders=senders, receivers=mp.mlp_in, position="target")
    agrees(model, mlps, named, [("blocks.2.mlp.hook_in", -1)], layer=2)
    values = mp.patch_paths(model, pairs, senders=mp.resid(1, slice(-4, -1)), receivers=mp.value)
    assert values.effect.dims == ("layer", "group") and not values.effect.sel(layer=0).any()
    source = [("blocks.1.hook_resid_pre", np.s_[-4:-1])]
    agrees(model, values, source, [("blocks.2.attn.hook_v", np.s_[:, 1])], layer=2, group=1)
    both = mp.patch_paths(model, pairs, senders=mp.mlp_out, receivers=mp.query)
    assert both.effect.dims == ("layer", "receiver_layer", "receiver_head")
    agrees(
        model,
        both,
        [(MLP.format(1), ...)],
        [("blocks.2.attn.hook_q", np.s_[:, 0])],
        layer=1,
        receiver_layer=2,
        receiver_head=0,
    )


def test_a_layer_without_heads_is_not_measured(tiny_model):
    effect = mp.patch_paths(tiny_model("qwen3.5"), near_pairs(), receivers=mp.logits()).effect
    assert effect.isnull().all("head").values.tolist() == [True, False, True, False]


def test_paths_that_cannot_carry_anything_warn(tiny_model):
    model = tiny_model("llama")
    with pytest.warns(mp.MechplanWarning, match="share no position"):
        assert abs(mp.patch_paths(model, near_pairs(), receivers=mp.logits(), position="source").effect).max() < 1e-4
    longer = {name: [" the" + answer for answer in answers] for name, answers in tiny.ANSWERS.items()}
    with pytest.warns(mp.MechplanWarning, match="row 1: the answers begin with the same token"):
        mp.patch_paths(model, near_pairs(**longer), receivers=mp.logits(), layers=[2])


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ({"receivers": mp.head(1, 0)}, "hook_z' as a receiver"),
        ({"receivers": []}, "as a receiver"),
        ({"receivers": "logits"}, "as a receiver"),
        ({"receivers": [mp.logits(), mp.query(1, 0)]}, "alone"),
        ({"receivers": mp.logits(), "senders": mp.query}, "'query' as a sender"),
        ({"receivers": mp.key(1, 2)}, "2 key/value groups"),
        ({"receivers": mp.query(7, 0)}, "no layer 7"),
    ],
)
def test_bad_ends_are_refused(tiny_model, ends, message):
    with pytest.raises(mp.InputError, match=message):
        mp.patch_paths(tiny_model("llama"), near_pairs(), **ends)


@pytest.mark.slow
def test_gpt2_gives_the_reference_paths(gpt2, data):
    pairs = mp.Pairs.read(data("ioi-8.jsonl"))
    movers = [mp.query(9, 9), mp.query(9, 6), mp.query(10, 0)]
    for receivers, expected in (
        (mp.logits(), {(9, 9): 0.922, (10, 7): -0.541, (9, 6): 0.401, (11, 10): -0.278, (10, 0): 0.168}),
        (movers, {(8, 6): 0.175, (8, 10): 0.104, (7, 9): 0.070, (9, 6): -0.048, (7, 3): 0.038}),
    ):
        effect = mp.patch_paths(gpt2, pairs, receivers=receivers, position="target", layers=range(7, 12)).effect
        found = {(layer, head): float(effect.sel(layer=layer, head=head)) for layer, head in expected}
        assert found == pytest.approx(expected, abs=0.003)


@pytest.mark.slow
@pytest.mark.skipif(hooked.AVAILABLE, reason="TransformerLens 3's direct path is an approximation")
def test_the_direct_edge_is_transformerlens_own_on_gpt2(gpt2, data):
    from transformer_lens.patching import get_act_patch_direct_path

    pairs = mp.Pairs.read(data("ioi-8.jsonl"))[:1]
    base, donor = mp.Run(gpt2, pairs.base), mp.Run(gpt2, pairs.donor)
    john, mary = (base.examples[0].answers(name)[0][0] for name in ("donor_answer", "base_answer"))
    with torch.no_grad():
        caches = [gpt2.run_with_cache(run.tokens)[1] for run in (donor, base)]
        theirs = get_act_patch_direct_path(
            gpt2, base.tokens, *caches, lambda x: x[0, -1, john] - x[0, -1, mary], 8, 6, verbose=False
        )
    ours = mp.patch_paths(gpt2, pairs, senders=mp.head(8, 6), receivers=mp.query, direct=True)
    assert ours.values.values[9:, :, 0] == pytest.approx(theirs[9:].numpy(), abs=1e-4)
    assert ours.effect.sel(layer=9, head=9) > 0.02
