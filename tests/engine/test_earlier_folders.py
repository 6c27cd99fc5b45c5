"""Folders in each version of the run's record."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import released
import tiny
from released import saved

import mechplan as mp
from mechplan.core.store.fingerprint import fingerprint
from mechplan.engine.models.identity import released_identity

pytestmark = pytest.mark.filterwarnings("ignore:Using the plain")
FIXTURES = Path(__file__).parents[1] / "fixtures"
PAIRS = tiny.pairs()


@pytest.fixture
def writer(tmp_path, monkeypatch):
    """The model and the pairs of the released folders, in the working folder."""
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(FIXTURES / "released" / "0.1.0" / "inputs.zip")
    return mp.load("writer", device="cpu"), mp.Pairs.read("pairs.jsonl")


def test_a_version_2_folder_resumes(writer):
    shutil.unpack_archive(FIXTURES / "run-v2.zip")
    pieces = saved(released.OUT)
    released.one_piece(*writer)
    assert pieces and saved(released.OUT) == pieces


@pytest.mark.usefixtures("resumable")
@pytest.mark.parametrize("case", ["one-piece", "attribution-patching"])
def test_a_released_folder_is_spot_checked_and_then_gains_the_full_identity(case, writer):
    shutil.unpack_archive(FIXTURES / "released" / "0.1.0" / f"{case}.zip")
    for found in ("was saved", "not the same: model .*hooks"):
        with (
            writer[0].blocks[1].mlp.register_forward_hook(lambda *call: 2 * call[2]),
            pytest.raises(mp.InputError, match=found),
        ):
            released.CALLS[case](*writer)  # that release knew nothing of PyTorch's hooks
        released.CALLS[case](*writer)


def as_version_1(folder, run, metric):
    """The record that the first release wrote for a measurement."""
    model = released_identity(run.session.adapter)
    parts = {"model": model, "prompts": run.examples, "edits": [run], "metric": metric, "seed": 0}
    record = {"format_version": 1, "identity": {name: fingerprint([part]) for name, part in parts.items()}}
    (folder / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("factor", [1 + 2e-7, 3])
@pytest.mark.parametrize("constant", [lambda x: x, lambda x: float(x.mean())], ids=["vector", "number"])
def test_a_released_folder_with_another_mean_is_computed_again(constant, factor, tiny_model, tmp_path, capsys):
    base, site, metric = mp.Run(tiny_model("llama"), PAIRS.base), mp.mlp_out(1, -1), mp.logit_diff()
    mean = constant(base.mean(site))
    before, now = (base.edit(mp.patch(site, one)) for one in (mean, mean * factor))
    first, pieces = before.measure(metric, out=tmp_path), saved(tmp_path)
    as_version_1(tmp_path, before, metric)
    with pytest.raises(mp.InputError, match=r"not the same: edits\)"):
        base.edit(mp.patch(site, 0.5)).measure(metric, out=tmp_path)
    with pytest.raises(mp.InputError, match=r"not the same: edits, metric\)"):
        now.measure(mp.prob_diff(), out=tmp_path)
    np.testing.assert_allclose(now.measure(metric, out=tmp_path).values, now.measure(metric).values, atol=1e-6)
    assert "computed again: version 0.1.0 knew the edits by every bit" in capsys.readouterr().err
    assert saved(tmp_path / "version-0.1.0") == pieces
    assert mp.Result.load(tmp_path / "version-0.1.0").values.equals(first.values)
