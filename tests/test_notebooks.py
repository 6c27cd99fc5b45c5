"""The notebooks' first cell finds and installs mechplan, and the notebooks run and are saved light."""

import base64
import io
import os
import re
import subprocess
import venv
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import browser
import nbformat
import pytest
from matplotlib.image import imread

from notebooks import NOTEBOOKS, run

SAVED = {path.stem: nbformat.read(path, as_version=4) for path in NOTEBOOKS}
FIRST_CELL = SAVED["1-handoff"].cells[1].source
MODEL = 'MODEL = "[^"]+"'
# What is replaced in each notebook, unless it runs with --full.
SMALLER = {
    "1-handoff": (r"ioi_pairs\(24", "ioi_pairs(12"),
    "2-circuits": (r"ioi_pairs\(12", "ioi_pairs(6"),
    "3-rhyme": (MODEL, 'MODEL = "distilbert/distilgpt2"'),
    "4-reasoning": (MODEL, 'MODEL = "distilbert/distilgpt2"'),
    "6-your-own": (r"ioi_pairs\(\d+", "ioi_pairs(6"),
    "7-plan": (MODEL, 'MODEL = "openai-community/gpt2"'),
}


def shown(notebook, form):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return [output.data[form] for output in outputs if form in output.get("data", {})]


def test_the_saved_notebooks_are_light_and_hold_pictures():
    assert sum(path.stat().st_size for path in NOTEBOOKS) < 3e6
    for notebook in SAVED.values():
        assert notebook.cells[1].source == FIRST_CELL
        pictures = [imread(io.BytesIO(base64.b64decode(png))) for png in shown(notebook, "image/png")]
        assert pictures and all(picture.std() > 0.01 for picture in pictures)
        assert not shown(notebook, "text/html")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the first cell where only numpy is installed, and gives the arguments that pip got."""
    calls = []
    installed = [SimpleNamespace(name="numpy", version="2.1.3+local"), SimpleNamespace(name="odd", version="1.1build1")]
    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")
    monkeypatch.setattr(metadata, "distributions", lambda path: installed)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: calls.append(command) or SimpleNamespace(returncode=0))

    def run_cell(source=""):
        exec(FIRST_CELL.replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
        return calls[-1]

    return run_cell


@pytest.mark.parametrize(
    ("made", "source"),
    [
        ("mechplan/mechplan/cli/main.py", "mechplan"),  # after `git clone`
        ("mechplan/cli/main.py", "."),
        ("../mechplan/cli/main.py", ".."),
    ],
)
def test_the_first_cell_finds_a_clone_and_keeps_what_is_installed(install, made, source):
    Path(made).parent.mkdir(parents=True, exist_ok=True)
    Path(made).touch()
    *_, kept, wanted = install()
    assert wanted.endswith(f" @ {Path(source).resolve().as_uri()}")
    assert kept.read_text() == "numpy==2.1.3+local\n"


def given_to_pip(install):
    return Path(install()[-1].partition(" @ file://")[2])


@pytest.mark.parametrize("name", ["mechplan-0.1.0-py3-none-any{}.whl", "mechplan-0.1.0.tar{}.gz"])
def test_the_first_cell_takes_the_latest_upload_under_its_own_name(install, name):
    for time, copy in enumerate(["", " (1)"]):
        Path(name.format(copy)).write_text(f"upload {time}")
        os.utime(name.format(copy), (time, time))
        file = given_to_pip(install)
        assert (file.name, file.read_text()) == (name.format(""), f"upload {time}")


def test_the_first_cell_takes_a_zip_from_a_mac(install):
    with zipfile.ZipFile("mechplan-main.zip", "w") as archive:
        archive.writestr("__MACOSX/mechplan/cli/._main.py", "")
        archive.writestr("mechplan-main/mechplan/cli/main.py", "")
    assert given_to_pip(install).name == "mechplan-main"


def write_wheel(folder, name, version, *needs):
    about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n" + "".join(
        f"Requires-Dist: {x}\n" for x in needs
    )
    files = {"METADATA": about, "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n", "RECORD": ""}
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file}", text)
    return path


@pytest.mark.slow
def test_with_real_pip_the_first_cell_installs_and_replaces_nothing(tmp_path):
    def python(*arguments):
        environment = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
        command = [tmp_path / "env/bin/python", *arguments]
        return subprocess.run(command, cwd=content, env=environment, capture_output=True, text=True)

    venv.create(tmp_path / "env", with_pip=True)
    content = tmp_path / "content"
    (content / "mechplan.egg-info").mkdir(parents=True)  # as building a wheel leaves it
    (content / "mechplan.egg-info/PKG-INFO").write_text("Name: mechplan\nVersion: 0.1.0\n")
    python("-m", "pip", "install", write_wheel(tmp_path, "old", 1))
    write_wheel(tmp_path, "old", 2)
    write_wheel(content, "mechplan", 1, "old>=2")
    assert "too old" in python("-c", FIRST_CELL).stderr
    write_wheel(content, "mechplan", 1, "old").rename(content / "mechplan-1-py3-none-any (1).whl")
    assert python("-c", FIRST_CELL).returncode == 0
    assert {"mechplan==1", "old==1"} <= set(python("-I", "-m", "pip", "list", "--format=freeze").stdout.split())
    assert "installed already" in python("-c", FIRST_CELL).stdout


def test_the_first_cell_takes_a_git_url_and_otherwise_says_what_to_do(install):
    for url in ("https://example.org/mechplan", "git+https://example.org/mechplan"):
        assert install(url)[-1].endswith(" @ git+https://example.org/mechplan")
    assert install("git@example.org:me/mechplan.git")[-1].endswith(" @ git+ssh://git@example.org/me/mechplan.git")
    with pytest.raises(SystemExit, match=r"\AUpload mechplan's wheel[^\n]*SOURCE[^\n]*\Z"):
        install()


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch, full):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    notebook = nbformat.read(path, as_version=4)
    if path.stem in SMALLER and not full:
        for cell in notebook.cells:
            cell.source = re.sub(*SMALLER[path.stem], cell.source)
        assert notebook != SAVED[path.stem]
    run(notebook, tmp_path)
    assert len(shown(notebook, "image/png")) == len(shown(SAVED[path.stem], "image/png"))
    (tmp_path / "cell.html").write_text(shown(notebook, "text/html")[-1])
    with browser.opened(tmp_path / "cell.html") as page:
        frame = page.frame_locator("iframe")
        frame.locator(".figure .plot-container").first.wait_for()
        if path.stem == "1-handoff":
            frame.locator(".circuitsvis canvas").first.wait_for()
            assert "8.6" in frame.locator(".circuitsvis").inner_text()
