import shutil
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import mechplan as mp
from mechplan.core.store import arrays
from mechplan.core.store.folder import read_tensors, write_tensors
from mechplan.results import drawing

needs_maps = pytest.mark.skipif(sys.platform == "win32", reason="files are not mapped on Windows")


def result_of(*shape, names=("sender", "receiver"), label=str, **facts):
    random = np.random.default_rng(0)
    base = random.normal(size=shape[-1])
    values = base + random.normal(size=shape)
    values[random.random(shape[:-1]) < 0.3] = np.nan
    axes = {name: [label(i) for i in range(size)] for name, size in zip([*names, "example"], shape, strict=True)}
    return mp.Result.from_arrays(values, axes, base, base + 2 + random.random(shape[-1]), facts)


def effect_of(result):
    return (result.values.values - result.base.values).mean(-1) / float((result.donor - result.base).mean())


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(arrays, "LARGE_BYTES", 1000)
    monkeypatch.setattr(arrays, "SLICE_VALUES", 70)


def test_the_library_reads_what_is_written_in_slices(tmp_path, all_large):
    numbers = np.arange(-300, 300).reshape(20, 30)
    given = {code: numbers.astype(code) for code in ["f2", "f4", "f8", ">f4", "i1", "i4", "i8", "u1", "?"]}
    given |= {"turned": numbers.T, "strided": numbers[::3, ::-2], "empty": np.zeros((0, 3)), "one": np.array(1.5)}
    write_tensors(tmp_path / "file", given)
    for found in (safetensors.numpy.load_file(tmp_path / "file"), read_tensors(tmp_path / "file", mapped=True)):
        assert found.keys() == given.keys()
        for name, array in given.items():
            np.testing.assert_array_equal(found[name], array.astype(array.dtype.newbyteorder("=")), strict=True)


@needs_maps
def test_a_mapped_result_and_its_file_never_change_each_other(tmp_path, all_large):
    first = result_of(20, 30, 12)
    first.save(tmp_path / "run")
    held, changed = mp.Result.load(tmp_path / "run"), mp.Result.load(tmp_path / "run")
    assert isinstance(held.values.values.base, np.memmap)
    changed.values.values[:] = 7
    assert mp.Result.load(tmp_path / "run").values.equals(first.values)
    changed.save(tmp_path / "run")
    assert (mp.Result.load(tmp_path / "run").values == 7).all()
    result_of(2, 2, 2).save(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    assert held.values.equals(first.values)


def test_a_large_file_that_was_cut_short_is_refused(tmp_path, all_large):
    result_of(20, 30, 12).save(path := tmp_path / "result.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(mp.InputError, match="can't be read"):
        mp.Result.load(path)


@needs_maps
def test_loading_showing_and_saving_hold_no_copy_of_the_values(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "LARGE_BYTES", 10**6)
    result = result_of(300, 300, 128)
    result.save(tmp_path)
    drawing.blocks(result_of(2, 2, 2))  # plotly imports as it draws
    tracemalloc.start()
    try:
        loaded = mp.Result.load(tmp_path)
        shown = [repr(loaded), drawing.blocks(loaded), loaded.effect]
        loaded.save(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < result.values.nbytes / 3
    np.testing.assert_allclose(shown[-1], effect_of(result), atol=1e-12)


@pytest.mark.parametrize(
    ("shape", "names", "label", "pattern"),
    [
        ((300, 300), ("sender", "receiver"), str, "{} → {}"),
        ((600,), ("part",), str, "part {}"),
        ((30000,), ("position",), int, "position {}"),
        ((20, 20, 20), "abc", int, "a {}, b {}, c {}"),
    ],
)
def test_what_is_too_large_is_drawn_as_its_strongest_cells(shape, names, label, pattern):
    result = result_of(*shape, 12, names=names, label=label)
    figure, caption = drawing.blocks(result)
    (bars,) = figure["figure"]["data"]
    effect = effect_of(result)
    cells = np.unravel_index(np.argsort(-np.abs(effect), axis=None)[:40], shape)
    assert bars["y"] == [pattern.format(*cell) for cell in zip(*cells, strict=True)]
    assert bars["x"] == pytest.approx(effect[cells])
    assert "Only the 40 strongest" in caption["text"] and "estimate" not in vars(result)
    alone = mp.Result(result.values[tuple(axis[0] for axis in cells)], result.base, result.donor).estimate
    assert bars["error_x"]["array"][0] == pytest.approx(alone.high - alone.value)


def test_a_small_result_is_drawn_whole():
    figure, caption = drawing.blocks(result_of(12, 12, 12))
    assert figure["figure"]["data"][0]["type"] == "heatmap" and "strongest" not in caption["text"]


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"precision": "TF32", "noise_floor": 0.0123}, "Rounding in TF32 moves one example's metric by about 0.012."),
        ({"noise_floor": 0.0}, "In bfloat16, an edit that changes nothing moves the metric by up to 0."),
    ],
)
def test_the_noise_floor_is_stated(facts, words):
    result = result_of(2, 2, 12, dtype="bfloat16", **facts)
    assert repr(result).endswith(words) and words in drawing.blocks(result)[1]["text"]
    assert "moves" not in repr(result_of(2, 2, 12, dtype="float32"))


@pytest.mark.acceptance
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_edge_scores_of_a_large_shape_take_little_memory_and_a_small_page():
    from benchmarks import edges, harness

    used = harness.apart(edges.measured, 62, 32)
    assert used.peak - used.start < 0.75 * used.values
    assert used.peak < edges.MOST_MEMORY and used.page < edges.MOST_PAGE
