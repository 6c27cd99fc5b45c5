"""Between two calls with one `out=`, whatever changes the result is refused, and nothing else is."""

import importlib
import json
import logging
import shutil
import sys
from contextlib import contextmanager
from functools import partial
from random import Random

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from released import saved
from torch import nn

import mechplan as mp
from mechplan.core.store.folder import Folder
from mechplan.engine import spot_check
from mechplan.studies.memory.probes.features import Features
from mechplan.toolkit import Analysis

pytestmark = pytest.mark.filterwarnings("ignore:Using the plain", "ignore::UserWarning:peft")
PAIRS = tiny.pairs()


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.5, 1.5, 32))
        self.register_buffer("shift", torch.full((32,), 0.25), persistent=False)
        self.gain = 2.0
        self._floor = -0.5

    def forward(self, x):
        return (x * self.weight + self.shift).clamp(min=self._floor) * self.gain


def measured(model, fn=None, out=None, metric=None):
    run = mp.Run(model, PAIRS.base)
    edited = run if fn is None else run.edit(mp.Edit(mp.resid(1), fn))
    return edited.measure(metric or mp.logit_diff(), out=out).values.values


@pytest.fixture
def by_identity_alone(monkeypatch):
    monkeypatch.setattr(spot_check, "of_scores", lambda *_: None)


@contextmanager
def entry_changed(tensor, where):
    """Through `.data`, which leaves no trace in the tensor's version."""
    index = np.unravel_index(where % tensor.numel(), tensor.shape)
    before = tensor.data[index].clone()
    tensor.data[index] += 0.5
    try:
        yield
    finally:
        tensor.data[index] = before


@contextmanager
def attribute_changed(module, name):
    before = vars(module)[name]
    vars(module)[name] = before * 3
    try:
        yield
    finally:
        vars(module)[name] = before


def doubled(module, inputs, output):
    return output * 2 if isinstance(output, torch.Tensor) else None


def changes(model, gate):
    """For each kind, a way to make each change that there is of it."""
    modules = [*model.modules(), *gate.modules()]
    own = [(module, name, value) for module in modules for name, value in vars(module).items()]
    weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
    buffers = [buffer for module in modules for buffer in module._buffers.values() if buffer is not None]
    buffers = [x for x in buffers if x.is_floating_point() and x.numel() and x.isfinite().all()]
    points = [name for name in model.hook_dict if name.endswith(("hook_out", "hook_z", "hook_resid_pre"))]
    return {
        "weight": [lambda where, x=x: entry_changed(x, where) for x in weights],
        "buffer": [lambda where, x=x: entry_changed(x, where) for x in buffers],
        "attribute": [
            lambda _, module=module, name=name: attribute_changed(module, name)
            for module, name, value in own
            if isinstance(value, float) and value
        ],
        "hook": [lambda _, module=module: module.register_forward_hook(doubled) for module in modules],
        "lens hook": [lambda _, name=name: model.hooks([(name, lambda x, hook: x * 2)]) for name in points],
    }


@pytest.mark.parametrize("family", ["gpt2", "llama", "hooked-gpt2"])
def test_a_random_change_never_gets_a_stale_value(family, tiny_model, tmp_path, by_identity_alone):
    model, gate = tiny_model(family), Gate()
    first = measured(model, gate, tmp_path)
    pieces, ways = saved(tmp_path), changes(model, gate)

    @given(st.sampled_from(list(ways)), st.integers(0, 2**32))
    def change_one(kind, seed):
        random = Random(seed)
        with random.choice(ways[kind])(random.randrange(2**30)), pytest.raises(mp.InputError, match="not the same"):
            measured(model, gate, tmp_path)

    change_one()
    np.testing.assert_array_equal(measured(model, gate, tmp_path), first)
    assert saved(tmp_path) == pieces


def test_a_hook_that_the_bridge_wraps_is_still_the_users(tiny_model):
    model = tiny_model("llama")
    with model.hooks([("blocks.0.hook_resid_post", lambda x, hook: x + x.mean(1, keepdim=True))]):
        run = mp.Run(model, PAIRS.base[:1])
        assert run.session.adapter.has_user_hooks()
        torch.testing.assert_close(run[mp.logits(None)], model(run.tokens), atol=1e-4, rtol=0)


