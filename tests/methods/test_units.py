"""Neurons, features and the lens, against PyTorch hooks and autograd on the untouched Hugging Face model."""

from types import SimpleNamespace

import hooked
import numpy as np
import pytest
import tiny
import torch
from dictionaries import autoencoder

import mechplan as mp

EXECUTORS = [mp.Runtime(executor=name) for name in ("fast", "plain")]
PROJECTIONS = {
    "gpt2": "transformer.h.1.mlp.c_proj",
    "gemma3": "model.layers.1.mlp.down_proj",
    "neox": "gpt_neox.layers.1.mlp.dense_4h_to_h",
}
STREAM = "model.layers.1"


def scored(reference, example, place, change=None):
    """The logit difference, and what went into a module, after `change` of it."""
    seen = []

    def hook(_, given):
        seen.append(given[0] if change is None else change(given[0]))
        return seen[0], *given[1:]

    with reference.get_submodule(place).register_forward_pre_hook(hook):
        logits = reference(torch.tensor([example.tokens])).logits[0, -1]
    ((up,),), ((down,),) = (example.answers(name) for name in ("donor_answer", "base_answer"))
    return logits[up] - logits[down], seen[0]


def by_pair(model):
    base, donor = mp.Run.paired(model, tiny.pairs())
    return zip(base.examples, donor.examples, strict=True)


def with_units(ours, theirs, units):
    new = ours.clone()
    new[..., units] = theirs[..., units]
    return new


def with_features(sae, x, change):
    """As the field writes it: the edited reconstruction, plus the error."""
    error = x - sae.decode(sae.encode(x))
    return sae.decode(change(sae.encode(x))) + error


def changes(result):
    return (result.values - result.base).values


@pytest.mark.parametrize("runtime", EXECUTORS, ids=["fast", "plain"])
@pytest.mark.parametrize("family", PROJECTIONS)
def test_patching_neurons_equals_hooks(family, runtime, tiny_model, tiny_folder):
    model, reference, place = tiny_model(family), tiny.reference(tiny_folder(family)), PROJECTIONS[family]
    base, donor = mp.Run.paired(model, tiny.pairs(), runtime=runtime)
    sets = [[3], [40, 7], slice(None)]
    found = base.sweep(
        lambda i: mp.patch(mp.neurons(1, None if i == 2 else sets[i]), donor), {"set": range(3)}, mp.logit_diff()
    )
    for pair, (ours, theirs) in enumerate(by_pair(model)):
        given = scored(reference, theirs, place)[1]
        wanted = [scored(reference, ours, place, lambda x: with_units(x, given, some))[0].item() for some in sets]  # noqa: B023
        np.testing.assert_allclose(found.values[:, pair], wanted, atol=1e-4)
        torch.testing.assert_close(donor.read(mp.neurons(1, [40, 7]))[pair], given[0, :, [40, 7]], atol=1e-4, rtol=0)
    assert np.abs(changes(found)).max(1).min() > 1e-3


@pytest.mark.parametrize("family", hooked.FAMILIES)
def test_a_hooked_transformers_neurons_are_its_hook_post(family, tiny_model):
    model = tiny_model(family)
    run = mp.Run(model, tiny.BASES[:1])
    if "blocks.1.mlp.hook_post" in model.hook_dict:
        wanted = model.run_with_cache(run.tokens)[1]["blocks.1.mlp.hook_post"]
        torch.testing.assert_close(run[mp.neurons(1, 5)], wanted[..., [5]], atol=1e-4, rtol=0)


