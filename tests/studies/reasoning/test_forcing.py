import copy
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import tiny_traces
import torch
from tiny_traces import FUSING, decisions, encoded, separate_passes

import mechplan as mp
from mechplan.core.metrics import Sample
from mechplan.studies.agents.formats import PRESETS
from mechplan.studies.reasoning import Agent, Decision, DoorKey, roll_out, trace_decisions


def largest_difference(agent, forward, given):
    found = []
    for trace in trace_decisions(agent, given, layer=1):
        slow = np.array([separate_passes(forward, agent, trace.decision.cut(cut)) for cut in trace.cuts])
        assert np.ptp(trace.probabilities, axis=0).max() > 0.01  # the cut matters
        assert trace.outside == pytest.approx(1 - slow.sum(1), abs=1e-4)
        found.append(np.abs(trace.probabilities - slow / slow.sum(1, keepdims=True)).max())
    return max(found)


def assert_hard_cases(agent, given):
    """The last trace is shorter than the window, an option has several tokens, and FUSING does fuse."""
    assert len(agent.token_starts(given[-1])[1]) < 12
    assert max(map(len, agent.option_tokens(given[0].options, agent.format.suffix))) > 1
    before = encoded(agent, given[0].text)
    assert encoded(agent, given[0].text + FUSING)[: len(before)] != before


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3.5", "gpt2"])
@pytest.mark.parametrize("how", [{"preset": "harmony"}, {"preset": "think"}, {"suffix": FUSING}], ids=str)
def test_forced_answers_equal_a_pass_for_each_cut(twins, family, how):
    model, reference = twins(family)
    agent, given = Agent(model, **how), [*decisions(1, sentences=(5, 5)), *decisions(1, 1, sentences=(1, 1))]
    assert_hard_cases(agent, given)
    assert largest_difference(agent, lambda tokens: reference(tokens).logits, given) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [None, FUSING])
def test_forced_answers_equal_a_pass_for_each_cut_on_a_real_model(smollm, suffix):
    options, prompt = ("Paris", "Rio de Janeiro", "Oslo"), "Which city is in Brazil?"
    texts = ["Paris is in France. Oslo lies in Norway.\n\nThat leaves Rio de Janeiro.", "It is not Oslo."]
    agent, given = Agent(smollm, suffix=suffix), [Decision(prompt, text, options, "Oslo") for text in texts]
    assert_hard_cases(agent, given)
    assert largest_difference(agent, smollm, given) < 1e-4


def test_all_the_cuts_cost_about_one_pass(twins):
    model, seen = twins("llama")[0], []
    agent, (decision,) = Agent(model, suffix=FUSING), decisions(1, sentences=(80, 80))
    decision = replace(decision, options=("Mary", "John"), answer="Mary")
    trace_decisions(agent, decisions(1))  # the engine checks itself once
    embedding = model.original_model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, given, __: seen.append(given[0].numel())):
        (trace,) = trace_decisions(agent, [decision], layer=1)
    assert len(trace.cuts) == 81
    assert trace.tokens[-1] < sum(seen) < trace.tokens.sum() / 10


@pytest.mark.slow
def test_ten_times_the_decisions_take_no_more_memory(twins, monkeypatch):
    monkeypatch.setattr("mechplan.studies.reasoning.traces.CUTS_AT_ONCE", 42)
    agent = Agent(twins("llama")[0], suffix=FUSING)

    def working_memory(count):
        given = [replace(one, options=("Mary", "John"), answer="Mary") for one in decisions(count, sentences=(20, 20))]
        tracemalloc.start()
        results = trace_decisions(agent, given)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(results) == count
        return peak - kept

    assert working_memory(40) < 1.5 * working_memory(4)


def test_an_option_that_begins_another_does_not_count_its_probability(twins):
    model, reference = twins("llama")
    agent, (one,) = Agent(model), decisions(1)
    one = replace(one, options=("Tom", "Tom and", "cat"))
    short, long, other = separate_passes(lambda tokens: reference(tokens).logits, agent, one)
    expected = np.array([short - long, long, other]) / (short + other)
    assert agent.force([one])[0].probabilities == pytest.approx(expected, rel=1e-4)


