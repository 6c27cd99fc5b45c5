"""Pairs under other names, as ids and as sets, from DataFrames and Parquet, and with bad rows."""

import json
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import mechplan as mp
from mechplan.core.answer_cells import written_list
from mechplan.core.store import tables

PROMPTS = {"base": ["a b", "c d"], "donor": ["a c", "c e"]}
TEXTS = {**PROMPTS, "base_answer": [" x", " y"], "donor_answer": [" z", " w"]}
IDS = {**PROMPTS, "base_answer": [5, 6], "donor_answer": [7, 8]}
SETS = {**PROMPTS, "base_answer": [[" x", " it's"], " y"], "donor_answer": [[" z", "é,"], [" w", "0", "01"]]}


def held(pairs):
    rows = pairs.base.rows
    answers = {name: [row.columns[name] for row in rows] for name in TEXTS if name in rows[0].columns}
    return {"base": [row.content for row in rows], "donor": [row.content for row in pairs.donor.rows], **answers}


def named(table, names, **more):
    return pd.DataFrame(dict(zip(names.split(), table.values(), strict=True)) | more)


@pytest.fixture
def read_csv(tmp_path):
    def read(frame, **options):
        pd.DataFrame(frame).to_csv(tmp_path / "pairs.csv", index=False)
        return mp.Pairs.read(tmp_path / "pairs.csv", **options)

    return read


LAYOUTS = [
    (IDS, "clean corrupted correct_idx incorrect_idx", {"corrupted_hard": ["p", "q"]}),
    (IDS, "clean corrupted clean_answer_idx corrupted_answer_idx", {"label": [0, 1]}),
    (IDS, "clean corrupted country_idx corrupted_country_idx", {"country": ["A", "B"], "corrupted_country": "C"}),
    (IDS, "clean corrupted answers_idx corrupted_answers_idx", {"answers": "['a']", "corrupted_answers": "['b']"}),
    (IDS, "base donor base_answer_id donor_answer_id", {}),
    (TEXTS, "clean corrupt answers wrong_answers", {}),
    (TEXTS, "clean_prefix patch_prefix clean_answer patch_answer", {"base_id": [1, 2]}),
    (PROMPTS, "clean corrupted", {"plural": [0, 1], "label": [1, 0], "correct": [1, 1]}),
]


@pytest.mark.parametrize(("table", "names", "others"), LAYOUTS, ids=[names for _, names, _ in LAYOUTS])
def test_other_tools_columns_are_taken_and_one_line_says_how(table, names, others, read_csv, capsys):
    pairs = read_csv(named(table, names, **others))
    assert held(pairs) == table
    assert set(others) <= set(pairs.base.rows[0].columns)
    (line,) = capsys.readouterr().err.splitlines()
    assert all(f'"{theirs}" as {ours}' in line for theirs, ours in zip(names.split(), table, strict=True))
    assert ("token ids" in line) == (table is IDS)


def test_our_own_names_come_first_and_need_no_word(read_csv, capsys):
    assert held(read_csv({**TEXTS, "clean": "x", "base_answer_id": 3, "correct": 1, "incorrect": 0})) == TEXTS
    assert capsys.readouterr().err == ""


def test_a_renamed_column_comes_before_a_guess(read_csv):
    frame = named(IDS, "Prompt hard yes_idx no", corrupted="other")
    rename = {"Prompt": "base", "hard": "donor", "yes_idx": "base_answer", "no": "donor_answer_id"}
    assert held(read_csv(frame, rename=rename)) == IDS


@pytest.mark.parametrize("rename", [{"clean": "donor", "corrupted": "base"}, {"corrupted": "base"}, {"clean": "donor"}])
def test_an_answer_follows_its_prompt_to_the_other_side(rename, read_csv, capsys):
    frame = named(IDS, "corrupted clean incorrect_idx correct_idx")
    assert held(read_csv(frame, rename=rename)) == IDS
    assert "The clean prompt is the one edited" not in capsys.readouterr().err
    read_csv(frame)
    assert "The clean prompt is the one edited" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["label", "correct_idx"])
def test_a_start_year_becomes_the_later_and_the_earlier_years(column, read_csv, capsys):
    texts = {"clean": ["From 1297 to 12", "From 1502 to 15"], "corrupted": ["From 1201 to 12", "From 1501 to 15"]}
    found = held(read_csv({**texts, column: [97, 2]}))
    assert found["base_answer"][0] == ["98", "99"] and found["donor_answer"][1] == ["00", "01", "02"]
    assert "as a year" in capsys.readouterr().err
    assert "base_answer" not in held(read_csv({**texts, column: [1, 0]}))


