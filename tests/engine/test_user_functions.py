"""What a user's function is given, and what it may do with it."""

import numpy as np
import pytest
import tiny
import torch

import mechplan as mp
from mechplan.engine import ledger
from mechplan.engine.executors import fast, plain
from mechplan.engine.planning import budget

VECTORS = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
LAST = mp.resid(2, -1)


@pytest.fixture(params=["fast", "plain"])
def run_with(request, tiny_model):
    runtime = mp.Runtime(request.param)
    return lambda **columns: mp.Run(tiny_model("gpt2"), mp.Prompts(tiny.BASES, columns=columns), runtime=runtime)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_column_of_tensors_comes_as_copies_in_float32(dtype, run_with):
    mine = VECTORS.to(dtype, copy=True)
    run = run_with(vector=list(mine))
    metric = mp.Metric(lambda x, vector: vector.sub_(x[-1]) @ x[-1], LAST, mp.column("vector"))
    states = run[LAST][:, 0]
    np.testing.assert_allclose(run.measure(metric).values, ((mine.float() - states) * states).sum(1), rtol=1e-4)
    assert mine.equal(VECTORS.to(dtype))


def test_a_function_may_return_its_own_buffer(run_with):
    run = run_with()
    number, state = torch.zeros(()), torch.zeros(1, 32)
    metric = mp.Metric(lambda x: torch.dot(x[-1], VECTORS[0], out=number), LAST)
    edited = run.edit(mp.Edit(LAST, lambda x: torch.add(x, VECTORS[1], out=state)))
    np.testing.assert_allclose(edited.measure(metric).values, (run[LAST][:, 0] + VECTORS[1]) @ VECTORS[0], rtol=1e-4)


def test_a_slice_is_a_whole_tensor_of_its_own(run_with):
    run = run_with()
    last_row = mp.pattern(1, pos=-1)
    averaged = run.edit(mp.Edit(last_row, lambda x, y: (x.view(-1) + y.view(-1)).view(x.shape) / 2, run))
    np.testing.assert_allclose(averaged.measure(mp.Metric(lambda x: x.view(-1).sum(), last_row)).values, 4, rtol=1e-5)
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in run.read(mp.logits()))


def test_one_cells_constant_does_not_round_anothers(run_with):
    values = [VECTORS[0].bfloat16(), 1001]
    result = run_with().sweep(lambda i: mp.patch(LAST, values[i]), {"i": [0, 1]}, mp.Metric(torch.mean, LAST))
    assert (result.values[1] == 1001).all()


@pytest.mark.parametrize("axis", [0, -1])
def test_a_batched_function_that_mixes_examples_is_refused(axis, tiny_model):
    run = mp.Run(tiny_model("gpt2"), tiny.BASES)
    edit = mp.Edit(LAST, lambda x, scale: x - scale * x.mean(axis, keepdim=True), VECTORS[0], batched=True)
    metric = mp.Metric(lambda x: x[:, -1].softmax(axis)[:, 5], LAST, batched=True)
    for call in (lambda: run.edit(edit)[mp.logits()], lambda: run.measure(metric).values.values):
        if axis == 0:
            with pytest.raises(mp.InputError, match="treat each row apart"):
                call()
        else:
            assert len(call()) == len(run)


def note_calls(monkeypatch, log, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: log.append(name) or original(*given))


@pytest.mark.filterwarnings("ignore::mechplan.MechplanWarning")
@pytest.mark.parametrize("kind", ["paths", "raw hooks"])
def test_cells_finish_all_along_a_sweep_of_several_stages(kind, tiny_model, monkeypatch):
    model, pairs = tiny_model("llama"), tiny.ragged_pairs(16)

    def sweep():
        if kind == "paths":
            return mp.patch_paths(model, pairs, receivers=mp.logits())
        hook = "blocks.1.hook_resid_pre"
        return mp.Run(model, pairs.base).sweep(lambda s: (hook, lambda x, hook: x * s), {"s": range(8)}, mp.log_prob())

    expected = sweep().values
    monkeypatch.setattr(budget, "CPU_WORK", 1e5)
    log = []
    for owner, name in [(fast.Runner, "run"), (plain.Passes, "run"), (ledger.Ledger, "record")]:
        note_calls(monkeypatch, log, owner, name)
    np.testing.assert_allclose(sweep().values, expected, atol=1e-4)
    stretches = [stretch.count("run") for stretch in " ".join(log).split("record")]
    assert max(stretches) < sum(stretches) / 4


def test_a_sweeps_axes_go_to_the_arguments_of_their_names(run_with):
    def zeroed(layer, head):
        return mp.patch(mp.head(layer, head), 0)

    run, norm = run_with(), mp.Metric(lambda x: x.norm(), LAST)
    result = run.sweep(zeroed, {"head": [0, 1], "layer": [0, 1]}, norm)
    ours, crossed = (run.edit(zeroed(*cell)).measure(norm).values for cell in [(0, 1), (1, 0)])
    np.testing.assert_allclose(result.values.sel(layer=0, head=1), ours, rtol=1e-5)
    assert not np.allclose(ours, crossed, rtol=1e-4)
    with pytest.warns(mp.MechplanWarning, match='argument "head" .* gets the axis "layer"'):
        run.sweep(lambda one, head: zeroed(one, head), {"head": [0], "layer": [1]}, norm)


def test_a_hook_given_as_an_edits_function_is_told_where_it_goes(run_with):
    with pytest.raises(mp.InputError, match=r"takes \(x, hook\).*run.edit\(\(name, hook_fn\)\)"):
        run_with().edit(mp.Edit(mp.resid(0), lambda x, hook: x))[LAST]