def test_hidden_states_are_those_of_the_whole_trace(twins):
    model, reference = twins("gpt-oss")
    agent, given = Agent(model), decisions(1, sentences=(4, 4))
    (trace,) = trace_decisions(agent, given, layer=2)
    start = len(encoded(agent, agent.context(given[0])))
    tokens = torch.tensor([encoded(agent, agent.context(given[0]) + given[0].text + agent.format.suffix)])
    with torch.no_grad():
        output = reference(tokens, output_hidden_states=True, output_attentions=True)
    states, ends = output.hidden_states[2][0, start:].numpy(), trace.tokens
    for cut in range(1, 5):
        assert trace.hidden.sentence[cut - 1] == pytest.approx(states[ends[cut - 1] : ends[cut]].mean(0), abs=1e-3)
        assert trace.hidden.window[cut - 1] == pytest.approx(states[: ends[cut]][-12:].mean(0), abs=1e-3)
    attention = torch.cat(output.attentions)[:, :, -1, start + ends[-2] : start + ends[-1]].sum(-1).mean()
    assert trace.hidden.attention[-1] == pytest.approx(float(attention), abs=1e-5)


@pytest.mark.parametrize(
    ("ending", "preset", "expected"),
    [
        ("assistant\n", "chat", "assistant\n"),
        ("<think>\n", "think", "Hi|<think>\n"),
        ("<think>\n\n</think>\n\n", "think", "Hi|<think>\n"),
        ("{# <|channel|> #}<|start|>assistant", "harmony", "<|start|>assistant<|channel|>analysis<|message|>"),
    ],
)
def test_the_chat_template_chooses_the_preset(twins, monkeypatch, ending, preset, expected):
    model = twins("llama")[0]
    monkeypatch.setattr(model.tokenizer, "chat_template", "{{ messages[0].content }}|" + ending + "{{ '' }}")
    agent = Agent(model)
    assert agent.format == PRESETS[preset]
    assert agent.context(Decision("Hi", "", tiny_traces.OPTIONS)).endswith(expected)


def test_a_prompt_goes_through_the_template_once(twins):
    agent, (one,) = Agent(twins("llama")[0]), decisions(1)
    rendered = agent.context(one)
    assert rendered == f"<s>user\n{one.prompt}</s>\n<s>assistant\n"
    assert agent.context(replace(one, prompt=rendered)) == rendered
    assert agent.context(replace(one, prompt=[{"role": "user", "content": one.prompt}])) == rendered


@pytest.mark.parametrize("preset", ["think", "chat"])
def test_a_prompt_that_opens_the_reasoning_is_not_opened_again(twins, preset):
    agent = Agent(twins("llama")[0], preset=preset)
    plain = agent.context(Decision("Who went?", "", tiny_traces.OPTIONS))
    messages = [{"role": "user", "content": "Who went?"}, {"role": "assistant", "content": "<think>\n"}]
    text, chat, naming = (
        agent.context(Decision(prompt, "", tiny_traces.OPTIONS))
        for prompt in ("Who went?\n<think>\n", messages, "Begin with <think>")
    )
    assert text == ("Who went?\n<think>\n" if preset == "think" else plain)
    assert chat == plain
    assert naming == plain.replace("Who went?", "Begin with <think>")


def test_a_response_in_prose_is_all_reasoning_unless_it_was_cut_off(twins):
    agent, asked = Agent(twins("llama")[0]), Decision("Who went?", None, tiny_traces.OPTIONS)
    found = agent.answered(asked, "She left. So the answer is Mary.")
    assert (found.text, found.answer) == ("She left. So the answer is Mary.", "Mary")
    assert agent.answered(replace(asked, finished=False), "She left. So the answer is Mary").answer is None
    assert agent.answered(asked, 'I could say {"answer": "Mary"}. But no.').answer is None


def test_rollouts_follow_valid_answers_and_record_invalid_ones(twins):
    agent, replies = copy.copy(Agent(twins("llama")[0])), ["RIGHT", "EAST", "RIGHT", "RIGHT", "RIGHT"]
    agent.respond = lambda asked, _: [Sample(f'Let me think. {{"action": "{replies[one.step]}"}}') for one in asked]
    played = roll_out(agent, DoorKey("AKDG"), 1)
    assert [(one.state.position[1], one.answer) for one in played] == [
        (0, "RIGHT"),
        (1, None),
        (1, "RIGHT"),
        (2, "RIGHT"),
    ]
    assert {(one.reasoning, one.best) for one in played} == {("Let me think.", ("RIGHT",))}


def test_a_response_does_not_depend_on_its_batch(twins):
    agent, given, sampling = Agent(twins("llama")[0]), decisions(3), mp.Sampling(6, temperature=1.0)
    together = agent.respond(given, sampling)
    assert together[2:] == agent.respond(given[2:], sampling)
    assert together != agent.respond(given, replace(sampling, seed=1))
