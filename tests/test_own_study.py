"""The study in docs/own-study.md, run as it is printed."""

import re
from pathlib import Path

import pytest

import mechplan as mp

PAGE = (Path(__file__).parents[1] / "docs" / "own-study.md").read_text()
CODE, PRINTED = re.findall(r"^```\w*\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)


@pytest.fixture
def page():
    names = {"__name__": "number"}
    exec(CODE, names)
    return names


def test_it_is_short_and_uses_public_names():
    assert len(CODE.splitlines()) <= 60
    assert set(re.findall(r"(?:import|from) (mechplan\S*)", CODE)) == {"mechplan", "mechplan.toolkit"}


def test_it_goes_on_after_a_stop(page, tiny_model, tmp_path, monkeypatch):
    model = tiny_model("gpt2")
    whole = page["study_number"](model, 1)
    read, counts = mp.read_features, []

    def stopping(run, sites):
        counts.append(len(run))
        if len(counts) == 3:
            raise KeyboardInterrupt
        return read(run, sites)

    monkeypatch.setattr(mp, "read_features", stopping)
    with pytest.raises(KeyboardInterrupt):
        page["study_number"](model, 1, out=tmp_path)
    resumed = page["study_number"](model, 1, out=tmp_path)
    assert [count for count in counts[3:] if count > 1] == [64, 48]
    assert resumed.read == whole.read and resumed.moved == pytest.approx(whole.moved, abs=1e-5)
    assert mp.Report.load(tmp_path).finding == resumed.finding
    assert "Reading the number" in (tmp_path / "report.html").read_text()
    with pytest.raises(mp.InputError, match="layer"):
        page["study_number"](model, 0, out=tmp_path)


def test_random_weights_give_no_finding(page, tiny_model):
    assert page["study_number"](tiny_model("gpt2"), 1).verdict != "used"


@pytest.mark.slow
def test_it_prints_what_the_page_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(CODE, {"__name__": "__main__"})
    assert capsys.readouterr().out.split() == PRINTED.split()