def test_two_layers_that_swap_are_refused(tiny_folder, tmp_path, by_identity_alone):
    model = mp.load(tiny_folder("llama"), device="cpu")
    first = measured(model, out=tmp_path)
    for one, other in zip(model.blocks[0].parameters(), model.blocks[1].parameters(), strict=True):
        one.data, other.data = other.data, one.data
    assert np.abs(measured(model) - first).max() > 0.01
    with pytest.raises(mp.InputError, match=r"model \[model\.layers\.0\..* more\]"):
        measured(model, out=tmp_path)


def test_an_adapters_switch_and_scale_count(tiny_folder, tmp_path, by_identity_alone):
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(tiny.reference(tiny_folder("llama")), lora)
    model = mp.load(tuned)
    first = measured(model, out=tmp_path)
    with tuned.disable_adapter(), pytest.raises(mp.InputError, match="v_proj._disable_adapters"):
        measured(model, out=tmp_path)
    np.testing.assert_array_equal(measured(model, out=tmp_path), first)
    tuned.base_model.model.model.layers[1].self_attn.v_proj.set_scale("default", 3)
    with pytest.raises(mp.InputError, match=r"layers\.1\.self_attn\.v_proj\.scaling"):
        measured(model, out=tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda gate, patch: patch.setattr(gate, "gain", 3.0), r"Gate 1\.gain"),
        (lambda gate, patch: patch.setattr(gate, "_floor", 0.0), r"Gate 1\._floor"),
        (lambda gate, patch: gate.shift.add_(1), r"Gate 1\.shift"),
        (lambda gate, patch: patch.setattr(Gate, "forward", lambda self, x: -x), "its code"),
        (lambda gate, patch: patch.setattr(Gate, "__call__", lambda self, x: -x, raising=False), r"Gate\.__call__"),
    ],
    ids=["attribute", "private", "buffer", "forward", "call"],
)
def test_a_change_to_a_users_module_is_named(change, named, tiny_model, tmp_path, monkeypatch, by_identity_alone):
    model, gate = tiny_model("llama"), Gate()
    first = measured(model, gate, tmp_path)
    np.testing.assert_array_equal(measured(model, Gate(), tmp_path), first)
    change(gate, monkeypatch)
    assert np.abs(measured(model, gate) - first).max() > 0.01
    with pytest.raises(mp.InputError, match=named):
        measured(model, gate, tmp_path)


def test_a_function_in_a_users_own_file_counts(tiny_model, tmp_path, monkeypatch, by_identity_alone):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def through(source):
        (tmp_path / "my_helpers.py").write_text(source)
        importlib.invalidate_caches()
        helpers = importlib.import_module("my_helpers")
        del sys.modules["my_helpers"]
        return measured(tiny_model("llama"), lambda x: helpers.edit(x), tmp_path / "run")

    source = "def scale():\n    return 2\ndef edit(x):\n    return x * scale()\n"
    np.testing.assert_array_equal(through(source), through(f"# A comment\nUNUSED = 1\n{source}"))
    with pytest.raises(mp.InputError, match=r"my_helpers\.scale\(\): its code"):
        through(source.replace("2", "3"))


@pytest.mark.parametrize("name", ["rotate_half", "LlamaRMSNorm.forward", "LlamaMLP.__call__"])
def test_a_patch_of_the_models_library_counts(name, tiny_model, tmp_path, monkeypatch, by_identity_alone):
    measured(tiny_model("llama"), out=tmp_path)
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{name}", lambda *given: given[-1])
    with pytest.raises(mp.InputError, match=name):
        measured(tiny_model("llama"), out=tmp_path)


SEEN = []
CALLS = {"count": 0}
SCALE = 2
LOG = logging.getLogger(__name__)


def chatty(logits):
    CALLS["count"] += 1
    top = logits[-1].max(-1).values * SCALE
    SEEN.append(float(top))
    LOG.debug("call %d of %d", CALLS["count"], len(SEEN))
    return top


