"""A folder that a release wrote always opens, and resumes with its saved pieces.

Only public names, commands and the documented files are used here, so these hold whatever the engine becomes.
A failure usually means that a function or a field was renamed, and its name is part of a run's identity.
"""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import released
import safetensors.numpy
from released import saved as pieces
from safetensors import safe_open

import mechplan as mp

pytestmark = pytest.mark.filterwarnings("ignore::mechplan.MechplanWarning")

ARCHIVES = sorted(path for path in released.SETS.glob("*/*.zip") if path.stem != "inputs")
NAMES = sorted(released.SETS.glob("*/names.json"))
SLOW = {"rhyme", "belief", "probe", "reasoning-file"}
ROUNDED = "they came from logits that were rounded"
COMPUTED_AGAIN = {f"bfloat16-{case}": ROUNDED for case in ("log-prob", "sampled", "attribution-log-prob", "reasoning")}
COMPUTED_AGAIN["reasoning-misread"] = "version 0.1.0 read other sentences, reasoning or answers"
# The controller could leave out the user's request. tests/studies/memory/test_corrected.py resumes this one.
SET_ASIDE = {"memory"}
# Two steering sweeps are named after the bytes of vectors, which a half-finished run has yet to compute.
RENAMED = {"rhyme": 2}
# The pieces of analyses that the release lacked. Rhyme: all the unedited lines, the reading heads and the backward
# test. Reasoning: the whole text, and the window as text.
ADDED = {"rhyme": 11, "reasoning": 2, "reasoning-file": 2}
CORRECTED = (
    r"/summary/(clusters/.*/share/[12]|.*_low|.*_high)",  # bounds that don't lie under "intervals"
    r"/summary/(attention|commitment/around)/.*",  # for each token, and paired within a trace
    r"/summary/(planner_values|gap_by_move)/.*|/decisions.csv/(pre|post)_planner_.*",  # exact values, not fitted ones
)
# These say how a run was made, or word its figures, and a later release may do both differently.
UNCOMPARED = {
    "intervals",
    "interval",
    "finding",
    "note",
    "unmeasured",  # a part that is no longer measured shows as missing figures
    "title",
    "versions",
    "executor",
    "noise_floor",
    "format_version",
}
ROUNDING = {"float32": 2e-4, "bfloat16": 0.2}


def label(archive):
    return f"{archive.parent.name}/{archive.stem}"


def resumed(slow=SLOW):
    return [
        pytest.param(archive, id=label(archive), marks=[pytest.mark.slow] * (archive.stem in slow))
        for archive in ARCHIVES
        if archive.stem not in {*COMPUTED_AGAIN, *SET_ASIDE}
    ]