@pytest.mark.parametrize("runtime", EXECUTORS, ids=["fast", "plain"])
@pytest.mark.parametrize(
    "settings", [{}, {"normalize_activations": "layer_norm"}, {"kind": "TopK", "k": 20}], ids=["relu", "normed", "topk"]
)
def test_patching_features_equals_hooks_and_keeps_the_error(settings, runtime, tiny_model, tiny_folder):
    model, reference, sae = tiny_model("llama"), tiny.reference(tiny_folder("llama")), autoencoder(**settings)
    base, donor = mp.Run.paired(model, tiny.pairs(), runtime=runtime)
    some = list(range(0, 80, 7))
    site = mp.features(mp.resid(1), sae, some)
    edits = {
        "patch": (mp.patch(site, donor), lambda own, given: with_units(own, given, some)),
        "zero": (mp.patch(site, 0), lambda own, _: with_units(own, 0 * own, some)),
        "steer": (mp.steer(site, torch.ones(12), 2), lambda own, _: with_units(own, own + 2, some)),
        "own": (mp.Edit(site, lambda x: 3 * x), lambda own, _: with_units(own, 3 * own, some)),
        "all": (mp.patch(mp.features(mp.resid(1), sae), donor), lambda _, given: given),
        "none": (mp.Edit(mp.features(mp.resid(1), sae), torch.clone), lambda own, _: own),
    }
    found = base.sweep(lambda name: edits[name][0], {"edit": list(edits)}, mp.logit_diff())
    for pair, (ours, theirs) in enumerate(by_pair(model)):
        given = sae.encode(scored(reference, theirs, STREAM)[1])
        for name, (_, change) in edits.items():
            wanted, _ = scored(reference, ours, STREAM, lambda x: with_features(sae, x, lambda own: change(own, given)))  # noqa: B023
            assert found.values.sel(edit=name)[pair].item() == pytest.approx(wanted.item(), abs=2e-4), name
    sizes = np.abs(changes(found)).max(1)
    assert sizes[:-1].min() > 1e-3 and sizes[-1] < 1e-5


@pytest.mark.parametrize("joins_heads", [False, True])
def test_features_of_heads_take_means_noise_and_a_value_for_each_example(joins_heads, tiny_model):
    run = mp.Run(tiny_model("llama"), tiny.BASES)
    sae = autoencoder(reshape_activations="hook_z" if joins_heads else "none")
    site = mp.features(mp.head(1, pos=slice(-3, None)), sae, [2, 9])
    z = run[mp.head(1, pos=slice(-3, None))]
    torch.testing.assert_close(run[site], sae.encode(z if joins_heads else z.flatten(2))[..., [2, 9]])
    values = torch.rand(3, 3, 2)
    for source, new in ((values, values), (run.mean(site, by="position"), run[site].mean(0))):
        wanted = z + ((new - run[site]) @ sae.W_dec[[2, 9]].detach()).view_as(z)
        torch.testing.assert_close(run.edit(mp.patch(site, source))[mp.head(1, pos=slice(-3, None))], wanted)
    alone, among = (run.edit(mp.noise(mp.neurons(1, which, -1), 1))[mp.neurons(1, 4, -1)] for which in (4, [9, 4]))
    assert torch.allclose(alone, among) and not torch.allclose(alone, run[mp.neurons(1, 4, -1)])


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "neox"])
def test_the_lens_is_the_final_norm_and_the_unembedding(family, tiny_model, tiny_folder):
    run, reference = mp.Run(tiny_model(family), tiny.BASES[:1]), tiny.reference(tiny_folder(family))
    inner = reference.base_model
    norm = next(getattr(inner, name) for name in ("ln_f", "norm", "final_layer_norm") if hasattr(inner, name))
    with torch.no_grad():
        wanted = reference.get_output_embeddings()(
            norm(reference(run.tokens, output_hidden_states=True).hidden_states[2])
        )
    wanted = 3 * torch.tanh(wanted / 3) if family == "gemma2" else wanted
    torch.testing.assert_close(run[mp.lens(2, None)], wanted, atol=1e-4, rtol=0)
    top = run.top_tokens(pos=[2, -1])
    assert top.tokens[2][1][0] == run.model.tokenizer.decode(wanted[0, -1].argmax())
    assert top.probabilities[-1][1][0] == pytest.approx(run[mp.logits()].softmax(-1).max().item(), abs=1e-5)


