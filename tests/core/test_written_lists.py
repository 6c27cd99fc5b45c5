"""Lists that were written into cells as text, and text that only looks like a list."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import mechplan as mp
from mechplan.core import chat_cells
from mechplan.core.encoder import Encoder
from mechplan.core.store.fingerprint import fingerprint

pytestmark = pytest.mark.filterwarnings("error::mechplan.MechplanWarning")

WORDS = tiny.tokenizer()
PROMPTS = {"base": ["a b", "c d"], "donor": ["a c", "c e"]}
ANSWERS = ("base_answer", "donor_answer")
AS_TEXT = {name: f"{name}_text" for name in (*PROMPTS, *ANSWERS)}


@pytest.fixture
def csv(tmp_path):
    def written(**columns):
        pd.DataFrame(PROMPTS | columns).to_csv(tmp_path / "pairs.csv", index=False)
        return tmp_path / "pairs.csv"

    return written


def scored(pairs, name="base_answer"):
    """Each row's answers, as the tokens that a metric gets."""
    return [sorted(one.answers(name)) for one in pairs.base.encode(Encoder(WORDS, True))]


def tokens(*rows):
    def of(answer):
        return (answer,) if isinstance(answer, int) else tuple(WORDS.encode(answer, add_special_tokens=False))

    return [sorted(map(of, row)) for row in rows]


def contents(pairs):
    return [row.content for row in pairs.base.rows]


def test_sets_of_any_kind_and_size_survive_a_csv(csv):
    members = st.sampled_from([[290, 291, 293], [" Tom", " Dan", " it's"]])
    sizes = st.lists(st.integers(1, 3), min_size=3, max_size=3)

    @given(members, sizes, st.sampled_from([list, tuple, set, np.array]), st.integers(0, 3))
    def check(answers, sizes, kind, place):
        cells = [kind(answers[:size]) for size in sizes]
        cells.insert(place, answers)
        expected = tokens(*(np.array(list(cell)).tolist() for cell in cells))
        path = csv(base_answer=cells[:2], donor_answer=cells[2:])
        for pairs in (mp.Pairs.read(path), mp.Pairs.read(pd.read_csv(path))):
            assert scored(pairs) + scored(pairs, "donor_answer") == expected

    check()


def test_a_bare_number_among_sets_of_ids_is_an_id(csv):
    assert scored(mp.Pairs.read(csv(base_answer=[[290, 291], 293]))) == tokens([290, 291], [293])
    assert scored(mp.Pairs.read(csv(base_answer=[["97", "98"], 293]))) == tokens(["97", "98"], ["293"])


def test_an_empty_set_is_refused(csv):
    with pytest.raises(mp.InputError, match=r'row 2: "base_answer" holds \[\]'):
        mp.Pairs.read(csv(base_answer=[{" a", " b"}, set()]))


@pytest.mark.parametrize("text", ["[293]", "(290, 291)", "{' Tom'}", " ['a', 'b']"])
def test_an_answer_that_may_be_text_stays_so(text, csv):
    path = csv(base_answer=text)
    with pytest.warns(mp.MechplanWarning, match="base_answer=base_answer_text.*2 of the 2 rows"):
        assert scored(mp.Pairs.read(path)) == tokens([text], [text])


def test_a_column_or_a_cell_can_say_that_it_is_text(csv, capsys):
    texts = ["[1, 2]", "['a', 'b']"]
    path = csv(base_answer=texts, donor_answer=[7, 8])
    assert scored(mp.Pairs.read(pd.read_csv(path))) == tokens([1, 2], "ab")
    assert "use --rename base_answer=base_answer_text" in capsys.readouterr().err
    for source in (path, pd.read_csv(path)):
        pairs = mp.Pairs.read(source, rename=AS_TEXT)
        assert scored(pairs) + scored(pairs, "donor_answer") == tokens(texts[:1], texts[1:], "7", "8")
    assert scored(mp.Pairs.read(csv(base_answer=[[text] for text in texts]))) == tokens(texts[:1], texts[1:])


def test_text_stays_text_where_a_real_list_can_be_given(tmp_path):
    text = "['a', 'b']"
    table = PROMPTS | {"base_answer": [text, [" a", " b"]]}
    frame = pd.DataFrame(table)
    frame.to_json(tmp_path / "pairs.json")
    for source in (table, frame, frame.to_dict("records"), tmp_path / "pairs.json"):
        with pytest.warns(mp.MechplanWarning, match="row 1: .* give a real list"):
            pairs = mp.Pairs(**source) if source is table else mp.Pairs.read(source)
        assert scored(pairs) == tokens([text], [" a", " b"])
    pairs = mp.Pairs(**PROMPTS, base_answer=[[text], f" {text}"], columns={"other": [text] * 2, "x_id": ["7"] * 2})
    assert scored(pairs) == tokens([text], [f" {text}"])
    assert scored(pairs, "other") + scored(pairs, "x_id") == tokens([text], [text], "7", "7")


def test_another_column_is_text_until_it_is_read_as_answers(csv, capsys):
    pairs = pickle.loads(pickle.dumps(mp.Pairs.read(csv(verbs=[[290, 291], [293]], x_id=[5, 6], note="[1]"))))
    assert '"verbs" as sets' in capsys.readouterr().err
    assert pairs.base.rows[1].columns == {"verbs": "[293]", "x_id": "6", "note": "[1]"}
    found = [scored(pairs, name) for name in ("verbs", "x_id", "note")]
    assert found == [tokens([290, 291], [293]), tokens([5], [6]), tokens(["[1]"], ["[1]"])]