def unpack(archive, into, half=False):
    """The run's folder: whole, or as a kill leaves it once half of the pieces are written."""
    with zipfile.ZipFile(archive) as packed:
        names = packed.namelist()
        count = sum("/pieces/" in name for name in names)
        packed.extractall(into, names[: 1 + count // 2] if half else names)  # run.json comes first
    return Path(into, names[0]).parent


@pytest.fixture
def finished(archive, tmp_path, monkeypatch, resumable):
    """The folder as it was released. The working folder is another, which holds the inputs."""
    with zipfile.ZipFile(archive.with_name("inputs.zip")) as inputs:
        inputs.extractall(tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("MECHPLAN_CACHE", str(tmp_path / "cache"))
    return unpack(archive, tmp_path / "released")


def resume(archive, folder):
    (folder / "summary.json").unlink(missing_ok=True)  # or the released figures could pass for new ones
    released.run(archive.stem)
    assert list(Path("runs").iterdir()) == [folder]


def result_files(folder):
    return [*folder.glob("result.safetensors"), *folder.glob("results/*")]


def figures(folder):
    """All that a run found, by file and key."""
    found = {
        name: json.loads(path.read_text()) for name in ("summary", "circuit") for path in folder.glob(f"{name}.json")
    }
    for path in result_files(folder):
        result = mp.Result.load(path)
        found[path.name] = {"values": result.values, "base": result.base, "donor": result.donor}
    for path in folder.glob("*.csv"):
        found[path.name] = pd.read_csv(path).to_dict("list")
    for path in folder.glob("*.jsonl"):
        found[path.name] = [json.loads(line) for line in path.read_text().splitlines()]
    return dict(leaves(found))


def leaves(value, where=""):
    if isinstance(value, dict | list):
        for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in UNCOMPARED:
                yield from leaves(entry, f"{where}/{key}")
    elif value is not None:  # what a release left unmeasured, a later one may measure
        yield where, value


def changed(folder, finished, rounding=None):
    """The released figures that are missing or different. A later release may add others."""
    before, now = figures(finished), figures(folder)
    before = {key: value for key, value in before.items() if not is_corrected(key, before)}
    rounding = rounding or ROUNDING[before["/summary/dtype"]]
    return [key for key, value in before.items() if key not in now or not same(now[key], value, slack(key, rounding))]


def is_corrected(key, figures):
    """A "circuit" that its control matches is corrected too."""
    if key == "/summary/verdict" and figures[key] == "circuit":
        return figures["/summary/faithfulness"] - figures["/summary/shuffled_faithfulness"] < 0.15
    return any(re.fullmatch(pattern, key) for pattern in CORRECTED)


def slack(key, rounding):
    """Rounding may tip one of the guesses of a probe that is fitted again."""
    return 0.02 if "/ordinary_text/" in key else rounding


def same(now, before, rounding):
    if isinstance(now, str) or isinstance(before, str):
        return now == before
    return np.shape(now) == np.shape(before) and np.allclose(now, before, rounding, rounding, equal_nan=True)


def test_every_case_has_a_released_folder():
    assert {archive.stem for archive in ARCHIVES} == {*released.COMMANDS, *released.CALLS}
    assert {archive.parent for archive in ARCHIVES} == {path.parent for path in NAMES}


@pytest.mark.parametrize("names", NAMES, ids=label)
def test_a_commands_default_folder_keeps_its_name(names):
    given = json.loads(names.read_text())
    assert {command: released.default_folder(command) for command in given} == given


@pytest.mark.parametrize("archive", ARCHIVES, ids=label)
def test_a_finished_folder_opens_whole(archive, tmp_path):
    folder = unpack(archive, tmp_path)
    report = mp.Report.load(folder)
    assert report.summary.items() >= json.loads((folder / "summary.json").read_text()).items()
    assert set(report.results) == {path.stem for path in folder.glob("results/*")}
    for path in result_files(folder):
        result = mp.Result.load(path)
        np.testing.assert_array_equal(result.values, safetensors.numpy.load_file(path)["values"])
        assert len(result.table()) == result.effect.size
    for path in folder.glob("probe.safetensors"):
        assert mp.Probe.load(path).probabilities(np.ones((1, 16))).sum() == pytest.approx(1)


WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, transformers=None)
from mechplan.cli.main import app
for folder in sys.argv[1:]:
    app(["report", folder], standalone_mode=False)
"""


def test_every_page_is_drawn_again_with_no_model(tmp_path):
    folders = [unpack(archive, tmp_path / label(archive)) for archive in ARCHIVES]
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *folders], check=True)
    for folder in folders:
        assert mp.Report.load(folder).title in (folder / "report.html").read_text()


@pytest.mark.parametrize("archive", resumed())
def test_a_finished_folder_resumes_and_computes_no_piece(archive, finished):
    folder = unpack(archive, ".")
    saved = pieces(folder)
    resume(archive, folder)
    assert pieces(folder).items() >= saved.items() and len(pieces(folder)) == len(saved) + ADDED.get(archive.stem, 0)
    assert changed(folder, finished) == []


@pytest.mark.parametrize("archive", resumed())
def test_a_half_finished_folder_goes_on_to_the_released_result(archive, finished):
    folder = unpack(archive, ".", half=True)
    saved = pieces(folder)
    assert len(saved) < len(pieces(finished)) and not result_files(folder)
    resume(archive, folder)
    assert pieces(folder).items() >= saved.items()
    assert changed(folder, finished) == []
    assert len(pieces(finished).keys() - pieces(folder).keys()) <= RENAMED.get(archive.stem, 0)
    assert len(pieces(folder)) <= len(pieces(finished)) + ADDED.get(archive.stem, 0)


@pytest.mark.parametrize(
    "archive",
    [
        pytest.param(one, id=label(one), marks=[pytest.mark.acceptance] * (one.stem == "bfloat16-reasoning"))
        for one in ARCHIVES
        if one.stem in COMPUTED_AGAIN
    ],
)
def test_pieces_that_a_correction_outdates_are_computed_again_once(archive, finished, recwarn, capsys):
    released.run(archive.stem)
    fresh = next(Path("runs").iterdir()).rename("fresh")
    folder = unpack(archive, ".")
    for path in folder.glob("pieces/*"):
        doctor(path)
    resume(archive, folder)
    said = [capsys.readouterr().err, *(str(one.message) for one in recwarn)]  # a command prints its warnings
    assert f"computed again: {COMPUTED_AGAIN[archive.stem]}" in "".join(said)
    assert changed(folder, fresh, ROUNDING["float32"]) == []
    saved = pieces(folder)
    resume(archive, folder)
    assert pieces(folder) == saved


def doctor(path):
    """Halves and reorders the numbers in a piece. Ranks alone would survive the first, and sums the second."""
    with safe_open(path, "np") as file:
        header = file.metadata()
    arrays = safetensors.numpy.load_file(path)
    doctored = {name: np.flip(array).copy() / 2 for name, array in arrays.items() if array.dtype.kind == "f"}
    safetensors.numpy.save_file(arrays | doctored, path, header)


@pytest.mark.parametrize("archive", resumed(slow=released.COMMANDS))
def test_doctored_pieces_are_caught(archive, finished, capsys):
    """The control: saved pieces are read and spot-checked, though they have no checksums."""
    folder = unpack(archive, ".")
    for path in folder.glob("pieces/*"):
        doctor(path)
    saved = pieces(folder)
    with pytest.raises(mp.InputError if archive.stem in released.CALLS else AssertionError) as error:
        resume(archive, folder)
    assert "was saved" in str(error.value) + capsys.readouterr().err
    assert pieces(folder) == saved
