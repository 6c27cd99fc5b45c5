"""Chat messages give the template's own tokens, and all of them reach the model."""

import datetime
import json
import warnings

import chat_templates as templates
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import mechplan as mp
from mechplan.core.encoder import Encoder
from mechplan.engine.cluster.worker import Worker, packed_task

WORDS = tiny.tokenizer()
ASKED = [{"role": "user", "content": "When John and Mary went"}]
OTHER = [{"role": "user", "content": "When John and Tom went"}]
CALL = {"id": "1", "type": "function", "function": {"name": "find_flight", "arguments": '{"code": "X7"}'}}
AGENT = [
    *ASKED,
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "Look it up."},
    {"role": "tool", "tool_call_id": "1", "content": "seat 4A"},
]


def said(*roles):
    return [{"role": role, "content": f"Message {number}."} for number, role in enumerate(roles)]


def example(template, messages, **settings):
    WORDS.chat_template = template
    return mp.Prompts([messages], **settings).encode(Encoder(WORDS, True))[0]


def theirs(tokenizer, messages, **options):
    options = {"add_generation_prompt": "continue_final_message" not in options} | options
    return tuple(tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"])


@pytest.mark.filterwarnings("error::mechplan.MechplanWarning")
@pytest.mark.parametrize("name", sorted(templates.ALL.keys() - {"DATED", "PARTS_ONLY"}))
def test_messages_give_exactly_the_templates_ids(name):
    assert example(templates.ALL[name], ASKED).tokens == theirs(WORDS, ASKED)
    if name != "LAST_ONLY":
        begun = [*ASKED, {"role": "assistant", "content": "Then Dan"}]
        assert example(templates.ALL[name], begun).tokens == theirs(WORDS, begun, continue_final_message=True)


def test_pairs_and_branches_get_no_first_token_that_the_template_lacks(model_with, tiny_folder):
    model = model_with(templates.NO_FIRST_TOKEN)
    pairs = mp.Pairs([ASKED], [OTHER], ["Mary"], ["Tom"])
    base, donor = mp.Run(model, pairs.base), mp.Run(model, pairs.donor)
    (one,) = base.examples
    assert (one.tokens, donor.examples[0].tokens) == (theirs(model.tokenizer, ASKED), theirs(model.tokenizer, OTHER))
    assert [one.words[position] for position in one.spans["source"]] == [" Mary"]
    assert base.branch("source", " had").examples[0].tokens[:-1] == one.tokens[: one.spans["source"][0] + 1]
    with torch.no_grad():
        expected = tiny.reference(tiny_folder("gpt2"))(torch.tensor([one.tokens])).logits[:, -1:]
    torch.testing.assert_close(base[mp.logits()], expected, atol=1e-4, rtol=0)
    assert base.measure(mp.logit_diff()).provenance["prepend_bos"] is False
    text, forced = (base.on(x).examples[0] for x in (["When"], mp.Prompts([ASKED], prepend_bos=True)))
    assert text.tokens[0] == model.tokenizer.bos_token_id and forced.tokens == (text.tokens[0], *one.tokens)


@pytest.mark.parametrize("first", [None, "</s>"])
def test_a_first_token_that_only_transformerlens_gave_the_tokenizer_is_not_printed(first, tmp_path):
    words = tiny.tokenizer()
    words.bos_token = first
    words.chat_template = templates.turns(before="{{ bos_token }}")
    folder = tiny.save("gpt2", tmp_path, words)
    for model in (mp.load(folder), mp.load(tiny.reference(folder), tokenizer=words)):
        assert mp.Run(model, [ASKED]).examples[0].tokens == theirs(words, ASKED)


@pytest.mark.parametrize("last", [None, "<|endoftext|>"])
def test_a_last_token_that_transformerlens_made_up_is_not_printed(last, tmp_path):
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.tokenizer().backend_tokenizer)
    words.add_special_tokens({"eos_token": last} if last else {})
    words.chat_template = templates.turns(before="{{ bos_token }}{{ pad_token }}{{ eos_token }}")
    folder = tiny.save("gpt2", tmp_path, words)
    for model in (mp.load(folder), mp.load(tiny.reference(folder), tokenizer=words)):
        (one,) = mp.Run(model, [ASKED]).examples
        assert one.tokens == theirs(words, ASKED) and one.text.count("<|endoftext|>") == bool(last)


def find_flight(code: str):
    """Finds a flight.

    Args:
        code: Its code.
    """


