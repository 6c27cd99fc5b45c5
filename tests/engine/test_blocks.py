"""Blocks of examples: `batched=True`, and the built-in edits that share one write."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechplan as mp
from mechplan.engine import progress
from mechplan.engine.executors import fast
from mechplan.engine.executors.sampling import choose

EXECUTORS = ["fast", "plain"]


def ragged_runs(model, count=9, executor="fast", **runtime):
    """Pairs of three lengths that differ in two places, with answers of one to three tokens."""
    random = np.random.default_rng(0)
    bases, donors = [], []
    for index in range(count):
        tokens = [1, 7, 7, 7, 7, *random.integers(2, 200, 4 + 2 * (index % 3)).tolist()]
        bases.append(tokens)
        donors.append([token + (place in (5 + index % 2, 7)) for place, token in enumerate(tokens)])
    answers = [[[random.integers(2, 200, 1 + (i * side) % 3).tolist()] for i in range(count)] for side in (1, 2)]
    pairs = mp.Pairs(bases, donors, *answers, columns={"number": list(range(count))})
    base = mp.Run(model, pairs.base, runtime=mp.Runtime(executor, **runtime))
    return base, base.on(pairs.donor)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_batched_edit_gives_what_the_same_edit_gives_for_each_example(executor, tiny_model):
    base, donor = ragged_runs(tiny_model("gemma3"), executor=executor)
    own = list(torch.randn(9, 32, generator=torch.Generator().manual_seed(0)))
    shapes = []

    def mix(x, theirs, vector, shared):
        shapes.append((x.shape, theirs.shape, vector.shape, shared.shape))
        return (x - x.mean(-2, keepdim=True) + theirs) * shared + vector

    def logits(batched):
        shapes.clear()
        edit = mp.Edit(mp.resid(1, slice(2, None)), mix, donor, own, torch.linspace(0, 1, 32), batched=batched)
        return base.edit(edit)[mp.logits()]

    expected = logits(False)
    del shapes[:2]  # a new function is tried twice, to see that it is pure
    assert sorted(shapes) == [((n, 32), (n, 32), (32,), (32,)) for n in (7, 9, 11) for _ in range(3)]
    assert_close(logits(True), expected, atol=1e-5, rtol=0)
    size = 3 if executor == "fast" else 1
    assert set(shapes) == {((size, n, 32), (size, n, 32), (size, 1, 32), (32,)) for n in (7, 9, 11)}
    assert not torch.allclose(expected, base[mp.logits()], atol=1e-2)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_batched_metric_gives_what_the_same_metric_gives_for_each_example(executor, tiny_model):
    base, donor = ragged_runs(tiny_model("llama"), executor=executor)
    reads = mp.resid(2), mp.answers("base_answer", "donor_answer"), mp.column("number"), donor.at(mp.logits())
    calls = []

    def score(state, answers, number, theirs):
        calls.append(state.shape)
        return state.mean((-2, -1)) + answers[..., 1] + torch.tensor(number) + theirs[..., 0, 5]

    def sweep(batched):
        calls.clear()
        metric = mp.Metric(score, *reads, batched=batched)
        return base.sweep(lambda one: mp.patch(mp.head(1, one), donor), {"head": range(4)}, metric).values

    expected = sweep(False)
    assert len(calls) == 5 * 9 and {len(shape) for shape in calls} == {2}
    np.testing.assert_allclose(sweep(True), expected, atol=1e-5)
    del calls[:2]  # the trial that it treats rows apart
    assert len(calls) <= 9 and sum(shape[0] for shape in calls) == 5 * 9
    assert expected.std("head").min() > 1e-4


def test_a_batched_metric_of_text_may_score_each_sample(tiny_model):
    base, _ = tiny.runs(tiny_model("llama"))
    sampling = mp.Sampling(5, samples=3, temperature=1.0)
    metric = mp.Metric(lambda block: [[len(text) for text in texts] for texts in block], sampling, batched=True)
    expected = [np.mean([len(text) for text in texts]) for texts in base.generate(sampling)]
    np.testing.assert_allclose(base.measure(metric).values, expected)


def test_a_batched_function_that_returns_the_wrong_shape_is_refused(tiny_model):
    base, _ = ragged_runs(tiny_model("llama"))
    with pytest.raises(mp.InputError, match=r"one finite number for each of the block's \d+ examples"):
        base.measure(mp.Metric(lambda x: x.norm(), mp.resid(1, -1), batched=True))
    with pytest.raises(mp.InputError, match=r"a block of shape \(\d+, 1, 32\) and returned \(1, 32\)"):
        base.edit(mp.Edit(mp.resid(1, -1), lambda x: x[0], batched=True))[mp.logits()]


def test_batched_is_part_of_a_runs_identity_and_survives_a_subset(tiny_model, tmp_path):
    base, _ = ragged_runs(tiny_model("llama"))

    def run(batched):
        return base.edit(mp.Edit(mp.resid(1, slice(-2, None)), torch.flipud, batched=batched))

    run(False).measure(mp.logit_diff(), out=tmp_path)
    with pytest.raises(mp.InputError, match="different run"):
        run(True).measure(mp.logit_diff(), out=tmp_path)
    assert_close(run(True).subset([4])[mp.logits()], base.subset([4])[mp.logits()], atol=1e-5, rtol=0)
    assert not torch.allclose(run(False).subset([4])[mp.logits()], base.subset([4])[mp.logits()], atol=1e-3)


SITES = [mp.resid, mp.mlp_out, mp.head, mp.key, mp.pattern]
POSITIONS = [None, "source", -1, 6, slice(3, 8), mp.span("source").onward(), mp.span("source")[1].if_present()]
STEP = st.tuples(
    st.sampled_from(SITES),
    st.integers(0, 2),
    st.sampled_from([None, [1], [1, 0]]),
    st.sampled_from(POSITIONS),
    st.integers(0, 8),
)


def edit_of(step, base, donor, earlier):
    kind, layer, heads, pos, how = step
    site = kind(layer, pos=pos) if kind in SITES[:2] else kind(layer, heads, pos)
    if how < 4:
        return mp.patch(site, [donor, earlier, 0.1, base][how])
    if how == 4:
        return mp.steer(site, [torch.tensor(0.02 * index) for index in range(len(base))], 0.5)
    if how == 5:
        return mp.steer(site, donor, -0.5)
    if how == 6 and pos != POSITIONS[-1]:
        return mp.patch(site, [0.5 * own for own in donor.read(site)])
    return mp.Edit(site, lambda x, theirs: x.flip(-1) * 0.5 + theirs * 0.1, earlier, batched=how == 7)


@pytest.mark.parametrize("family", ["gemma2", "neox"])
@pytest.mark.filterwarnings("ignore::mechplan.MechplanWarning")
def test_any_sweep_agrees_between_the_executors_at_any_budget(family, tiny_model):
    def total(state, answers):
        return state.square().mean() + answers.sum()

    @given(st.lists(st.lists(STEP, min_size=1, max_size=3), min_size=1, max_size=4), STEP, st.sampled_from([1, 3e-4]))
    def check(cells, read, memory_gb):
        def values(**runtime):
            base, donor = ragged_runs(tiny_model(family), 4, **runtime)
            runs = [base]
            for steps in cells:  # each cell may read from the one before
                runs.append(base.edit(edit_of(step, base, donor, runs[-1]) for step in steps))
            metric = mp.Metric(total, edit_of((*read[:4], 0), base, donor, base).site, mp.answers("donor_answer"))
            return base.sweep(runs.__getitem__, {"cell": range(len(runs))}, metric).values

        np.testing.assert_allclose(values(memory_gb=memory_gb), values(executor="plain"), atol=1e-4, rtol=1e-4)

    check()


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5"])
def test_sampled_sweeps_of_open_edits_agree_between_the_executors(family, tiny_model):
    def texts(executor):
        base, donor = ragged_runs(tiny_model(family), 4, executor)
        onward, seen = mp.span("target").onward(), {}
        cells = [
            mp.patch(mp.resid(2, "source"), donor),
            mp.steer(mp.resid(1, onward), list(torch.eye(32)[:4] * 9)),
            mp.patch(mp.head(1, [0, 3]), 0),
            mp.Edit(mp.resid(2, onward), lambda x: x.flip(-1)),
            mp.Edit(mp.pattern(1, pos=onward), lambda x: x.flip(-1), batched=True),
        ]
        metric = mp.Metric(
            lambda own: seen.setdefault(tuple(x.tokens for x in own), sum(sum(x.tokens) for x in own)),
            mp.Sampling(6, samples=3, temperature=0.5, top_p=0.8),
        )
        return base.sweep(cells.__getitem__, {"cell": range(len(cells))}, metric)

    found = texts("fast")
    assert found.values.equals(texts("plain").values)
    assert (found.values != found.base).any("example").all()


def token_by_token(scores, sampling, random):
    """One row at a time, on the host: the way that saved samples were drawn."""
    weights = (scores / sampling.temperature).softmax(-1).numpy().copy()
    if sampling.top_k:
        weights[weights < np.sort(weights)[-sampling.top_k]] = 0
    if sampling.top_p:
        ordered = np.sort(weights)[::-1]
        weights[weights < ordered[ordered.cumsum(dtype=float) - ordered < sampling.top_p * ordered.sum()][-1]] = 0
    side = int(np.ceil(np.sqrt(len(weights))))
    blocks = np.pad(weights, (0, side * side - len(weights))).reshape(side, side)
    block = (blocks.sum(1) / random.exponential(size=side)).argmax()
    return block * side + (blocks[block] / random.exponential(size=side)).argmax()


@pytest.mark.parametrize("options", [{}, {"top_k": 40}, {"top_p": 0.9}, {"top_k": 100, "top_p": 0.5}])
def test_a_batch_draws_the_tokens_that_one_row_at_a_time_draws(options):
    scores, sampling = (
        torch.randn(50, 5000, generator=torch.Generator().manual_seed(0)),
        mp.Sampling(1, 1, 0.7, **options),
    )
    rows = np.arange(200) % 50
    expected = [token_by_token(scores[row], sampling, np.random.default_rng(seed)) for seed, row in enumerate(rows)]
    assert choose(scores, rows, sampling, list(map(np.random.default_rng, range(200)))).tolist() == expected
    assert len(set(expected)) > 150


def test_known_zeros_of_a_long_prompt_add_no_work(tiny_model, monkeypatch):
    model, tokens, calls, run = tiny_model("llama"), [], [], fast.Runner.run
    mp.Run(model, [[1, 2]])[mp.logits()]
    monkeypatch.setattr(fast.Runner, "run", lambda own, rows: tokens.append(rows.widths.sum()) or run(own, rows))
    metric = mp.Metric(lambda x: calls.append(1) or x[0] - x[1], mp.answers("base_answer", "donor_answer"))

    def work(length):
        tokens.clear()
        calls.clear()
        base = [2 + place % 200 for place in range(length)]
        result = mp.patch_residual(model, mp.Pairs([base], [[*base[:-3], 1, *base[-2:]]], [5], [6]), metric=metric)
        assert (result.effect[:, :-3] == 0).all() and (result.effect[:, -3] != 0).all()
        return sum(tokens), len(calls)

    with pytest.warns(mp.MechplanWarning):
        (short, few), (long, many) = work(600), work(1200)
    assert long - short == 3 * 600  # to weigh the answers' readings, to check the contrast, and for the sweep
    assert few == many <= 2 + 1 + 3 * 3


@pytest.mark.parametrize("executor", EXECUTORS)
def test_progress_moves_with_each_pass_of_one_piece(executor, tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)
    mp.patch_heads(tiny_model("llama"), tiny.pairs(), runtime=mp.Runtime(executor, memory_gb=1e-3))
    frames = [frame for frame in capsys.readouterr().err.split("\r") if frame.startswith("Patching")]
    shares = [int(frame.split("%")[0].split()[-1]) for frame in frames]
    assert shares == sorted(shares) and len(set(shares)) >= 4 and shares[-1] == 100
    assert frames[-1].endswith("00:00 left")
