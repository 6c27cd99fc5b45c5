"""Figures for a paper, and results that subtract."""

import io
import zipfile
from pathlib import Path

import matplotlib
import numpy as np
import plotly.express as px
import plotly.graph_objects as go
import pytest
import tiny
from matplotlib.figure import Figure
from scipy.stats import ttest_rel
from typer.testing import CliRunner

import mechplan as mp
from mechplan.cli.main import app
from mechplan.views import traces

matplotlib.use("agg")
RELEASED = Path(__file__).parents[1] / "fixtures" / "released" / "0.1.0"
HOSTILE = r"$\frac{1$ <b>&amp;</b>"


def result(shape=(3, 4), count=12, seed=0, axes=("layer", "head"), gap=2.0):
    random = np.random.default_rng(seed)
    labels = {name: range(size) for name, size in zip(axes, shape, strict=False)} | {"example": range(count)}
    return mp.Result.from_arrays(
        random.normal(size=(*shape, count)), labels, np.zeros(count), random.normal(gap, 0.3, count)
    )


def axes():
    return Figure().add_subplot()


def test_a_heatmap_a_curve_and_bars_hold_the_results_numbers():
    grid, line = result(), result((5,))
    np.testing.assert_allclose(grid.figure().data[0].z, grid.effect)
    (mesh,) = grid.plot().collections
    np.testing.assert_allclose(mesh.get_array(), grid.effect)
    assert mesh.norm.vmin == -mesh.norm.vmax and mesh.axes.get_ylabel() == "layer"
    drawn = line.plot(axes())
    np.testing.assert_allclose(drawn.lines[0].get_xydata(), np.c_[range(5), line.effect])
    np.testing.assert_allclose(drawn.patches[0].get_xy()[:5, 1], line.estimate.low)
    named = mp.Result.from_arrays(line.values.values[:2], {"edit": [HOSTILE, "b"], "example": range(12)})
    drawn = named.plot(axes())
    np.testing.assert_allclose([bar.get_width() for bar in drawn.patches], named.effect)
    assert drawn.get_yticklabels()[0].get_text().replace(r"\$", "$") == HOSTILE
    drawn.figure.savefig(io.BytesIO())  # which would fail on it as mathematics


@pytest.mark.parametrize("shape", [(), (2, 2, 2), (400, 300)])
def test_every_shape_of_result_has_a_figure(shape):
    found = result(shape, 4, axes="abc")
    assert isinstance(found.figure(), go.Figure) and len(found.plot(axes()).patches) == min(40, np.prod(shape))


@pytest.mark.parametrize(("name", "start"), [("fig.pdf", b"%PDF"), ("fig.SVG", b"<?xml"), ("fig.png", b"\x89PNG")])
def test_a_pictures_name_gets_a_picture(name, start, tmp_path):
    for thing in (
        result(),
        mp.Circuit([(9, 9, HOSTILE)], [0]),
        mp.Circuit(edges=[("8.6", "9.9 q")]),
        mp.Report("", [result()]),
    ):
        thing.save(tmp_path / "new" / name)
        assert (tmp_path / "new" / name).read_bytes().startswith(start)


def test_attention_is_drawn_from_zero_and_for_chosen_heads(tiny_model, tmp_path):
    model = tiny_model("llama")
    weights = mp.attribute_heads(model, tiny.pairs(), method="attention")
    assert weights.figure().data[0].zmin == 0 and weights.plot(axes()).collections[0].norm.vmin == 0
    run = mp.Run(model, tiny.BASES).edit(mp.patch(mp.resid(1, 2), 0))
    view = mp.attention(run, [(2, 1), (0, 3)], example=1)
    (block,) = mp.Report("Mine", [view]).blocks
    assert block["props"]["headLabels"] == ["2.1", "0.3"] and "iframe" in view._repr_html_()
    np.testing.assert_allclose(block["props"]["attention"][0], run.read(mp.pattern(2, 1))[1][:, 0], atol=1e-4)
    assert view.save_figures(tmp_path / "attention.svg") == [tmp_path / "attention.svg"]
    assert run.top_tokens().save_figures(tmp_path / "lens.pdf")


@pytest.mark.parametrize("name", ["discover", "rhyme", "reasoning", "belief", "probe", "memory"])
def test_every_figure_of_a_saved_report_prints(name, tmp_path, recwarn):
    zipfile.ZipFile(RELEASED / f"{name}.zip").extractall(tmp_path)
    (folder,) = tmp_path.glob("runs/*")
    count = sum(block["kind"] in ("figure", "circuitsvis") for block in mp.Report.load(folder).blocks)
    ended = CliRunner().invoke(app, ["report", str(folder), "--figures", "pdf"])
    assert ended.exit_code == 0 and "left out" not in ended.output, ended.output
    assert (folder / "figures.pdf").read_bytes().count(b"/Type /Page ") == count > 0


def test_a_figure_that_cannot_be_printed_is_named(tmp_path):
    with pytest.warns(mp.MechplanWarning, match='"pie"'):
        files = mp.Report("", [go.Figure(go.Pie(values=[1])), result(), result()]).save_figures(tmp_path / "f.svg")
    assert [file.name for file in files] == ["f-1.svg", "f-2.svg"]
    with pytest.raises(mp.InputError, match="no figure"):
        mp.Report("", ["words"]).save_figures(tmp_path / "none.pdf")


