"""The toolkit as the writer of a study meets it."""

import numpy as np
import pytest
import torch

import mechplan as mp
from mechplan.toolkit import Analysis, Estimate, HeldOutProbe, Intervals, split, with_intervals


@pytest.fixture
def mapped(tiny_model, tmp_path):
    def run(fn, count=24, **how):
        with Analysis.open("mine", tiny_model("gpt2"), [], out=tmp_path) as work:
            return work.map("rows", fn, list(range(count)), **how)

    return run


@pytest.mark.parametrize("sizes", [(16, 8), (8, 16)])
def test_another_size_is_refused_before_anything_is_mixed(sizes, mapped, tmp_path):
    assert mapped(lambda some: {"x": some}, size=sizes[0]) == {"x": list(range(24))}
    saved = sorted(tmp_path.glob("pieces/*"))
    with pytest.raises(mp.InputError, match=f"saved {sizes[0]} items at a time"):
        mapped(lambda some: {"x": some}, size=sizes[1])
    assert sorted(tmp_path.glob("pieces/*")) == saved


def test_a_resumed_map_gives_what_the_first_gave(mapped):
    def fn(some):
        return {
            "floats": [np.nan if x % 3 else x / 2 for x in some],
            "tensor": torch.tensor(some)[:, None].expand(-1, 2),
            "arrays": [np.full(3, x) for x in some],
            "ragged": [torch.ones(x % 3) for x in some],
            "words": np.array([f"w{x}" for x in some]),
            "tables": [{x: (x, np.nan)} for x in some],
        }

    first, again = (mapped(fn, size=8) for _ in range(2))
    np.testing.assert_equal(again, first)
    for found in (first, again):
        assert {name for name, rows in found.items() if isinstance(rows, np.ndarray)} == {"floats", "tensor", "arrays"}
    assert first["arrays"].shape == (24, 3) and np.isnan(first["floats"]).sum() == 16


def test_work_that_has_changed_is_refused(mapped):
    mapped(lambda some: {"x": np.array(some, dtype=float) + 1})
    with pytest.raises(mp.InputError):
        mapped(lambda some: {"x": np.array(some, dtype=float) + 5})


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (np.array, "Return a dict"),
        (lambda some: {"x": np.mean(some)}, "a row for each"),
        (lambda _: {"x": [1]}, "a row"),
    ],
)
def test_what_is_no_row_for_each_item_is_refused(fn, words, mapped):
    with pytest.raises(mp.InputError, match=words):
        mapped(fn)


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray, lambda x: list(torch.as_tensor(x))])
def test_groups_are_the_same_in_any_container(kind):
    groups, values = np.arange(6).repeat(5).tolist(), np.random.default_rng(0).normal(size=30)
    assert Intervals(kind(groups)).mean(values) == Intervals(groups).mean(values)
    np.testing.assert_equal(split(kind(groups), (1, 1)), split(groups, (1, 1)))


def test_a_probe_reads_a_label_and_not_its_groups_own_mark():
    random, groups = np.random.default_rng(0), torch.arange(60).repeat_interleave(4)
    labels, marks = random.integers(2, size=60).repeat(4), random.normal(size=(60, 40)).repeat(4, axis=0)
    assert HeldOutProbe(marks, labels, groups).figures()["gain"].low <= 0
    assert HeldOutProbe(marks + 3 * labels[:, None], labels, groups).figures()["gain"].low > 0


def test_statistics_refuse_what_they_would_get_wrong():
    for call in (
        lambda: Intervals(2).rate([0, 50]),
        lambda: Intervals(50).mean([1, 2]),
        lambda: with_intervals({"n": 3}),
    ):
        with pytest.raises(mp.InputError):
            call()
    assert Intervals(np.int64(3)).mean([1, 2, 3]).value == 2 and str(Estimate(0.92, 0.88, 0.95)) == "0.92 [0.88, 0.95]"
