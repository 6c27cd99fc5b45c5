import io
from unittest import mock

import browser
import numpy as np
import pytest
import tiny
from IPython.core.formatters import DisplayFormatter
from matplotlib.image import imread

import mechplan as mp
from mechplan import views

MARKUP = "</script><img src=x onerror=alert(1)><!--<b>bold</b> "


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    words = tiny.tokenizer()
    words.add_tokens([MARKUP])  # whole, so that it reaches the views in one piece
    model = mp.load(tiny.save("llama", tmp_path_factory.mktemp("model"), words))
    pairs = tiny.pairs(base=[MARKUP + text for text in tiny.BASES], donor=[MARKUP + text for text in tiny.DONORS])
    out = tmp_path_factory.mktemp("run")
    mp.find_handoff(model, pairs, heads=[(0, 1), (1, 2)], force=True, out=out)
    return out


def test_a_report_holds_each_library_once(folder):
    page = (folder / "report.html").read_text()
    assert page.count("* plotly.js v") == page.count("var CircuitsVis") == 1


@pytest.mark.slow
def test_a_report_draws_offline_and_markup_stays_text(folder):
    with browser.opened(folder / "report.html") as page:
        page.wait_for_selector(".circuitsvis canvas")
        assert page.locator(".figure").count() == page.locator(".figure .plot-container").count() >= 2
        assert page.locator(".figure .scatterlayer .point").count() >= 6
        assert "onerror=alert(1)" in page.locator(".circuitsvis").inner_text()
        page.get_by_text("3 of 3 pairs").click()
        assert MARKUP + tiny.BASES[0] in page.locator("main").inner_text()
        assert page.locator("main img, main b").count() == 0


@pytest.mark.slow
def test_markup_in_coloured_text_stays_text(tmp_path):
    report = mp.Report(MARKUP, [views.coloured_tokens([MARKUP, "a &amp; b"], [0.2, 0.9])], finding=MARKUP)
    with browser.opened(report.write_html(tmp_path / "page.html")) as page:
        page.wait_for_selector(".circuitsvis span")
        shown = page.locator(".circuitsvis").inner_text().replace("\xa0", " ")
        assert MARKUP.strip() in shown and "a &amp; b" in shown
        assert page.locator("main img, main b").count() == 0


def displayed(thing):
    """The forms that a notebook keeps."""
    with mock.patch("IPython.display.display") as published:
        forms, _ = DisplayFormatter().format(thing)
    return forms or published.call_args.args[0]


def marked_up():
    axes = {"layer": [0, 1], "position": ["<b>source</b>", "$x^$ 目标"], "example": ["1", "2"]}
    return mp.Result.from_arrays(np.arange(8.0).reshape(2, 2, 2), axes, provenance={"title": MARKUP * 3})


def test_a_notebook_gets_a_small_picture_of_a_result_and_a_page_of_a_report(folder):
    cube = mp.Result.from_arrays(np.ones((2, 2, 2, 2)), dict.fromkeys(["a", "b", "c", "example"], range(2)))
    unmeasured = mp.Result.from_arrays(np.full(2, np.nan), {"example": range(2)})
    reports = [mp.Report.load(folder), mp.Report("", ["Words \ud800."])]
    for shown in (marked_up(), cube, unmeasured, mp.Circuit(heads=[(0, 1)]), *reports):
        forms = displayed(shown)
        assert ("text/html" in forms) == isinstance(shown, mp.Report)
        picture = shown._repr_png_()
        assert "image/png" in forms and len(picture) < 250_000
        assert imread(io.BytesIO(picture))[..., :3].min() < 0.5
    assert marked_up()._repr_html_().startswith("<div><iframe")


def test_a_reports_picture_has_its_tables_and_no_heading_without_its_figure():
    def height(*parts):
        return imread(io.BytesIO(mp.Report("A title", parts)._repr_png_())).shape[0]

    three = [marked_up()] * 3
    assert height(views.table(["a"], [[1]])) > height(views.table(["a"], [[1]], fold="More")) == height()
    assert height(*three, views.heading("Last"), "Words.", marked_up()) == height(*three)
    assert height(*three, views.heading("Last"), "Words.") > height(*three)


@pytest.mark.slow
def test_a_result_in_a_report_is_interactive_and_its_title_clears_the_toolbar(tmp_path):
    (tmp_path / "cell.html").write_text(mp.Report("", [marked_up(), marked_up()])._repr_html_())
    with browser.opened(tmp_path / "cell.html") as page:
        frame = page.frame_locator("iframe")
        frame.locator(".heatmaplayer image").nth(1).wait_for()
        assert "<b>source</b>" in frame.locator(".xtick").all_text_contents()
        assert frame.locator(".title").first.text_content() == MARKUP * 3
        title, toolbar, figure = (frame.locator(x).first.bounding_box() for x in (".title", ".modebar", ".figure"))
        assert title["y"] + title["height"] <= toolbar["y"]
        assert figure["y"] + figure["height"] + 20 < frame.locator(".title").nth(1).bounding_box()["y"]