def test_a_column_of_row_ids_does_not_change_a_runs_identity(csv, tiny_model, tmp_path):
    columns = {"base_answer": [" Tom"] * 2, "row_id": ["5", "6"]}
    both = [mp.Pairs.read(csv(**columns)), mp.Pairs(**PROMPTS, columns=columns)]
    assert fingerprint(both[0]) == fingerprint(both[1]) != fingerprint(both[0][:1])
    for pairs in both:  # another identity would be refused
        mp.Run(tiny_model("gpt2"), pairs.base).measure(mp.log_prob("base_answer"), out=tmp_path / "run")


def chat(text):
    return [{"role": "system", "content": "It's } {\n"}, {"role": "user", "content": text, "name": None}]


CHATS = {side: list(map(chat, texts)) for side, texts in PROMPTS.items()}
PRINTERS = [repr, json.dumps, lambda x: json.dumps(x, indent=1), lambda x: str(np.array(x)), lambda x: repr(tuple(x))]


@pytest.mark.parametrize("printed", PRINTERS)
def test_messages_survive_a_csv_and_the_line_says_so(printed, csv, capsys):
    cells = {side: list(map(printed, chats)) for side, chats in CHATS.items()}
    path = csv(**cells, base_answer=" a", donor_answer=" b")
    for source in (path, pd.read_csv(path)):
        assert contents(mp.Pairs.read(source)) == CHATS["base"]
        assert '"base" as base (chat messages)' in capsys.readouterr().err
    assert contents(mp.Pairs.read(path, rename=AS_TEXT)) == cells["base"]


@pytest.mark.parametrize("content", ["f()", "b''", "[" * 70 + "]" * 70, "[" * 900, "-" * 900, repr("long" * 300)])
def test_messages_that_cannot_be_read_within_the_limits_get_a_warning(content, csv, monkeypatch):
    monkeypatch.setattr(chat_cells, "MOST_PRINTED", 1000)
    text = f"[{{'role': 'user', 'content': {content}}}]"
    with pytest.warns(mp.MechplanWarning, match="looks like chat messages, and is read as text"):
        assert contents(mp.Pairs.read(csv(base=text))) == [text] * 2


def test_printed_messages_stay_text_in_json():
    rows = [{"base": repr(chat("a")), "donor": "b"}]
    with pytest.warns(mp.MechplanWarning, match="Give a real list"):
        assert contents(mp.Pairs.read(rows)) == [rows[0]["base"]]


def test_a_prompt_of_numbers_is_text_until_its_column_says_otherwise(csv):
    path = csv(base=[[1, 2], [3, 4]], donor=[[1, 3], [3, 5]], base_answer=[7, 8], donor_answer=[[9], [6]])
    with pytest.warns(mp.MechplanWarning) as caught:
        assert contents(mp.Pairs.read(path)) == ["[1, 2]", "[3, 4]"]
    assert sum("base=base_ids,donor=donor_ids" in str(one.message) for one in caught) == 1
    assert contents(mp.Pairs.read(path, rename=AS_TEXT)) == ["[1, 2]", "[3, 4]"]
    pairs = mp.Pairs.read(path, rename={side: f"{side}_ids" for side in PROMPTS})
    assert contents(pairs) == [(1, 2), (3, 4)]
    assert scored(pairs) + scored(pairs, "donor_answer") == tokens([7], [8], [9], [6])


def test_an_answer_follows_a_prompt_that_is_renamed_as_text():
    frame = pd.DataFrame({"clean": ["a"], "corrupted": ["b"], "correct_idx": [5], "incorrect_idx": [6]})
    pairs = mp.Pairs.read(frame, rename={"clean": "donor_text", "corrupted": "base_text"})
    assert (contents(pairs), scored(pairs)) == (["b"], tokens([6]))


def test_whole_numbers_among_fractions_are_text():
    with pytest.warns(mp.MechplanWarning, match="dtype=str"):
        pairs = mp.Pairs.read(pd.DataFrame(PROMPTS | {"base_answer": [1.5, 2.0]}))
    assert scored(pairs) == tokens(["1.5"], ["2.0"])


def test_two_columns_of_one_name_are_refused_or_named(tmp_path):
    frame = pd.DataFrame(PROMPTS | {"base_answer": " a", "Base Answer": " b"})
    with pytest.raises(mp.InputError, match='"base_answer" and "Base Answer" are both'):
        mp.Pairs.read(frame)
    frame.to_json(tmp_path / "pairs.json")
    with pytest.warns(mp.MechplanWarning, match="the last is used.*2 of the 2 rows"):
        assert scored(mp.Pairs.read(tmp_path / "pairs.json")) == tokens([" b"], [" b"])


def test_a_repeated_answer_gets_a_warning_that_says_how_it_counts():
    table = PROMPTS | {"base_answer": [[" a", " a"], " b"]}
    with pytest.warns(mp.MechplanWarning, match="added twice"):
        assert scored(mp.Pairs(**table)) == tokens([" a", " a"], [" b"])
    with pytest.warns(mp.MechplanWarning, match="counts once"):
        assert scored(mp.Pairs.read(pd.DataFrame(table))) == tokens([" a"], [" b"])
