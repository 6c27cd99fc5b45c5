"""Batches of ragged pairs, and how their work is saved."""

import shutil

import numpy as np
import pytest
import ragged
import tiny
import torch

import mechplan as mp
from mechplan.core.store import arrays
from mechplan.engine import progress
from mechplan.engine.gradients import saving
from mechplan.engine.gradients.passes import Batch

SMALL = mp.Runtime(memory_gb=1e-5)  # a pair to a batch


def nodes(model, pairs, **options):
    return mp.attribute_heads(model, pairs, method="patching", parts="all", **options)


def test_answers_of_several_tokens_score_and_slope_as_in_the_plain_model(tiny_model, tiny_folder):
    pairs = ragged.pairs(8)
    plain = tiny.reference(tiny_folder("llama"))
    embed = plain.get_input_embeddings()
    found = nodes(tiny_model("llama"), pairs)
    for number, (base, donor) in enumerate(zip(*(x.examples for x in runs(tiny_model("llama"), pairs)), strict=True)):
        share = torch.zeros((), requires_grad=True)
        prompt = torch.lerp(embed(torch.tensor(base.tokens)), embed(torch.tensor(donor.tokens)), share)
        score = 0
        for sign, column in ((1, "donor_answer"), (-1, "base_answer")):
            answer = torch.tensor(base.answers(column)[0])
            logs = plain(inputs_embeds=torch.cat([prompt, embed(answer[:-1])])[None]).logits[0].log_softmax(-1)
            score = score + sign * logs[-len(answer) :].gather(1, answer[:, None]).sum()
        assert float(found.base[number]) == pytest.approx(score.item(), abs=1e-4)
        slope = float((found.values - found.base).sel(part="input")[number])
        assert slope == pytest.approx(torch.autograd.grad(score, share)[0].item(), abs=1e-4)


def runs(model, pairs):
    return mp.Run(model, pairs.base), mp.Run(model, pairs.donor)


def test_a_batched_metric_gets_unpadded_blocks_and_gives_each_pair_its_own_score(tiny_model):
    shapes = []

    def blocks(logits, answers):
        shapes.append(logits.shape[:2])
        return logits[..., 3].mean(1) * torch.tensor([answer[0][0] for answer in answers]) / 50

    reads = mp.logits(None), mp.column("base_answer")
    one = mp.Metric(lambda logits, answer: logits[:, 3].mean() * answer[0][0] / 50, *reads)
    model, pairs = tiny_model("llama"), ragged.pairs(16)
    found = nodes(model, pairs, metric=mp.Metric(blocks, *reads, batched=True))
    assert set(shapes) == {(2, length) for length in range(7, 15)}
    np.testing.assert_allclose(found.base, mp.Run(model, pairs.base).measure(one).values, atol=1e-4)
    np.testing.assert_allclose(found.values, nodes(model, pairs, metric=one, runtime=SMALL).values, atol=1e-4)


def test_a_batched_metric_that_returns_one_number_is_refused(tiny_model):
    with pytest.raises(mp.InputError, match="one number for each of 4 examples"):
        nodes(tiny_model("llama"), ragged.pairs(4), metric=mp.Metric(torch.sum, mp.logits(), batched=True))


def test_a_metric_may_write_to_its_arguments(tiny_model):
    model, pairs = tiny_model("llama"), ragged.pairs(4)
    reads = mp.logits(), mp.Run(model, pairs.donor).at(mp.logits())
    metrics = [lambda x, y: (x.mul_(2) * y.add_(1)).mean(), lambda x, y: (x * 2 * (y + 1)).mean()]
    writing, reading = (nodes(model, pairs, metric=mp.Metric(fn, *reads), steps=2) for fn in metrics)
    np.testing.assert_allclose(writing.values, reading.values, atol=1e-5)


def test_a_long_piece_is_resumed_from_its_draft(tiny_model, tmp_path, monkeypatch):
    model, pairs = tiny_model("llama"), ragged.pairs(20)
    expected = nodes(model, pairs, runtime=SMALL)
    batches = []
    by_pair = Batch.by_pair

    def stopping(self, values):
        batches.append(len(self.scores.run))
        if len(batches) == 6:
            raise KeyboardInterrupt
        return by_pair(self, values)

    monkeypatch.setattr(Batch, "by_pair", stopping)
    monkeypatch.setattr(saving, "DRAFT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        nodes(model, pairs, runtime=SMALL, out=tmp_path)
    assert nodes(model, pairs, runtime=SMALL, out=tmp_path).values.equals(expected.values)
    assert batches == [1] * 24  # only the one that was stopped ran twice, and the three that were spot-checked
    assert len(list(tmp_path.glob("pieces/*"))) == 2


def test_progress_moves_within_a_piece(tiny_model, monkeypatch):
    steps = []
    monkeypatch.setattr(progress.tqdm, "update", lambda self, count: steps.append(count))
    nodes(tiny_model("llama"), ragged.pairs(5), runtime=SMALL)
    assert steps[-5:] == [1] * 5


def test_mapped_edge_scores_are_the_same_and_outlive_their_folder(tiny_model, tmp_path, monkeypatch):
    model, pairs = tiny_model("llama"), ragged.pairs(20)
    expected = mp.score_edges(model, pairs, steps=1).values
    for module in (arrays, saving):
        monkeypatch.setattr(module, "LARGE_BYTES", 1000)
    held = mp.score_edges(model, pairs, steps=1, out=tmp_path / "run")
    assert isinstance(held.values.values.base, np.memmap)
    again = mp.score_edges(model, pairs, steps=1, out=tmp_path / "run")
    assert again.values.equals(expected)
    again.values.values[:] = 0
    assert mp.Result.load(tmp_path / "run").values.equals(expected)
    shutil.rmtree(tmp_path / "run")
    assert held.values.equals(expected)