def test_a_metric_that_keeps_notes_resumes(tiny_model, tmp_path, monkeypatch):
    model, metric = tiny_model("llama"), mp.Metric(chatty, mp.logits())
    first, pieces = measured(model, out=tmp_path, metric=metric), saved(tmp_path)
    measured(model, metric=metric)
    monkeypatch.setitem(globals(), "values", [1, 2])
    np.testing.assert_array_equal(measured(model, out=tmp_path, metric=metric), first)
    assert saved(tmp_path) == pieces
    monkeypatch.setitem(globals(), "SCALE", 3)
    with pytest.raises(mp.InputError, match=r"metric \[test_identity\.chatty\(\): SCALE\]"):
        measured(model, out=tmp_path, metric=metric)


def opt(folder):
    sizes = {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    words = tiny.tokenizer()
    hf.OPTForCausalLM(hf.OPTConfig(**sizes, vocab_size=len(words), init_std=0.2)).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "opt"])
def test_a_model_that_is_used_or_loaded_again_resumes(family, tiny_folder, tmp_path):
    folder = opt(tmp_path / "opt") if family == "opt" else tiny_folder(family)
    model, out = mp.load(folder, device="cpu"), tmp_path / "run"
    first, pieces = measured(model, out=out), saved(out)
    assert json.loads((out / "run.json").read_text())["scratch"] == []
    run = mp.Run(model, PAIRS.base)
    run.generate(mp.Sampling(max_tokens=2, samples=1))
    model.run_with_cache(run.tokens[:1, :5])
    model(run.tokens, return_type="loss").backward()
    moved = mp.load(shutil.copytree(folder, tmp_path / "moved"), device="cpu")
    for same in (model.train(), moved):
        np.testing.assert_array_equal(measured(same, out=out), first)
    assert saved(out) == pieces


def test_a_mean_that_differs_by_rounding_resumes_and_another_does_not(tiny_model, tmp_path):
    run = mp.Run(tiny_model("llama"), PAIRS.base)
    mean = run.mean(mp.mlp_out(1, -1))

    def ablated(vector):
        return run.edit(mp.patch(mp.mlp_out(1, -1), vector)).measure(mp.logit_diff(), out=tmp_path).values

    assert ablated(mean).equals(ablated(mean * (1 + 2e-7)))
    with pytest.raises(mp.InputError, match="edits"):
        ablated(mean * 1.001)


def sweep(model, fn, out):
    over = {"layer": range(3), "position": range(-4, 0)}
    run = mp.Run(model, PAIRS.base)
    return run.sweep(lambda *where: mp.Edit(mp.resid(*where), fn), over, mp.logit_diff(), out=out)


def gradients(model, fn, out):
    return mp.attribute_heads(
        model, PAIRS, method="patching", metric=mp.Metric(lambda x: fn(x).max(), mp.logits()), out=out
    )


@pytest.mark.parametrize("work", [sweep, gradients])
def test_what_no_digest_sees_is_caught_by_the_spot_check(work, tiny_model, tmp_path):
    setting = tmp_path / "scale.txt"

    def scaled(x):
        return x * float(setting.read_text())

    setting.write_text("2")
    first = work(tiny_model("llama"), scaled, tmp_path / "run")
    assert work(tiny_model("llama"), scaled, tmp_path / "run").values.equals(first.values)
    setting.write_text("2.1")
    with pytest.raises(mp.InputError, match="different run: .*was saved"):
        work(tiny_model("llama"), scaled, tmp_path / "run")
    assert mp.Result.load(tmp_path / "run").values.equals(first.values)


