from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mechplan.studies.agents.decisions import parse_answer
from mechplan.studies.agents.formats import PRESETS
from mechplan.studies.agents.sentences import cuts_of, sentence_ends
from mechplan.studies.reasoning.conclusions import concluded, textual_commitment

MOVES = ("LEFT", "RIGHT", "UP", "DOWN")


@pytest.mark.parametrize(
    "sentences",
    [
        ["The key is near.", " Is the door open?", " It is not open!", " So we go left"],
        ["The cost is 3.5 here.", " We stand at (3. 4) for now.", " We are at (5, 3).", " That is all."],
        ["Take a side, e.g. the left, as Dr. Li says.", " Then stop here."],
        ["The plan is this:\n1. Take the key.", "\n2. Open the door."],
        ["No full stop here", "\n\nA new paragraph"],
        ["Hm. Wait. That is wrong.", " We are in row 4.", " No."],
        ['We might say {"action": "UP"} here.', ' He said "go up."', " Then we did."],
    ],
)
def test_sentences(sentences):
    text = "".join(sentences)
    assert [text[a:b] for a, b in pairwise(cuts_of(text))] == sentences


@given(st.lists(st.sampled_from(["word", " ", ".", "?", "\n", "\n\n", "1.", "(1, 2)", "e.g.", "a longer phrase"])))
def test_sentences_cover_the_text_once(pieces):
    text = "".join(pieces)
    cuts = [0, *sentence_ends(text)]
    assert cuts == sorted(set(cuts))
    assert cuts[-1] == len(text.rstrip())
    assert all(len(text[a:b].strip()) >= 10 for a, b in pairwise(cuts[:-1]))


def test_a_long_trace_has_eighty_even_cuts_and_the_empty_one():
    text = "One more sentence. " * 200
    cuts = cuts_of(text)
    assert (len(cuts), cuts[0], cuts[-1]) == (81, 0, len(text) - 1)
    assert {(b - a + 1) // 19 for a, b in pairwise(cuts)} == {2, 3}


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ('{\n  "action": "LEFT"\n}', "LEFT"),
        ('```json\n{"answer": "up"}\n```', "UP"),
        ('{"action": "UP"} no, {"action": "DOWN"}', "DOWN"),
        (" left ", "LEFT"),
        ("I think LEFT", None),
        ('{"action": "LEFT or UP"}', None),
        ('{"action": "LEFT', None),
    ],
)
def test_an_answer_is_never_guessed(text, answer):
    assert parse_answer(text, MOVES) == answer


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_splits_what_it_would_write(name):
    form, reasoning = PRESETS[name], 'I could say {"action": "UP"}. But no.'
    found, final = form.split(form.opening + reasoning + form.suffix + 'LEFT"\n}')
    assert (found, parse_answer(final, MOVES)) == (reasoning, "LEFT")


@pytest.mark.parametrize("name", PRESETS)
def test_json_within_unfinished_reasoning_is_no_answer(name):
    assert parse_answer(PRESETS[name].split('I could say {"action": "UP"}. But then')[1], MOVES) is None


@pytest.mark.parametrize(
    ("sentence", "option"),
    [
        ("So we should go left.", "LEFT"),
        ("Thus the next move is **DOWN**.", "DOWN"),
        ("UP is the best move.", "UP"),
        ("We can't go left, so move right.", "RIGHT"),
        ("Let's move to the left, then up.", "LEFT"),
        ("Move down.", "DOWN"),
        ("We should not go left.", None),
        ("So we don't move up.", None),
        ("So, all right.", None),
        ("So right now we stand still.", None),
        ("We must pick up the key.", None),
        ("So the wall is to the left.", None),
        ("So left is blocked.", None),
        ("Moving down leads to (6, 1).", None),
        ("If we go up we hit the door.", None),
        ("Should we go up?", None),
    ],
)
def test_concluding_sentences(sentence, option):
    assert concluded(sentence, MOVES) == option


def test_options_of_one_character():
    assert concluded("So the answer is (B).", "ABC") == "B"
    assert concluded("So the answer is a guess.", "ABC") is None
    assert concluded("So the answer is 1.5 metres.", "123") is None


def test_textual_commitment_is_the_first_conclusion_that_stands():
    said = ["So we go left.", " Actually, we should go up.", " So we go left again.", " The answer is LEFT."]
    assert textual_commitment("".join(said), MOVES, "LEFT") == len("".join(said[:3]))
    assert textual_commitment("".join(said), MOVES, "UP") is None