@pytest.mark.parametrize(
    "figure",
    [
        px.bar(x=["a", "a", "b"], y=[1, 2, 3]),
        px.bar(x=["a", "b"], y=[1, 2], color=[0.1, 0.9]),
        px.imshow(np.eye(3), x=["the", "cat", "the"]),
        px.imshow(np.eye(2), text_auto=True),
        go.Figure(go.Heatmap(z=[[1, 2]], reversescale=True)),
        go.Figure(go.Scatter(y=[1, 2], x0=5, dx=2)),
        go.Figure(go.Scatter(y=[1, 2], line_shape="hv")),
        go.Figure(go.Scatter(y=[1, 2], line_color="hsl(120, 50%, 50%)")),
        go.Figure(go.Scatter(y=[1, 2], error_y={"type": "constant", "value": 1})),
    ],
)
def test_what_would_be_drawn_wrongly_is_left_out(figure, tmp_path):
    with pytest.warns(mp.MechplanWarning, match="left out"):
        assert len(mp.Report("", [figure, px.line(x=[0, 1], y=[1, 2])]).save_figures(tmp_path / "f.svg")) == 1


def test_panels_keep_their_titles_and_a_curve_is_in_order():
    rows = {"x": [0, 1] * 3, "y": [0, 1, 0, 2, 0, 3], "k": list("aabbcc")}
    (block,) = mp.Report("", [px.line(rows, x="x", y="y", facet_col="k", facet_col_wrap=2)]).blocks
    panels = traces.panels(Figure(), block["figure"])
    traces.draw(block["figure"], panels)
    assert {ax.get_title(): ax.lines[0].get_ydata()[1] for ax in panels} == {"k=a": 1, "k=b": 2, "k=c": 3}
    unsorted = mp.Result.from_arrays(np.array([[0.0, 0], [8, 8], [2, 2]]), {"strength": [0, 4, 1], "example": [0, 1]})
    assert unsorted.plot(axes()).lines[0].get_xydata().tolist() == [[0, 0], [1, 2], [4, 8]]


def test_positions_subtract_only_where_they_are_the_same_tokens(tiny_model):
    first, second = (mp.patch_residual(tiny_model("llama"), tiny.pairs(prepend_bos=x)[:1]) for x in (True, False))
    assert (first - first).provenance["labels"] == first.provenance["labels"]
    with pytest.raises(mp.InputError, match="Position 0 is '<s>' in one result and 'When'"):
        first - second


def test_a_difference_is_that_of_the_effects_whatever_the_order_of_examples(tmp_path):
    first, second = result(seed=1), result(seed=2, gap=5)
    turned = mp.Result(*(x.isel(example=slice(None, None, -1)) for x in (second.values, second.base, second.donor)))
    (first - turned).save(tmp_path)
    np.testing.assert_allclose(mp.Result.load(tmp_path).effect, first.effect - second.effect)
    np.testing.assert_allclose((first - turned).interval, (first - second).interval)
    assert not (first - first).interval.values.any() and not (first - first).clear.any()
    plain = [mp.Result(one.values[0, 0]) for one in (first, second)]
    student = ttest_rel(*(one.values for one in plain)).confidence_interval()
    found = (plain[0] - plain[1]).estimate
    assert found.low <= student.low + 1e-9 and found.high - found.low < 1.25 * (student.high - student.low)


@pytest.mark.slow
def test_a_differences_interval_covers_and_gains_from_pairing():
    random, covered, narrower = np.random.default_rng(0), [], []
    for _ in range(300):
        shared, size = random.normal(0, 1, 16), random.normal(1, 0.2, 16)
        first, second = (
            mp.Result.from_arrays(
                scale * (effect * size + 0.3 * shared + random.normal(0, 0.1, 16)),
                {"example": range(16)},
                np.zeros(16),
                scale * (size + random.normal(0, 0.1, 16)),
            )
            for scale, effect in ((3, 0.5), (8, 0.4))
        )
        found = (first - second).estimate
        covered.append(found.low <= 0.1 <= found.high)
        narrower.append(found.high - found.low < first.estimate.high - first.estimate.low)
    assert np.mean(covered) >= 0.93 and np.mean(narrower) > 0.9


def test_results_that_do_not_match_are_refused_or_warned_of(tiny_model):
    for other, words in (
        (result(count=11), "same examples"),
        (result((3,)), "same axes"),
        (mp.Result(result().values), "same units"),
    ):
        with pytest.raises(mp.InputError, match=words):
            result() - other
    with pytest.warns(mp.MechplanWarning, match="cells that both"):
        assert (result() - result((2, 4))).effect.shape == (2, 4)
    ours, theirs, others = (
        mp.Run(tiny_model(family), pairs).measure(mp.logit_diff())
        for family, pairs in (("llama", tiny.pairs().base), ("gpt2", tiny.pairs().base), ("gpt2", tiny.pairs().donor))
    )
    assert (ours - theirs).provenance["prompts"] == ours.provenance["prompts"] == theirs.provenance["prompts"]
    with pytest.warns(mp.MechplanWarning, match="different prompts"):
        ours - others


def test_a_small_panels_labels_are_short_and_apart():
    labels = {"factor": np.linspace(0, 1, 4), "head": range(16), "example": range(2)}
    units = {"units": "change in donor_answer - base_answer, which is long"}
    figure = Figure((7, 3), layout="constrained")
    ax = mp.Result.from_arrays(np.ones((4, 16, 2)), labels, provenance=units).plot(figure.subplots(1, 2)[0])
    figure.draw_without_rendering()
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["0.0", "0.3333", "0.6667", "1.0"]
    boxes = [tick.get_window_extent() for tick in ax.get_xticklabels()]
    assert all(left.x1 + 2 < right.x0 for left, right in zip(boxes, boxes[1:], strict=False))
    assert figure.axes[-1].yaxis.label.get_window_extent().height < figure.bbox.height


def test_another_pictures_name_gets_the_numbers_and_a_warning(tmp_path):
    with pytest.warns(mp.MechplanWarning, match="not a picture"):
        result().save(tmp_path / "heads.eps")