@pytest.mark.parametrize("runtime", EXECUTORS, ids=["fast", "plain"])
def test_estimates_equal_autograds(runtime, tiny_model, tiny_folder):
    model, reference, sae = tiny_model("gemma3"), tiny.reference(tiny_folder("gemma3")), autoencoder()
    by_layer = mp.attribute(model, tiny.pairs(), mp.neurons, runtime=runtime)
    features = mp.attribute(model, tiny.pairs(), mp.features(mp.resid(1), sae), runtime=runtime)
    both = mp.attribute(model, tiny.pairs(), [mp.features(mp.resid(i), sae) for i in (1, 2)], runtime=runtime)
    assert by_layer.effect.dims == ("layer", "unit") and features.effect.dims == ("unit",)
    for pair, (ours, theirs) in enumerate(by_pair(model)):
        score, own = scored(reference, ours, PROJECTIONS["gemma3"])
        wanted = (scored(reference, theirs, PROJECTIONS["gemma3"])[1] - own) * torch.autograd.grad(score, own)[0]
        np.testing.assert_allclose(changes(by_layer)[1, :, pair], wanted.detach().sum((0, 1)), atol=1e-4)
        score, own = scored(reference, ours, STREAM)
        moved = sae.encode(scored(reference, theirs, STREAM)[1]) - sae.encode(own)
        wanted = moved * (torch.autograd.grad(score, own)[0] @ sae.W_dec.T)
        np.testing.assert_allclose(changes(features)[:, pair], wanted.detach().sum((0, 1)), atol=1e-4)
    # A later dictionary's error would otherwise hide most of the way to the logits.
    np.testing.assert_allclose(changes(both)[0], changes(features), atol=1e-4)
    assert np.abs(changes(features)).max() > 0.01
    assert all(weight.grad is None and weight.requires_grad for weight in [*model.parameters(), *sae.parameters()])


def test_heads_estimates_are_those_of_attribute_heads_and_the_check_is_exact(tiny_model, tmp_path):
    model, names = tiny_model("llama"), ["John", "Mary", "Tom", "James", "Dan", "Sid"]
    texts = [f"{start} {name} gave the bag to" for start in ("When", "Then Dan and") for name in names]
    pairs = mp.Pairs(
        texts, texts[1:6] + texts[:1] + texts[7:] + texts[6:7], [" Mary", " Tom"] * 6, [" John", " Sid"] * 6
    )
    found = mp.attribute(model, pairs, mp.head, check=4, out=tmp_path)
    np.testing.assert_allclose(found.values, mp.attribute_heads(model, pairs, method="patching").values, atol=1e-4)
    held_out = np.isin(found.values.example, found.provenance["checked_pairs"])
    exact = mp.patch_heads(model, pairs[held_out]).effect
    strength = np.abs(changes(found)[..., ~held_out].mean(-1))
    for row in found.provenance["checked"]:
        assert row["exact"][0] == pytest.approx(exact[row["layer"], row["unit"]].item(), abs=1e-3)
        assert row["chosen"] == (strength[row["layer"], row["unit"]] >= np.sort(strength, axis=None)[-4])
    assert 0 < held_out.sum() < 12 and "(random)" in repr(mp.Result.load(tmp_path))
    assert (
        mp.attribute(model, pairs, mp.head, check=4, out=tmp_path).provenance["checked"] == found.provenance["checked"]
    )


def test_pairs_of_unequal_length_are_attributed_at_a_span(tiny_model, tiny_folder):
    model, reference = tiny_model("gemma3"), tiny.reference(tiny_folder("gemma3"))
    pairs = tiny.pairs(donor=[f"Then Dan sat. {text}" for text in tiny.DONORS])
    with pytest.raises(mp.InputError, match='position="target"'):
        mp.attribute_heads(model, pairs, method="patching")
    found = mp.attribute(model, pairs, mp.neurons(1, pos="target"))
    whole = mp.attribute_heads(model, pairs, method="patching", parts="all", position="target")
    base, donor = mp.Run.paired(model, pairs)
    for pair, (ours, theirs) in enumerate(zip(base.examples, donor.examples, strict=True)):
        score, own = scored(reference, ours, PROJECTIONS["gemma3"])
        given = scored(reference, theirs, PROJECTIONS["gemma3"])[1]
        wanted = (given[0, -1] - own[0, -1]) * torch.autograd.grad(score, own)[0][0, -1]
        np.testing.assert_allclose(changes(found)[:, pair], wanted.detach(), atol=1e-4)
    heads = mp.attribute(model, pairs, mp.head(2, pos="target"))
    np.testing.assert_allclose(whole.values.sel(part=[f"2.{one}" for one in range(4)]), heads.values, atol=1e-4)


