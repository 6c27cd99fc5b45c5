"""Free-form answers and resampling, against Hugging Face's own `generate` and whole passes."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_traces import OPTIONS, decisions, encoded

import mechplan as mp
from mechplan.core.metrics import Sample
from mechplan.studies.agents import free_form
from mechplan.studies.agents.answers import answer_key
from mechplan.studies.reasoning import (
    Agent,
    Decision,
    pair_up,
    read_decisions,
    resample,
    short_questions,
    study_reasoning,
    trace_decisions,
    transplant_text,
    transplant_window,
)
from mechplan.studies.reasoning.resampling import Resampled, resampled_figures

SUFFIX = "\nSo:"


def first_word(text):
    words = text.rpartition(SUFFIX)[2].split()
    return words[0] if words else None


def free(count):
    return [replace(one, options=(), answer=one.answer.split()[0]) for one in decisions(count, sentences=(2, 3))]


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr(free_form, "MAX_TOKENS", 6)


def greedy(reference, agent, text, count):
    tokens = torch.tensor([encoded(agent, text)])
    written = reference.generate(tokens, max_new_tokens=count, do_sample=False)[0, tokens.shape[1] :]
    return agent.chat.decode(
        [t for t in written.tolist() if t != agent.chat.tokenizer.eos_token_id], tokens[0].tolist()
    )


@pytest.mark.parametrize(
    ("suffix", "written", "answer"),
    [
        ("\\boxed{", "\\frac{1}{2}}$.", "\\frac{1}{2}"),
        ("\\boxed{", "24\n", ""),
        ('{"answer": "', '(B)"', "B"),
        ("The answer is ", "8. ", "8"),
    ],
)
def test_a_forced_answer_ends_where_the_suffix_is_closed(suffix, written, answer):
    assert free_form.FreeForm(suffix, None).answer(written) == answer


def test_forced_answers_and_their_edits_are_the_models_greedy_text(twins):
    model, reference = twins("llama")
    agent = Agent(model, suffix=SUFFIX, answer_format=first_word)

    def forced(decision):
        return agent.free_form.answer(greedy(reference, agent, agent.context(decision) + decision.text + SUFFIX, 6))

    traces = trace_decisions(agent, free(6), layer=1)
    for trace in traces:
        expected = [answer_key(forced(trace.decision.cut(cut))) for cut in trace.cuts]
        assert [answer_key(trace.options[index]) for index in trace.preferred] == expected
    assert any(trace.switches.any() for trace in traces)
    trials = pair_up(agent, traces)
    swapped = [replace(a.decision, reasoning=b.decision.text) for a, b in zip(trials.bases, trials.donors, strict=True)]
    outcome = transplant_text(trials, [1.0]).at(donor="other", share=1.0)
    assert outcome.preferred.tolist() == [free_form.code_of(forced(one)) for one in swapped]
    assert transplant_window(replace(trials, donors=trials.bases), [1]).at(donor="other").changed.value == 0


@pytest.mark.slow
def test_a_boxed_answers_probability_on_a_real_model(smollm):
    agent = Agent(smollm, suffix="\n\nThe final answer is \\boxed{")
    decision = Decision("How many eggs are in 4 boxes of 6?", "My guess is 10 eggs. No: 4 * 6 = 24.", (), "24")
    (trace,) = trace_decisions(agent, [decision])
    assert [trace.options[index] for index in trace.preferred[1:]] == ["10", "24"]
    for cut, found in zip(trace.cuts, trace.eventual, strict=True):
        tokens = torch.tensor(
            [encoded(agent, agent.context(decision) + decision.text[:cut] + agent.format.suffix + "24")]
        )
        with torch.no_grad():
            logs = smollm(tokens)[0, -3:-1].log_softmax(-1).gather(1, tokens[0, -2:, None])
        assert found == pytest.approx(float(logs.sum().exp()), abs=1e-4)


@pytest.mark.slow
def test_a_free_form_study_saves_and_resumes(twins, tmp_path):
    how = {"suffix": SUFFIX, "answer_format": first_word, "edited": 2, "layers": [1], "max_tokens": 3, "out": tmp_path}
    first = study_reasoning(twins("llama")[0], free(8), **how)
    assert all(0 <= first.changed[name] <= 1 for name in ("text_whole", "window", "window_as_text"))
    again = study_reasoning(twins("llama")[0], free(8), resamples=2, **how)
    assert (again.redirected, again.commitment) == (first.redirected, first.commitment)
    assert (first.resampled, again.resampled) == (0, 2)
    rows = [json.loads(line) for line in (tmp_path / "decisions.jsonl").read_text().splitlines()]
    assert sum("resampled" in row for row in rows) == 2
    assert [one.answer for one in read_decisions(tmp_path / "decisions.jsonl")] == [one.answer for one in free(8)]
    with pytest.raises(mp.InputError, match="different run.*answer_format"):
        study_reasoning(twins("llama")[0], free(8), **how | {"answer_format": "boxed"})


def test_resampling_goes_on_from_each_cut_and_shares_the_trace(twins):
    model, reference = twins("llama")
    agent, seen, responses = Agent(model), [], []
    (trace,) = trace_decisions(agent, decisions(1, sentences=(30, 30)))
    agent.answered = lambda decision, response: responses.append(response) or decision
    resample(agent, [trace], 2, cuts=1, max_tokens=2)  # the engine checks itself once
    responses.clear()
    embedding = model.original_model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, given, __: seen.append(given[0].numel())):
        (found,) = resample(agent, [trace], 2, cuts=10, max_tokens=3, temperature=1e-4)
    assert found.cuts == list(range(0, 31, 3))
    starts = [trace.decision.text[: trace.cuts[cut]] for cut in found.cuts]
    assert responses[::2] == [x + greedy(reference, agent, agent.context(trace.decision) + x, 3) for x in starts]
    assert sum(seen) < 1.5 * trace.tokens[-1]


def test_resampled_figures_worked_by_hand(twins):
    (trace,) = trace_decisions(Agent(twins("llama")[0]), [replace(decisions(1, sentences=(3, 3))[0], answer="Mary")])
    answers = [["John", "Sid", "John", "Mary"], ["John", "John", None, "Mary"], ["Mary"] * 4, [None] * 3 + ["Mary"]]
    one = Resampled(trace, range(4), answers)
    assert one.eventual == pytest.approx([1 / 4, 1 / 3, 1, 1])
    assert one.importance == pytest.approx([1 / 12, 2 / 3, 0])
    assert (one.commitment, one.sentences) == (2, trace.sentences)
    figures = resampled_figures([one])
    assert (figures["median"].value, figures["unanswered"].value) == (trace.shares[2], 0.25)


def test_a_sample_that_is_cut_off_has_no_answer_and_another_answer_still_counts(twins, monkeypatch):
    agent = Agent(twins("llama")[0])
    (trace,) = trace_decisions(agent, [Decision("Who?", "She went home.", OPTIONS, "Mary")])
    samples = [Sample(f" The answer is {name}") for name in ("Mary", "Oslo", "Mary")]
    samples[0].finished = samples[1].finished = True
    monkeypatch.setattr(mp.Run, "generate", lambda run, _: [samples] * len(run))
    (found,) = resample(agent, [trace], 3, max_tokens=4)
    assert found.answers == [["Mary", "Oslo", None]] * 2
    assert found.eventual.tolist() == [0.5, 0.5]


def test_the_short_questions():
    asked = short_questions()
    assert len({one.prompt for one in asked}) == len({one.trajectory for one in asked}) == 60
    for kind in ("no working", "working"):
        counts = np.unique([one.best for one in asked if one.kind == kind], return_counts=True)
        assert counts[0].tolist() == list(asked[0].options) and set(counts[1]) == {3, 4}
