import pytest
import tiny
from tokenizers import pre_tokenizers

import mechplan as mp
from mechplan.core.chat import render_chat
from mechplan.core.encoder import Encoder

WORDS = tiny.tokenizer()
BOS = WORDS.bos_token_id


def encode(prompts, bos=True, words=WORDS):
    return prompts.encode(Encoder(words, bos))[0]


def covered(example, name):
    return [example.words[position] for position in example.spans[name]]


def test_there_is_at_most_one_first_token():
    chat = [{"role": "user", "content": "When"}]
    for prompt in ("When John", "<s>When John"):
        assert encode(mp.Prompts([prompt])).tokens.count(BOS) == 1
    assert encode(mp.Prompts([chat])).words[:2] == ["<s>", "u"]
    assert BOS not in encode(mp.Prompts(["When John"]), bos=False).tokens
    assert BOS not in encode(mp.Prompts(["When John"], prepend_bos=False)).tokens
    assert BOS in encode(mp.Prompts(["When John"], prepend_bos=True), bos=False).tokens


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "gemma3"])
def test_text_gets_the_tokens_that_transformer_lens_gives_it(family, tiny_model):
    model = tiny_model(family)
    assert mp.Run(model, tiny.BASES[:1]).tokens.tolist() == model.to_tokens(tiny.BASES[0]).tolist()


def test_the_source_is_where_the_prompts_differ():
    pairs = tiny.pairs()
    assert (covered(encode(pairs.base), "source"), encode(pairs.base).spans["source"]) == ([" John"], (10,))
    assert covered(encode(pairs.donor), "source") == [" Mary"] and covered(encode(pairs.donor), "target") == [" to"]


def test_given_spans_use_their_last_occurrence_and_find_the_donors_counterpart():
    pairs = mp.Pairs(["John and John gave the bag"], ["John and Mary gave the bag"], source=["John"], target=["gave"])
    base, donor = encode(pairs.base), encode(pairs.donor)
    assert base.spans["source"] == donor.spans["source"] and covered(donor, "source") == [" Mary"]
    assert covered(base, "target") == [" gave"]
    with pytest.raises(mp.InputError, match="row 1: the target 'took' is not in"):
        encode(mp.Pairs(["a b"], ["a c"], target=["took"]).base)


def test_a_span_that_ends_inside_a_token_takes_that_token():
    fusing = tiny.tokenizer()
    fusing.add_tokens([",\n"])
    fusing.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    prompts = mp.Prompts(["the park,\nTom"], spans={"newline": "\n"})
    assert covered(encode(prompts, words=fusing), "newline") == [",\n"]
    assert covered(encode(prompts), "newline") == ["\n"]


def test_spans_index_slice_and_shift():
    example = encode(mp.Prompts([list(range(10))], spans={"middle": (3, 7)}))
    middle = mp.span("middle")
    expected = {middle: (3, 4, 5, 6), middle[-2:]: (5, 6), middle[-12:]: (3, 4, 5, 6), middle[-1] + 1: (7,)}
    assert {span: example.positions(span) for span in expected} == expected
    assert example.positions(middle[-1].onward()) == (6, 7, 8, 9)


def test_an_answer_after_a_long_prompt_is_tokenised_as_with_all_of_it():
    text = tiny.TEXT * 3 + " Tom gave a ball to"
    example = encode(mp.Prompts([text], columns={"answer": [" James and é"]}))
    assert example.tokens + example.answers("answer")[0] == encode(mp.Prompts([text + " James and é"])).tokens


def test_an_answer_without_its_space_warns_and_names_the_row():
    example = encode(mp.Prompts(["gave it to"], columns={"base_answer": ["Mary"], "donor_answer": [" John"]}))
    assert len(example.answers("donor_answer")[0]) == 1
    with pytest.warns(mp.MechplanWarning, match="Prompt 1: the answer 'Mary' would fuse"):
        example.answers("base_answer")


def test_a_prompts_last_space_moves_to_the_answers():
    with pytest.warns(mp.MechplanWarning, match="row 1: the prompts end in a space"):
        spaced = encode(mp.Pairs([tiny.BASES[0] + " "], [tiny.DONORS[0] + " "], ["Mary"], ["John"]).base)
    clean = encode(tiny.pairs().base)
    assert (spaced.tokens, spaced.answers("base_answer")) == (clean.tokens, clean.answers("base_answer"))


CALL = {"id": "1", "function": {"name": "find_flight", "arguments": '{"code": "X7"}'}}
AGENT = [
    {"role": "user", "content": [{"type": "text", "text": "Book it"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "seat 4A"},
]


@pytest.mark.parametrize("skips_tools", [False, True])
def test_tool_calls_and_results_reach_the_model(skips_tools):
    words = tiny.tokenizer()
    if skips_tools:
        words.chat_template = tiny.CHAT.replace("in messages", "in messages if m.role != 'tool'")
    text = render_chat(words, AGENT)
    assert all(part in text for part in ("Book it", "find_flight", "X7", "seat 4A")) and "None" not in text


def test_ids_are_unique_and_survive_selection():
    assert [row.id for row in mp.Prompts(["a", "b", "c"])[[2, 0]].rows] == ["3", "1"]
    with pytest.raises(mp.InputError, match="used 2 times"):
        mp.Prompts(["a", "b"], ids=["x", "x"])