def test_the_ready_made_sweeps_take_units(tiny_model):
    model, pairs = tiny_model("llama"), tiny.pairs()
    base, donor = mp.Run.paired(model, pairs)
    each = mp.patch_heads(model, pairs, site=mp.neurons, layers=[2])
    one = base.edit(mp.patch(mp.neurons(2, 5), donor)).measure(mp.logit_diff())
    np.testing.assert_allclose(each.values.sel(layer=2, unit=5), one.values, atol=1e-5)
    paths = [
        mp.patch_paths(model, pairs, senders=x, receivers=mp.logits(), direct=True) for x in (mp.neurons, mp.mlp_out)
    ]
    np.testing.assert_allclose(paths[0].values, paths[1].values, atol=1e-5)
    assert np.abs(changes(paths[0])).max() > 0.01


def test_a_saved_sweep_knows_its_dictionary(tiny_model, tmp_path):
    model, sae = tiny_model("llama"), autoencoder(normalize_activations="constant_norm_rescale")
    site = mp.features(mp.resid(1), sae)
    first = mp.attribute(model, tiny.pairs(), site, out=tmp_path)
    mp.Run(model, tiny.BASES).read(site)
    np.testing.assert_array_equal(mp.attribute(model, tiny.pairs(), site, out=tmp_path).values, first.values)
    sae.W_dec.data[5] += 1
    with pytest.raises(mp.InputError, match="not the same"):
        mp.attribute(model, tiny.pairs(), site, out=tmp_path)


def mixing():
    return SimpleNamespace(encode=lambda x: x - x.mean(0), decode=lambda x: x)


def transcoder():
    sae_lens = pytest.importorskip("sae_lens")
    return sae_lens.Transcoder(sae_lens.TranscoderConfig(d_in=32, d_sae=8, d_out=32, apply_b_dec_to_input=False))


@pytest.mark.parametrize(
    ("family", "site", "words"),
    [
        ("llama", lambda: mp.neurons(1, 48), "48 neurons, and 48 was asked for"),
        ("llama", lambda: mp.neurons(1, [2, 2]), "each once"),
        ("gpt-oss", lambda: mp.neurons(1), "mixture of experts"),
        ("llama", lambda: mp.lens(1), "read, not edited"),
        ("llama", lambda: mp.features(mp.resid(1), torch.eye(32)), "encode and decode"),
        ("llama", lambda: mp.features(mp.resid(1), autoencoder(width=16)), "site that it was trained at"),
        ("llama", lambda: mp.features(mp.resid(1), autoencoder(), 80), "80 features"),
        ("llama", lambda: mp.features(mp.pattern(1), autoencoder()), "no fixed units"),
        ("llama", lambda: mp.features(mp.resid(1), mixing()), "depend on the other tokens"),
        ("llama", lambda: mp.features(mp.mlp_in(1), transcoder()), "transcoder"),
    ],
)
def test_what_has_no_such_units_is_refused(family, site, words, tiny_model):
    with pytest.raises(mp.InputError, match=words):
        mp.attribute(tiny_model(family), tiny.pairs(), site())


def test_a_dictionary_of_another_site_gets_a_warning(tiny_model, recwarn):
    run, sae = mp.Run(tiny_model("llama"), tiny.BASES), autoencoder()
    sae.cfg.metadata.hook_name = "blocks.0.hook_resid_post"
    run.check(mp.features(mp.resid(1), sae))
    assert not [one for one in recwarn if "trained at" in str(one.message)]
    with pytest.warns(mp.MechplanWarning, match="trained at"):
        run.check(mp.features(mp.resid(2), sae))