@pytest.mark.parametrize("work", [mp.patch_heads, partial(mp.attribute_heads, method="patching")])
@pytest.mark.parametrize("changed", [set(range(12)) - {5}, range(1, 11)], ids=["all but one", "the middle"])
def test_the_spot_check_catches_a_change_to_some_examples(work, changed, tiny_model, tmp_path):
    ragged, file = tiny.ragged_pairs(12), tmp_path / "weights.json"
    prompts = ([row.content for row in side.rows] for side in (ragged.base, ragged.donor))
    pairs = mp.Pairs(*prompts, columns={"row": range(12)})
    metric = mp.Metric(lambda x, row: x[-1, 289] * json.loads(file.read_text())[row], mp.logits(), mp.column("row"))
    call = partial(work, tiny_model("llama"), pairs, metric=metric, out=tmp_path / "run")
    file.write_text(json.dumps([1] * 12))
    assert call().values.equals(call().values)
    file.write_text(json.dumps([-3 if row in changed else 1 for row in range(12)]))
    with pytest.raises(mp.InputError, match="different run: .*was saved"):
        call()


def test_only_a_choice_gets_another_trial_in_float32(tiny_model):
    session = mp.Run(tiny_model("llama"), PAIRS.base).session
    item = {"text": "a", "score": np.array([1.0])}
    tipped, moved = {"text": "b", "score": np.array([2.0])}, {"text": "a", "score": np.array([2.0])}
    spot_check.of_items(session, [(item, tipped), (item, item)], Folder(), "Samples")
    for trials in ([(item, moved), (item, item)], [(item, tipped)] * 6):
        with pytest.raises(mp.InputError, match="comes out differently"):
            spot_check.of_items(session, trials, Folder(), "Samples")


def test_two_functions_within_one_analysis_have_their_own_pieces(tiny_model, tmp_path, by_identity_alone):
    model = tiny_model("llama")
    with Analysis.open("own", model, [], out=tmp_path) as work:
        for fn in (lambda x: x * 2, lambda x: -x):
            np.testing.assert_allclose(measured(model, fn, work.folder), measured(model, fn), atol=1e-5)


@pytest.mark.parametrize("work", [sweep, gradients])
@pytest.mark.parametrize("where", [-1, -9, 40])
def test_a_damaged_piece_of_the_same_length_is_computed_again(work, where, tiny_model, tmp_path):
    first = work(tiny_model("llama"), torch.tanh, tmp_path)
    (piece,) = tmp_path.glob("pieces/*")
    whole = piece.read_bytes()
    damaged = bytearray(whole)
    damaged[where] ^= 1
    piece.write_bytes(damaged)
    np.testing.assert_allclose(work(tiny_model("llama"), torch.tanh, tmp_path).values, first.values, atol=1e-5)
    assert piece.read_bytes() != damaged


NAMES = ["run.json", "summary.json", "report.html", "result.safetensors", "decisions.csv", "writer.lock", "pieces"]


@pytest.mark.parametrize("name", [*NAMES, "results/heads.safetensors"])
@pytest.mark.parametrize("text", ["mine", '{"learning_rate": 0.1}'])
def test_a_users_file_under_one_of_our_names_is_refused(name, text, tiny_model, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(mp.InputError, match=f"holds {name.partition('/')[0]} from something else"):
        measured(tiny_model("llama"), out=tmp_path)
    assert {path: path.read_text() for path in tmp_path.rglob("*") if path.is_file()} == {tmp_path / name: text}


def test_a_users_other_files_are_left_alone(tiny_model, tmp_path):
    (tmp_path / "results").mkdir()
    files = [tmp_path / "notes.txt", tmp_path / "results" / "table.csv"]
    for path in files:
        path.write_text("mine")
    measured(tiny_model("llama"), out=tmp_path)
    assert [path.read_text() for path in files] == ["mine", "mine"]


def test_the_feature_cache_follows_the_model(tiny_model, tmp_path):
    model, prompts = tiny_model("llama"), [(1, 5, 6, 7)]
    cached, uncached = Features(model, tmp_path), Features(model, False)
    first = cached.last(prompts)
    last = model.blocks[-1].mlp
    for change in (
        lambda: entry_changed(max(last.parameters(), key=torch.numel), 7),
        lambda: last.register_forward_hook(doubled),
    ):
        with change():
            assert np.abs(uncached.last(prompts) - first).max() > 1e-4
            np.testing.assert_array_equal(cached.last(prompts), uncached.last(prompts))
    for entry in tmp_path.rglob("*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:-4] + bytes(4))
    np.testing.assert_array_equal(cached.last(prompts), first)
