"""The study on random models and on GPT-2. Its findings are checked on the organisms."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import couplets as helpers
import numpy as np
import pytest
import tiny
import torch

import mechplan as mp
from mechplan.engine.executors import sampling
from mechplan.studies.rhyme import backward, findings, lookahead, probing, prompts, rhyme_pairs, study_rhyme, verse
from mechplan.studies.rhyme.couplets import Couplet
from mechplan.studies.rhyme.heads import find_heads, find_layer
from mechplan.toolkit import Estimate, Handoff, HandoffSearch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("fused"), words=helpers.tokenizer(fused=True))


@pytest.fixture(scope="module")
def model(folder):
    return mp.load(folder, device="cpu")


def test_the_cheap_metric_is_the_log_odds_of_the_two_families(model, folder):
    pairs = rhyme_pairs(model, [{"base": "I saw the sea", "donor": "rain", "opening": verse.LEADS[0]}])
    run = mp.Run(model, pairs.base)
    chances = tiny.reference(folder)(run.tokens).logits[0, -1].softmax(-1).detach()
    base, donor = (chances[run.examples[0].columns[name]].sum() for name in ("base_family", "donor_family"))
    assert run.measure(prompts.family_odds()).values.item() == pytest.approx(float((donor / base).log()), abs=1e-4)


def test_runs_generated_together_give_what_each_gives_alone(model):
    base, how = mp.Run(model, rhyme_pairs(model, pairs=2).base), mp.Sampling(4, samples=2, temperature=1)
    runs = [base, base.edit(mp.patch(mp.resid(1, "target"), 0))]
    together = mp.Run.generate_each(runs, how)
    assert together == [run.generate(how) for run in runs] and together[0] != together[1]


def test_a_model_that_cannot_rhyme_is_never_swept(model, monkeypatch):
    monkeypatch.setattr(mp.Run, "sweep", lambda *_, **__: pytest.fail("a sweep was spent"))
    report = study_rhyme(model, pairs=3, samples=2)
    assert report.verdict == "cannot do task" and report.rhyme_rate == 0 and report.heads == []
    assert sum(report.outcomes.values()) == pytest.approx(1) and report.recovered["two_stage"] is None


def test_forced_with_a_fused_comma_and_words_of_unequal_length(model):
    rows = [{"base": "I saw the porcupine", "donor": "rain"}, {"base": "We left at night", "donor": "sea"}]
    with pytest.raises(mp.InputError, match='row 1: .*align="last"'):
        study_rhyme(model, rows)
    report = study_rhyme(model, rows, heads=[(1, 2)], samples=1, probe_lines=0, align="last", force=True)
    assert report.patching["comma_fused"] and "comma" not in report.patching["by_layer"]
    assert report.controls["comma_heads"] == [] and report.recovered["comma_heads"] is None
    assert report.verdict == "no handoff" and "may be noise" in report.finding


@pytest.mark.slow
def test_parts_are_chosen_reported_as_they_end_and_added_later(model, tmp_path, monkeypatch, capsys):
    how = {"pairs": 4, "samples": 1, "probe_lines": 5, "force": True, "out": tmp_path}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("mechplan.studies.rhyme.steering.analyse", mock.Mock(side_effect=KeyboardInterrupt))
        study_rhyme(model, parts="steering, handoff", **how)
    stopped = mp.Report.load(tmp_path)
    assert stopped.parts_left == ["steering"] and "No handoff" in capsys.readouterr().err
    assert stopped.reading_heads and not {"steering", "patching", "probes"} & stopped.summary.keys()
    later = study_rhyme(model, parts=["steering"], **how)
    assert later.parts_left == [] and later.verdict == stopped.verdict and "backward" in later.summary
    assert later.parts_done == ["handoff", "steering"] and later.reading_heads == stopped.reading_heads
    assert study_rhyme(model, parts=["probes"], **how).verdict == stopped.verdict
    monkeypatch.setattr(Handoff, "begin", lambda *_, **__: pytest.fail("a sweep was begun"))
    assert study_rhyme(model, parts=["probes"], **how | {"out": None}).verdict == "not tested"


@pytest.mark.slow
def test_no_unedited_line_is_sampled_twice(model, monkeypatch):
    begun, written = [], sampling.written

    def counting(session, chunk, *more):
        for cell in range(len(chunk)):
            if chunk.request.unedited[chunk.runs[cell], chunk.examples[cell]]:
                begun.append(chunk.example(cell).text)
        return written(session, chunk, *more)

    monkeypatch.setattr("mechplan.engine.executors.fast.written", counting)
    study_rhyme(model, pairs=4, samples=1, probe_lines=0, force=True)
    bases = [row.content for row in rhyme_pairs(model, pairs=4).base.rows]
    assert [begun.count(text) for text in bases] == [1] * 4


def test_the_backward_test_finds_earlier_words_that_suggest_the_rhyme_and_no_others():
    """A stand-in model, which ends any line about weather with "rain"."""

    def shares(steered):
        def finish(texts):
            return SimpleNamespace(generate=lambda _: [[" rain" if "wet" in text else " door"] for text in texts])

        couplet = Couplet("1", "I saw the ", "floor", "train")
        run = SimpleNamespace(examples=[couplet], generate=lambda _: [[steered]], on=finish)
        return backward._finishes({"1": couplet}, {"1": ["I shut the door"]}, mp.Sampling(), run)["shares"][0].tolist()

    assert shares("and all was wet with rain.") == [1, 0] and shares("I shut the drain.") == [0, 0]
    assert np.isnan(shares("Rain")[0])


def test_the_costly_metric_has_the_last_word(model):
    pairs = rhyme_pairs(model, pairs=4)
    states = mp.Run(model, pairs.donor)[mp.final()] - mp.Run(model, pairs.base)[mp.final()]
    for row, state in zip(pairs.base.rows, states, strict=True):
        row.columns["towards"] = state[0]
    moves = mp.Metric(lambda x, towards: x[0] @ towards, mp.final(), mp.column("towards"))
    stays = mp.Metric(lambda x: x[0, 0] + 9 * x.sum(), mp.resid(2, "source"))
    search = HandoffSearch.of(model, pairs, moves)

    def confirmed_by(metric):
        both = Handoff.begin(search), Handoff.begin(replace(search, metric=metric))
        for step in (find_layer, find_heads):
            step(*both, SimpleNamespace(heads=None, head_layers=None))
        return both

    swept, confirmed = confirmed_by(stays)
    assert (swept.verdict, confirmed.verdict, confirmed.heads) == ("handoff", "no handoff", [])
    swept, confirmed = confirmed_by(moves)
    assert confirmed.layer == swept.layer and confirmed.heads == swept.heads != []
    for name, figure in swept.figures["recovered"].items():
        assert confirmed.figures["recovered"][name].value == pytest.approx(figure.value, abs=1e-4)


def test_the_lookups_never_see_their_own_answer():
    words, answers = ["rain", "chain", "pain", "pain", "sea", "tree"], ["lane", "lane", "train", "train", "key", "bee"]
    data = probing.Endings(None, words, np.array(answers), [np.array([0, 1, 4]), np.array([5]), np.array([2, 3])])
    scores = probing.baselines(data)
    assert scores["word_lookup"][0, [2, 3, 5]].tolist() == [1, 1, 0]
    assert scores["rhyme_lookup"][:, [2, 5]].tolist() == [[0, 0], [0, 0], [1, 1]]
    assert scores["commonest"][2, [2, 5]].tolist() == [1, 0]


def test_looking_ahead_reads_a_cycle_and_not_noise(model):
    cycles = [[(start + i) % 7 + 5 for i in range(24)] for start in range(8)]
    noise = torch.randint(5, 12, (8, 24), generator=torch.Generator().manual_seed(0))
    read, guessed = (lookahead.read_ahead(mp.Run(model, rows), 0, 0)["3"][1].mean() for rows in (cycles, noise))
    assert read == 1 and guessed < 0.35


@pytest.mark.parametrize(
    ("all_layers", "words"),
    [((0.01, 0.0, 0.03), "decodable but unused"), ((0.3, 0.2, 0.4), "some use"), ((0.1, -0.1, 0.3), "can't tell")],
)
def test_unused_is_said_only_of_effects_known_to_be_small(all_layers, words):
    assert words in findings.newline_use("", [Estimate(0.0, 0.0, 0.0), Estimate(*all_layers)])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"heads": "paper"}, "62 layers of 32 query heads. This model has 3 layers of 4"),
        ({"heads": "gemma"}, '"paper" or a list'),
        ({"samples": 0}, "samples is a whole number"),
        ({"parts": ["probes"], "probe_lines": 0}, "0 probe lines"),
        ({"min_rhyme_rate": 20}, "from 0 to 1"),
        ({"parts": ["heads"]}, "one or more of handoff,patching"),
        ({"couplets": []}, "no couplets"),
    ],
)
def test_bad_settings_are_refused(settings, words, model):
    with pytest.raises(mp.InputError, match=words):
        study_rhyme(model, **settings)


@pytest.mark.slow
def test_gpt2_cannot_do_the_task(gpt2, full):
    report = study_rhyme(gpt2, **({} if full else {"pairs": 10, "samples": 2}))
    print(report.finding)
    assert report.verdict == "cannot do task" and report.rhyme_rate < 0.2 and not report.results
    assert f"{report.rhyme_rate:.2f}" in report.finding
