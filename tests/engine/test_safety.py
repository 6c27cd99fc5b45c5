"""The model is left as it was found, and nothing unsafe passes for a result."""

import numpy as np
import pytest
import tiny
import torch
from transformer_lens.hook_points import HookPoint

import mechplan as mp
from mechplan.engine.session import Session


@pytest.fixture
def model(tiny_folder):
    return mp.load(tiny_folder("gpt2"), device="cpu")


def condition(model):
    modules = [*model.modules(), *model.original_model.modules()]
    hooks = {name: list(point.fwd_hooks) for name, point in model.hook_dict.items()}
    return hooks, [(m.training, list(m._forward_hooks.items()), vars(m).get("forward")) for m in modules]


def double(x, hook):
    return x * 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("with_hook", [False, True])
@pytest.mark.filterwarnings("ignore:Using the plain")
def test_an_exception_leaves_the_model_as_it_was(model, error, with_hook):
    def fail(x):
        raise error

    if with_hook:
        model.add_hook("blocks.1.hook_resid_pre", double)
    model.train()
    model(torch.tensor([[1, 2]]))  # whatever an ordinary call sets up is not ours
    before, (base, _) = condition(model), tiny.runs(model)
    with pytest.raises(error):
        base.sweep(lambda layer: mp.Edit(mp.resid(layer, -2), fail), {"layer": [1, 2]}, mp.logit_diff())
    assert condition(model) == before


def test_training_mode_adds_no_dropout(model):
    base, _ = tiny.runs(model)
    expected = base[mp.logits()]
    model.train()
    assert not torch.equal(model(base.tokens), model(base.tokens))
    torch.testing.assert_close(base[mp.logits()], expected)
    assert model.training


def test_a_users_attached_hooks_apply_and_are_reported_once(model):
    base, _ = tiny.runs(model)
    expected = base.edit(mp.Edit(mp.resid(1, 4), lambda x: x * 0)).measure(mp.logit_diff())

    def clear(x, hook):
        x[:, 4] = 0
        return x

    model.add_hook("blocks.1.hook_resid_pre", clear)
    with pytest.warns(mp.MechplanWarning, match="plain executor") as said:
        found, _ = base.measure(mp.logit_diff()), base.measure(mp.logit_diff())
    assert len(said) == 1 and found.provenance["executor"] == "plain"
    np.testing.assert_allclose(found.values, expected.values, atol=1e-5)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_pytorch_hook_that_edits_forces_the_plain_executor(model, in_place):
    def push(_, args, output):
        changed = output if in_place else output.clone()
        changed[:, 9:] *= 3
        return None if in_place else changed

    unhooked = mp.patch_heads(model, tiny.pairs())
    model.blocks[0].mlp.register_forward_hook(push)
    with pytest.warns(mp.MechplanWarning, match="PyTorch hook"):
        found = mp.patch_heads(model, tiny.pairs())
    assert found.provenance["executor"] == "plain" and abs(found.values - unhooked.values).max() > 1e-3
    np.testing.assert_allclose(found.values, mp.patch_heads(model, tiny.pairs(), runtime=mp.Runtime("plain")).values)


def test_a_failed_self_check_falls_back(model, monkeypatch, tiny_model):
    expected, unembed = mp.patch_heads(tiny_model("gpt2"), tiny.pairs()), Session.unembed
    monkeypatch.setattr(Session, "unembed", lambda *args: unembed(*args) * 1.01)
    with pytest.warns(mp.MechplanWarning, match="self-check"):
        found = mp.patch_heads(model, tiny.pairs())
    assert found.provenance["executor"] == "plain"
    np.testing.assert_allclose(found.values, expected.values, atol=1e-4)


def test_a_hook_that_never_fires_is_an_error_until_its_flag_is_on(model):
    base, donor = tiny.runs(model)
    run = base.edit(mp.patch(mp.Site("attn.hook_result", 1, heads=2), donor))
    with pytest.raises(mp.InputError, match="never fires"):
        run[mp.logits()]
    with pytest.raises(mp.InputError, match="never fires"):
        base.edit(("blocks.1.attn.hook_result", double))
    model.set_use_attn_result(True)
    torch.testing.assert_close(
        run[mp.logits()], base.edit(mp.patch(mp.head(1, 2), donor))[mp.logits()], atol=1e-4, rtol=0
    )


