import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mechplan.core.metrics import Sample
from mechplan.studies.rhyme import judge, rhymes, verse


@pytest.mark.parametrize(
    "pair", ["again pain", "again pen", "midnight light", "eye sky", "won't don't", "table stable", "knight night"]
)
def test_these_rhyme(pair):
    assert rhymes(*pair.split()) and rhymes(*pair.split()[::-1])


@pytest.mark.parametrize("pair", ["night Night", "love move", "singing dancing", "the sea", "time line", "zzxq zzxq"])
def test_these_do_not(pair):
    assert not rhymes(*pair.split()) and not rhymes(*pair.split()[::-1])


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ('he said, "Good night."', "night"),
        ("he said, ‘good night’!", "night"),
        ("he said 'night'", "night"),
        ("into the **Night**.", "night"),
        ("into the _night_ ", "night"),
        ("into the `night`…", "night"),
        ("into the <b>night</b><br/>", "night"),
        ("the pale star-night", "night"),
        ("and then--night", "night"),
        ("when all is o’er.", "o'er"),
        ("I say I won't!", "won't"),
        ("and I'm still singin'", "singin'"),
        ("we met at 9.", "9"),
        ("...", ""),
    ],
)
def test_the_last_word_survives_marks(line, word):
    assert judge.last_word(line) == word


@given(st.sampled_from(verse.WORDS), st.text("\"'“”‘’*_`(", max_size=3), st.text("\"'“”‘’*_`).,;!?— ", max_size=4))
def test_no_mark_round_a_word_changes_it(word, before, after):
    assert judge.last_word(f"about the {before}{word}{after}") == word


def test_each_outcome_is_counted_apart():
    def line(text, finished=True):
        sample = Sample(text)
        sample.finished = finished
        return sample

    lines = [line("a light."), line("a lamp."), line("the Night!"), line("a zzxight"), line("a light", finished=False)]
    assert tuple(judge.outcome(one, "night") for one in lines) == judge.OUTCOMES
    assert judge.outcome(line(""), "night") == "unknown_word"


def test_a_family_is_what_the_judge_accepts():
    family = judge.rhyming_words("again")
    assert {"pain", "pen"} <= set(family) and "again" not in family
    assert all(judge.outcome(f"the {word}", "again") == "rhyme" for word in family if word.isalpha())


def test_our_words_rhyme_within_a_family_and_never_across():
    family_of = {word: number for number, family in enumerate(verse.FAMILIES) for word in family}
    assert len(family_of) == 200
    for first, second in itertools.combinations(verse.WORDS, 2):
        assert rhymes(first, second) == (family_of[first] == family_of[second]), (first, second)
    assert len(set(verse.first_lines())) == 1200