@pytest.mark.parametrize("options", [{"enable_thinking": False}, {"tools": [find_flight]}, {"tools": [{"name": "f"}]}])
def test_the_templates_options_are_passed_kept_and_recorded(options, model_with):
    model = model_with(templates.OPTIONAL)
    pairs = mp.Pairs([OTHER, ASKED], [ASKED, OTHER], ["Tom", "Mary"], ["Mary", "Tom"], template_options=options)
    run = mp.Run(model, pairs[1].base)
    assert run.examples[0].tokens == theirs(model.tokenizer, ASKED, **options) != theirs(model.tokenizer, ASKED)
    assert run.measure(mp.logit_diff()).provenance["template_options"].keys() == options.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("enable_thinking", "is a mapping"),
        ({"truncation": True}, "setting of the tokenizer"),
        ({"date": "tomorrow"}, "the date is written as"),
        ({"tools": [object()]}, "no template can read"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(mp.InputError, match=message):
        mp.Prompts([ASKED], template_options=options)


def test_options_that_change_nothing_are_named():
    with pytest.warns(mp.MechplanWarning, match='never reads the option "thinking"'):
        example(templates.OPTIONAL, ASKED, template_options={"thinking": False})
    with pytest.raises(mp.InputError, match="no prompt is a list of chat messages"):
        mp.Prompts(["When"], template_options={"enable_thinking": False})


@given(st.dates(datetime.date(1990, 1, 1), datetime.date(2090, 1, 1)))
def test_a_date_is_printed_as_the_template_would_on_that_day(day):
    class Then(datetime.datetime):
        now = staticmethod(lambda: day)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.utils.chat_template_utils.datetime", Then)
        for start, end in [("", ""), ("\n  ", ""), ("  {% if true %}", "{% endif %}")]:
            template = start + templates.DATED + end
            assert example(template, ASKED, template_options={"date": day}).tokens == theirs(WORDS, ASKED)
        assert "It is 26 July 2024, Fri 07/26." in example(templates.DATED, ASKED).text


def test_every_code_of_the_clock_is_filled_in():
    codes = "%% %%d %%%d 100%%%% %k %l %P %r %f %-y %-U"
    day = datetime.datetime(2005, 3, 4, 15, 6)
    template = templates.turns(before="{{ strftime_now('" + codes + " %s') }}")
    text = example(template, ASKED, template_options={"date": day}).text
    assert text.startswith(f"{day.strftime(codes)} 1109948760[user]")


def test_the_date_is_recorded(model_with):
    run = mp.Run(model_with(templates.DATED), mp.Pairs([ASKED], [OTHER], ["Mary"], ["Tom"]).base)
    assert run.measure(mp.logit_diff()).provenance["template_options"] == {"date": "2024-07-26"}


@pytest.mark.parametrize(
    ("name", "roles", "told", "expected"),
    [
        ("NO_DEVELOPER", "developer user", 'leaves out .* "developer"', "[system] 0.|[user] 1."),
        ("FIRST_SYSTEM_ONLY", "system developer user", "joined", "[system] 0.\n\n1.|[user] 2."),
        ("FIRST_SYSTEM_ONLY", "system user system", 'leaves out .* "system"', "[system] 0.|[user] 1.|[user] 2."),
        ("ALTERNATING", "system user", "Roles alternate.*given as the user's", "[user] 0.\n\n1."),
        ("ALTERNATING", "assistant user", "an empty user message", "[user] |[assistant] 0.|[user] 1."),
    ],
)
def test_messages_that_a_template_drops_or_refuses_are_moved_with_a_warning(name, roles, told, expected):
    with pytest.warns(mp.MechplanWarning, match=told):
        text = example(templates.ALL[name], said(*roles.split())).text
    assert text.replace("Message ", "").replace("</s>\n", "|") == f"<s>{expected}|[assistant] "


def test_a_dropped_message_is_noticed_though_its_words_appear_elsewhere():
    messages = [{"role": "user", "content": "Be brief"}, {"role": "system", "content": "Be brief"}]
    with pytest.warns(mp.MechplanWarning, match="leaves out"):
        assert example(templates.FIRST_SYSTEM_ONLY, messages).text.count("Be brief") == 2


@given(st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool", "judge"]), min_size=1, max_size=6))
def test_every_message_reaches_the_model_in_order(roles):
    messages = [*said(*roles), *AGENT]
    for template in templates.ALL.values():
        with warnings.catch_warnings(action="ignore"):
            text = example(template, messages).text
        places = [text.index(part) for part in [*(one["content"] for one in messages[:-2]), "find_flight", "X7", "4A"]]
        assert places == sorted(places) and "None" not in text


@pytest.mark.filterwarnings("error::mechplan.MechplanWarning")
def test_a_template_that_prints_tool_calls_gets_them_as_they_are():
    takes_null = templates.NATIVE_TOOLS.replace("m.content", "m.content or '-'")
    assert example(takes_null, AGENT).tokens == theirs(WORDS, AGENT)
    without_null = [message | {"content": message["content"] or ""} for message in AGENT]
    assert example(templates.NATIVE_TOOLS, AGENT).tokens == theirs(WORDS, without_null)
    assert '<call>find_flight {"code": "X7"}Look it up.' in example(templates.MAPPED_ARGUMENTS, AGENT).text


def with_result(content):
    return [*ASKED, {"role": "assistant", "content": "Wait"}, {"role": "tool", "content": content}]


def printing_results(how):
    return templates.turns(turn="{% if m.role == 'tool' %}" + how + "{% else %}" + templates.TURN + "{% endif %}")


FOUND = [{"title": "Seats", "text": "4A"}, {"title": "Gates", "text": "9"}]
RESULTS = [FOUND, [{"temp": 3}, {"temp": 4}], {"ok": True}, {"a": {"b": [1.5]}}, ["a", "b"], [None], [], {}, 0, False]
PRINTED = [(how, result) for how in ("{{ m.content | tojson }}", "{{ m.content }}") for result in RESULTS] + [
    ("{% for key, value in m.content.items() %}{{ key }}={{ value }};{% endfor %}", {"temp": 3}),
    ("{{ '%.1f' % m.content.temp }}", {"temp": 3, "unit": "C"}),
    (
        "{% for x in m.content if x.type == 'json' %}{{ x.value.seat }}{% endfor %}",
        [{"type": "json", "value": {"seat": "4A"}}],
    ),
    ("{{ m.content | upper }}", "seat"),
    ("{{ m.content | title }}", "seat "),
]


@pytest.mark.filterwarnings("error::mechplan.MechplanWarning")
@pytest.mark.parametrize(("how", "result"), PRINTED)
def test_a_result_that_the_template_prints_is_given_to_it_as_it_is(how, result):
    assert example(printing_results(how), with_result(result)).tokens == theirs(WORDS, with_result(result))


@pytest.mark.filterwarnings("error::mechplan.MechplanWarning")
def test_a_result_keeps_its_structure_when_another_message_is_tidied():
    asked, _, result = with_result(FOUND)
    given, tidied = ([asked, {"role": "assistant", "content": content}, result] for content in (None, ""))
    assert example(printing_results("{{ m.content | tojson }}"), given).tokens == theirs(WORDS, tidied)


@pytest.mark.parametrize("how", ["", "{{ '>' + m.content }}"], ids=["dropped", "refused"])
@pytest.mark.parametrize("result", [FOUND, {"ok": True}, {"temp": 3}, 0])
def test_a_result_that_the_template_cannot_take_is_written_whole_with_a_warning(how, result):
    with pytest.warns(mp.MechplanWarning, match="written as JSON"):
        assert json.dumps(result) in example(printing_results(how), with_result(result)).text


def test_content_in_parts_is_not_printed_as_a_list():
    parts = [{"role": "user", "content": [{"type": "text", "text": ASKED[0]["content"]}]}]
    assert example(tiny.CHAT, parts).tokens == theirs(WORDS, ASKED)


@pytest.mark.filterwarnings("error::mechplan.MechplanWarning")
def test_a_template_that_prints_only_parts_gets_text_as_one():
    parts = [{"role": "user", "content": [{"type": "text", "text": ASKED[0]["content"]}]}]
    assert example(templates.PARTS_ONLY, ASKED).tokens == theirs(WORDS, parts) != theirs(WORDS, ASKED)


@pytest.mark.parametrize(
    ("template", "message"), [("Hello", 'leaves out a message in the role "user"'), ("{{ 1 / 0 }}", "refuses")]
)
def test_a_message_that_cannot_reach_the_model_is_named(template, message):
    with pytest.raises(mp.InputError, match=f"Prompt 1: .*{message}"):
        example(template, ASKED)


def test_a_worker_branches_a_chat_prompt_as_the_driver_does(model_with):
    run = mp.Run(model_with(templates.NO_FIRST_TOKEN), [ASKED]).branch(-2, " to")
    worker = Worker(torch.get_num_threads(), 0, [])
    worker.model = run.model
    piece = worker.run(packed_task(lambda: {"tokens": run.branch(3).examples[0].tokens}, run.model)).piece
    assert tuple(piece["tokens"]) == theirs(run.model.tokenizer, ASKED)[:4]