def test_a_users_own_hook_point_is_a_site(model):
    block, point = model.blocks[1].mlp, HookPoint()
    inner = block.original_component
    inner.own, forward = point, inner.forward
    inner.forward = lambda x: point(forward(x))
    model._hook_registry["blocks.1.mlp.hook_own"] = point
    base, donor = tiny.runs(model)
    own, known = (base.edit(mp.patch(site, donor)) for site in (mp.Site("mlp.hook_own", 1), mp.mlp_out(1)))
    torch.testing.assert_close(own[mp.logits()], known[mp.logits()])
    assert not torch.allclose(own[mp.logits()], base[mp.logits()], atol=1e-3)


@pytest.mark.parametrize(
    ("family", "site", "message"),
    [
        ("llama", mp.key(1, 2), "2 key/value groups"),
        ("llama", mp.head(1, 4), "4 heads"),
        ("llama", mp.resid(3), "layers 0 to 2"),
        ("llama", mp.resid(1, 40), "row 1: position 40"),
        ("llama", mp.resid(1, "sauce"), 'no span "sauce"'),
        ("llama", mp.Site("hook_resid_pr", 1), "blocks.1.hook_resid_pre"),
        ("llama", mp.Site("hook_resid_pre", 1, heads=0), "no axis for heads"),
        ("qwen3.5", mp.head(0, 0), "layer 0 has no attention heads"),
    ],
)
def test_a_bad_site_is_named(family, site, message, tiny_model):
    base, donor = tiny.runs(tiny_model(family))
    with pytest.raises(mp.InputError, match=message):
        base.edit(mp.patch(site, donor))[mp.logits()]


def test_a_bad_cell_is_refused_before_any_other_runs(tiny_model):
    calls, (base, _) = [], tiny.runs(tiny_model("llama"))
    with pytest.raises(mp.InputError, match="no layer 3"):
        base.sweep(lambda i: mp.Edit(mp.resid(i), lambda x: calls.append(i) or x), {"i": range(4)}, mp.logit_diff())
    assert not calls


def test_an_overflow_names_the_layer_and_the_dtype(tiny_folder):
    model = mp.load(tiny_folder("llama"), dtype="float16")
    model.blocks[1].mlp.out.original_component.weight.data *= 6e4
    with pytest.raises(mp.InputError, match=r'row 1: .* in layer 1, in float16.*"bfloat16"'), pytest.warns(UserWarning):
        mp.patch_heads(model, tiny.pairs())


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_one_value_that_is_not_finite_is_refused(bad, tiny_model):
    base, _ = tiny.runs(tiny_model("llama"))
    site = mp.head(1, 0, -1)
    spoiled = base.edit(mp.Edit(site, lambda x: x.index_fill(-1, torch.tensor([0]), bad)))
    assert base[site].isfinite().all()
    with pytest.raises(mp.InputError, match="finite"):
        spoiled[site]


def test_half_precision_gives_float32_metrics_and_a_noise_floor(tiny_folder, tiny_model):
    model = mp.load(tiny_folder("gemma3"), dtype="bfloat16")
    half, exact = (mp.patch_residual(one, tiny.pairs()) for one in (model, tiny_model("gemma3")))
    assert half.provenance["executor"] == "fast" and tiny.runs(model)[0][mp.resid(1, -1)].dtype == torch.float32
    assert 0 <= half.provenance["noise_floor"] < 0.2 and "noise_floor" not in exact.provenance
    np.testing.assert_allclose(half.values, exact.values, atol=0.3)


def test_a_prompt_past_the_context_gives_both_lengths(tiny_model):
    with pytest.raises(mp.InputError, match="Prompt 2 has 2049 tokens.*2048"):
        mp.Run(tiny_model("gpt2"), [[1], [1] * 2049])
    with pytest.raises(mp.InputError, match="2040 tokens, with 19 more"):
        mp.Run(tiny_model("gpt2"), [[1] * 2040]).generate()


def test_a_metric_that_is_not_a_number_is_refused(tiny_model):
    base, _ = tiny.runs(tiny_model("llama"))
    for fn in (lambda x: x, lambda x: float("nan"), lambda x: None):
        with pytest.raises(mp.InputError, match="one finite number"):
            base.measure(mp.Metric(fn, mp.resid(1)))


def test_compatibility_mode_runs_fast_and_gives_the_same_effects(model):
    expected = mp.patch_heads(model, tiny.pairs())
    model.enable_compatibility_mode()
    found = mp.patch_heads(model, tiny.pairs())
    assert found.provenance["executor"] == "fast"
    np.testing.assert_allclose(found.values, expected.values, atol=1e-4)
