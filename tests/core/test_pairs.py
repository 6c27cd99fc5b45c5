import csv
import gzip
import io
import json

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import mechplan as mp
from mechplan.core.store import files

HEADER = ["base", "donor", "base_answer", "donor_answer"]
ROWS = [
    ["Zoë met Al; then, Al left", "Zoë met Al; then, Zoë left", " Zoë", " Al"],
    ['a "b"\nc', 'a "d"\nc', " 1", " 2"],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    pairs = mp.Pairs.read(tmp_path / name)
    rows = zip(pairs.base.rows, pairs.donor.rows, strict=True)
    return [[a.content, b.content, a.columns["base_answer"], a.columns["donor_answer"]] for a, b in rows]


SPREADSHEET = [
    ["My pairs", "", "", ""],
    [""] * 4,
    ["Base", "Donor ", "Base Answer", "donor-answer"],
    ROWS[0],
    [""] * 4,
    [],
    ROWS[1],
]
SAVED = {
    "clean.csv": as_csv([HEADER, *ROWS]),
    "tabs.tsv": as_csv([HEADER, *ROWS], delimiter="\t"),
    "sheet.csv": as_csv(SPREADSHEET, delimiter=";").encode("utf-8-sig"),
    "sep.csv": "sep=;\r\n" + as_csv([HEADER, *ROWS], delimiter=";"),
    "typed.csv": as_csv([HEADER, *ROWS], delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "windows.csv": as_csv([HEADER, *ROWS]).encode("cp1252"),
    "unicode.txt": as_csv([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"pairs": RECORDS}),
    "columns.json": json.dumps({name: [row[name] for row in RECORDS] for name in HEADER}),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "lines.jsonl.gz": gzip.compress("\r\n".join(map(json.dumps, RECORDS)).encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    assert read(tmp_path, name, SAVED[name]) == ROWS


def test_any_text_survives_a_csv(tmp_path):
    words = st.text(st.sampled_from("ab ,;\t\"'\n=é中"), max_size=8)

    @given(words, words, st.sampled_from(",;\t"))
    def check(first, second, delimiter):
        row = [f"{first}x", f"{first}y", f"{second}1", f"{second}2"]
        assert read(tmp_path, "p.csv", as_csv([HEADER, row], delimiter=delimiter)) == [row]

    check()


BAD = {
    "same.csv": (as_csv([HEADER, ROWS[0], ["a", "a", " b", " c"]]), "same.csv, row 2: the base and the donor are both"),
    "blank.csv": (as_csv([HEADER, ["a", "b", "", " c"]]), 'row 1: "base_answer" is empty'),
    "short.csv": (as_csv([HEADER, ["a", "b", " c"]]), 'row 1: "donor_answer" is missing'),
    "comma.csv": (",".join(HEADER) + "\na, b,a, c, x, y", "row 1: found 6 cells"),
    "quote.csv": (",".join(HEADER) + '\n"a,b,c,d\ne,f,g,h', "quote is not closed"),
    "header.csv": ("one,other\na,b", "lacks the columns base"),
    "twice.csv": (as_csv([[*HEADER, "Base"]]), "twice"),
    "none.csv": (as_csv([HEADER]), "no rows"),
    "empty.csv": ("", "is empty"),
    "book.xlsx": (b"PK\x03\x04rest", "workbook"),
    "image.png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
    "cut.jsonl": (json.dumps(RECORDS[0]) + '\n{"base": ', "line 2"),
    "types.json": (json.dumps([{**RECORDS[0], "base": 4}]), "row 1: found 4"),
    "deep.json": ("[" * 100_000, "nested over 64"),
    "cut.gz": (gzip.compress(b"x" * 999)[:-9], "can't be read"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_one_message(name, tmp_path):
    with pytest.raises(mp.InputError, match=BAD[name][1]):
        read(tmp_path, name, BAD[name][0])


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    with pytest.raises(mp.InputError, match="over 1 MB"):
        read(tmp_path, "big.gz", gzip.compress(b" " * 2**21))


def test_columns_must_be_of_one_length():
    with pytest.raises(mp.InputError, match='"donor" has 2 entries for 3 prompts'):
        tiny.pairs(donor=tiny.DONORS[:2])