YEARS = {"clean": ["From 1297 to 12"] * 3, "corrupted": ["From 1201 to 12"] * 3}
REFUSED = [
    ({**YEARS, "label": ["97", "97", ""]}, None, "row 3: .* Give a year"),
    ({**PROMPTS, "base_answer_id": ["14.000", "15"]}, None, "row 1: .* may mean thousands"),
    (named(PROMPTS, "one two"), None, 'lacks the columns base and donor.*rename={"COLUMN": "base"}'),
    (named(PROMPTS, "one two"), {"base": "one"}, 'no column "base" to rename'),
    ({**TEXTS, "other": "x"}, {"other": "donor"}, 'would both be "donor"'),
    (TEXTS, ["base"], "rename gives each column"),
    (named(PROMPTS, "clean corrupt", corrupted="x"), None, "could be the donor"),
    (named(TEXTS, "clean corrupt correct_idx incorrect_idx"), None, "row 1: .* is read as token ids"),
    ({**PROMPTS, "base_answer_id": [1.5, 2]}, None, "row 1: .* 1 of the 2 rows can't be used"),
    ({**PROMPTS, "answers": [[[0], [1]]] * 2, "wrong_answers": [[[1], [0]]] * 2}, None, "for each position"),
]


@pytest.mark.parametrize("first", ["```json", "// exported"])
def test_json_under_a_fence_or_a_comment_is_refused_as_json(first, tmp_path):
    (tmp_path / "pairs.json").write_text(first + '\n[{"base": "a", "donor": "b"}]')
    with pytest.raises(mp.InputError, match="line 1: this is not valid JSON"):
        mp.Pairs.read(tmp_path / "pairs.json")


@pytest.mark.parametrize(("frame", "rename", "words"), REFUSED)
def test_what_cannot_be_read_rightly_is_refused(frame, rename, words, read_csv):
    with pytest.raises(mp.InputError, match=words):
        read_csv(frame, rename=rename)


@pytest.mark.parametrize("table", [TEXTS, SETS, PROMPTS], ids=["texts", "sets", "no answers"])
@pytest.mark.parametrize("orient", ["columns", "records", "split", "index", "table"])
def test_every_json_that_pandas_writes_is_read(table, orient, tmp_path):
    pd.DataFrame(table).to_json(tmp_path / "pairs.json", orient=orient)
    assert held(mp.Pairs.read(tmp_path / "pairs.json")) == table


ID_SETS = {**PROMPTS, "base_answer": [[1, 2], [3, 4, 5]], "donor_answer": [[6, 7], [8, 9]]}
TOKENS = {**IDS, "base": [(1, 2), (3, 4, 5)], "donor": [(1, 3), (3, 4, 6)]}


@pytest.mark.parametrize("table", [TEXTS, IDS, ID_SETS, TOKENS], ids=["texts", "ids", "sets of ids", "tokens"])
def test_a_dataframe_and_its_parquet_keep_their_types(table, tmp_path):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame(table, index=[7, 3])
    frame.to_parquet(tmp_path / "pairs.parquet")
    sources = [frame, frame.to_dict("records"), tmp_path / "pairs.parquet", pd.read_parquet(tmp_path / "pairs.parquet")]
    assert [held(mp.Pairs.read(source)) for source in sources] == [table] * 4


def test_ids_that_a_gap_made_floats_are_still_ids():
    frame = pd.DataFrame({**IDS, "base_answer": [np.nan, 6]})
    with pytest.warns(mp.MechplanWarning, match='Left out 1 of 2 rows.*row 1: "base_answer" is empty'):
        assert held(mp.Pairs.read(frame, drop_bad_rows=True))["base_answer"] == [6]


def test_parquet_names_its_package_where_that_is_missing(tmp_path, monkeypatch):
    (tmp_path / "pairs.parquet").write_bytes(b"PAR1\x15\0")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(mp.InputError, match="pip install pyarrow"):
        mp.Pairs.read(tmp_path / "pairs.parquet")


@pytest.mark.parametrize("table", [SETS, ID_SETS], ids=["texts", "ids"])
def test_lists_survive_a_csv(table, read_csv):
    assert held(read_csv(table)) == table


@given(
    st.lists(st.text(st.sampled_from("a 0,'\"[]\\\né😀"), min_size=1), min_size=1)
    | st.lists(st.integers(0, 10**6), min_size=1)
)
def test_a_list_is_read_however_it_was_printed(entries):
    array = np.array(entries)
    for text in (repr(entries), json.dumps(entries), repr(tuple(entries)), str(array), repr(list(array))):
        assert written_list(text) == entries


