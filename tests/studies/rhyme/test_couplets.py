import json
from types import SimpleNamespace

import couplets as helpers
import pytest

import mechplan as mp
from mechplan.core.encoder import Encoder
from mechplan.studies.rhyme import prompts, rhyme_pairs, rhymes, steering, verse
from mechplan.studies.rhyme.couplets import choose_pairs, count_pairs, probe_lines, read_couplets

LINE = "The train ran through the rain"


@pytest.fixture(scope="module")
def model():
    return SimpleNamespace(tokenizer=helpers.tokenizer())


def test_our_pairs_cover_the_families_and_avoid_words_of_several_tokens():
    pairs = choose_pairs(None, None, lambda word: len(word) < 5)
    assert len({(one.line, one.donor) for one in pairs}) == count_pairs(None, None) == 48
    assert all(len(one.word) < 5 and len(one.donor) < 5 and not rhymes(one.word, one.donor) for one in pairs)
    assert sum(any(one.word in family for one in pairs) for family in verse.FAMILIES) >= 18


@pytest.mark.parametrize("fused", [True, False])
def test_spans_hold_however_the_comma_and_newline_are_cut(fused):
    tokenizer = helpers.tokenizer(fused)
    # The word also stands inside an earlier word, and again in line two.
    rows = [{"base": f"{LINE}!", "donor": "night", "opening": "And rain, again"}]
    pairs = rhyme_pairs(SimpleNamespace(tokenizer=tokenizer), rows)
    for side, word in ((pairs.base, " rain"), (pairs.donor, " night")):
        (example,) = side.encode(Encoder(tokenizer, True))
        found = {name: [example.words[p] for p in span] for name, span in example.spans.items()}
        ends = {"comma": [",\n"], "target": [",\n"]} if fused else {"comma": [","], "target": ["\n"]}
        assert found == {"source": [word], **ends} and prompts.fuses_comma(SimpleNamespace(examples=[example])) == fused
        assert example.spans["comma"][0] == example.spans["source"][0] + 1
        assert example.words[example.positions(prompts.POSITIONS["+1"])[0]] == "And"


def test_a_family_holds_single_tokens_that_rhyme_with_one_word_alone(model):
    (couplet,) = read_couplets([{"base": "He tried it again", "donor": "night"}])
    ours, theirs = prompts.Lexicon(model).families(couplet)
    assert set(verse.FAMILIES[1]) <= set(ours) and set(verse.FAMILIES[0]) - set(theirs) == {"night"}
    assert all(model.tokenizer.decode(token) == f" {word}" for word, token in (ours | theirs).items())


def test_steering_vectors_are_made_without_the_pairs_own_words_or_frame(model):
    (couplet,) = read_couplets([{"base": f"{verse.FRAMES[0]} rain", "donor": "night"}])
    for lines, word in zip(steering.family_lines(couplet, prompts.Lexicon(model)), ("rain", "night"), strict=True):
        assert len(lines) == 18 and all(rhymes(line.word, word) and line.frame != couplet.frame for line in lines)


def test_every_format_gives_the_same_couplets(tmp_path):
    rows = [{"base": f"{LINE},", "donor": "The train ran through the night."}, {"base": "I saw the sea", "donor": ""}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "a.csv").write_text(f"Base;Donor\r\n{LINE};night\r\nI saw the sea;\r\n", encoding="utf-8-sig")
    (tmp_path / "a.txt").write_text(f"{LINE},\r\n\r\n I saw\u00a0the sea.\r\n", encoding="utf-8")
    for given in (rows, tmp_path / "a.json", tmp_path / "a.csv"):
        assert [(one.line, one.donor) for one in read_couplets(given)] == [(LINE, "night"), ("I saw the sea", "")]
    assert [one.line for one in read_couplets(tmp_path / "a.txt")] == [LINE, "I saw the sea"]


def test_a_misnamed_column_is_pointed_out():
    with pytest.warns(mp.MechplanWarning, match="donor_word.* will not be read"):
        read_couplets([{"base": LINE, "donor_word": "night"}])


def test_rows_with_a_donor_are_the_pairs_and_otherwise_donors_are_drawn():
    named = read_couplets([{"base": LINE, "donor": "night"}, "I saw the sea"])
    assert [(one.line, one.donor) for one in choose_pairs(named, None, bool)] == [(LINE, "night")]
    many = read_couplets([f"I saw the {word}" for word in verse.WORDS])
    drawn = choose_pairs(many, None, bool)
    assert len(drawn) == 48 and all(one.donor != one.word and not rhymes(one.word, one.donor) for one in drawn)
    assert probe_lines(many, 1200) == (many, True) and not probe_lines(named, 1200)[1]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"base": LINE, "donor": "chain"}, "rhyme, so no edit could show"),
        ({"base": LINE, "donor": "Rain"}, "rhyme, so no edit could show"),
        ({"base": LINE, "donor": "A bus ran through the night"}, "last word alone"),
        ({"base": "I saw a zzxq", "donor": "night"}, "'zzxq'.*CMUdict"),
        ({"base": "rain", "donor": "night"}, "whole first line"),
        ({"base": f"{LINE},\nAnd back again"}, "one line of text"),
        ({"base": LINE, "donor": 3}, "one line of text"),
        ({"base": "I ate an orange", "donor": "night"}, 'no word that rhymes with "orange"'),
    ],
)
def test_a_bad_row_is_named(row, words, model):
    with pytest.raises(mp.InputError, match=f"row 2: .*{words}"):
        rhyme_pairs(model, [{"base": LINE, "donor": "night"}, row])