@pytest.mark.filterwarnings("ignore::mechplan.MechplanWarning")
@pytest.mark.parametrize("text", ["[1]", " [1, 2]", "[MASK]", "('a')", "[]", "007", "{}"])
def test_text_that_is_no_set_stays_text(text, read_csv):
    assert held(read_csv({**TEXTS, "base_answer": text}))["base_answer"] == [text] * 2


def test_each_kind_of_warning_comes_once_with_a_count(read_csv):
    frame = {"base": ["a ", "b ", "c\xa0d"], "donor": ["x ", "y ", "z"], "base_answer": ["p", "['q', 'r']", "[s, t]"]}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pairs = read_csv({**frame, "donor_answer": "u"})
    spaces, unquoted, unbroken = (str(one.message) for one in caught)
    assert "row 1: the prompts end in a space" in spaces and "2 of the 3 rows" in spaces
    assert "lack quotes" in unquoted and "no-break" in unbroken and "1 of the 3 rows" in unbroken
    assert held(pairs)["base_answer"] == [" p", [" q", " r"], "[s, t]"]


def test_bad_rows_are_counted_and_can_be_left_out(read_csv):
    frame = {"base": ["a", "b", "c", "d"], "donor": ["x", "b", "y", "z"], "base_answer": [" p", " p", "", " p"]}
    with pytest.raises(mp.InputError, match="row 2: .* both 'b'.* 2 of the 4 rows .*--drop-bad-rows"):
        read_csv(frame)
    with pytest.warns(mp.MechplanWarning, match="Left out 2 of 4 rows"):
        assert [row.id for row in read_csv(frame, drop_bad_rows=True).base.rows] == ["1", "4"]


def test_pairs_that_do_not_line_up_are_counted_and_can_be_left_out(tiny_model):
    model = tiny_model("llama")
    pairs = tiny.pairs(donor=[tiny.DONORS[0] + " the", tiny.DONORS[1], "Then Sid"])
    for method in (mp.patch_heads, mp.score_edges):
        with pytest.raises(mp.InputError, match=r"row 1: .*2 of the 3 rows.*pairs.aligned\(model\)"):
            method(model, pairs)
    for owner in (model, model.tokenizer):
        with pytest.warns(mp.MechplanWarning, match="Left out 2 of 3 rows"):
            kept = pairs.aligned(owner)
        assert held(kept) == held(tiny.pairs()[1]) and kept.base.rows[0].id == "2"
    assert held(pickle.loads(pickle.dumps(kept))) == held(kept)


def test_a_path_may_start_at_home(read_csv, tmp_path, monkeypatch):
    read_csv(TEXTS)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert held(mp.Pairs.read("~/pairs.csv")) == TEXTS


WRITERS = {
    "lines.csv": lambda frame, path: frame.to_csv(path),
    "lines.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "records.json": lambda frame, path: frame.to_json(path, orient="records"),
    "columns.json": lambda frame, path: frame.to_json(path),
    "wrapped.json": lambda frame, path: frame.to_json(path, orient="table"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_limit_counts_rows_and_not_lines_or_commas(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 10)
    frame = pd.DataFrame({"base": ["a,\n{b},"] * 11, "donor": "c"})
    WRITERS[name](frame[:10], tmp_path / name)
    assert len(mp.Pairs.read(tmp_path / name)) == 10
    WRITERS[name](frame, tmp_path / name)
    with pytest.raises(mp.InputError, match="over 10 rows"):
        mp.Pairs.read(tmp_path / name)


CAPPED = """
import resource, sys
import mechplan as mp
resource.setrlimit(resource.RLIMIT_AS, (1_500_000_000,) * 2)
mp.Pairs.read(sys.argv[1])
"""
HUGE = {
    "pairs.csv": ("base,donor,base_answer,donor_answer\n", "The old king left,The old queen left, he did, she did\n"),
    "pairs.jsonl": ("", '{"base":"aa","donor":"bb","base_answer":"cc","donor_answer":"dd"}\n'),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize("name", HUGE)
def test_millions_of_rows_are_refused_before_they_fill_memory(name, tmp_path):
    header, row = HUGE[name]
    (tmp_path / name).write_text(header + row * 3_900_000)
    ended = subprocess.run([sys.executable, "-c", CAPPED, tmp_path / name], capture_output=True, text=True)
    (tmp_path / name).unlink()
    assert "has over 1,000,000 rows" in ended.stderr
