"""The README and the notebooks are run, not only read."""

import os
import re
import subprocess
import sys
from pathlib import Path

import browser
import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)


def blocks(language):
    return [code for kind, code in BLOCKS if kind == language]


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert all(f"docs/{page.name}" in (ROOT / "README.md").read_text() for page in (ROOT / "docs").glob("*.md"))


def test_the_readme_has_no_block_that_is_left_unrun():
    assert sorted(kind for kind, _ in BLOCKS) == ["python", "sh", "text"] and len(NOTEBOOKS) == 6


@pytest.mark.slow
def test_the_readmes_example_prints_what_it_shows(tmp_path):
    ended = subprocess.run([sys.executable, "-c", *blocks("python")], capture_output=True, text=True, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.split() == blocks("text")[0].split()


@pytest.mark.slow
def test_the_readmes_commands_run(tmp_path):
    run, test = (line.split("#")[0].split() for line in blocks("sh")[0].splitlines())
    assert test == ["scripts/test.sh"] and "scripts/test.sh --slow" in (ROOT / ".ci" / "run").read_text()
    if Path(sys.prefix) != ROOT / ".venv":
        pytest.skip("outside scripts/test.sh, this would install a second environment")
    ended = subprocess.run([ROOT / run[0], *run[1:]], capture_output=True, text=True, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.startswith("Handoff at layer 9") and list(tmp_path.glob("runs/handoff-*/report.html"))


def pages(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return [page for output in outputs if "<iframe" in (page := output.get("data", {}).get("text/html", ""))]


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()
    assert pages(notebook)


@pytest.mark.slow
def test_a_notebooks_saved_output_draws_its_circuitsvis_view(tmp_path):
    (tmp_path / "cell.html").write_text(pages(nbformat.read(NOTEBOOKS[0], as_version=4))[-1])
    with browser.opened(tmp_path / "cell.html") as page:
        view = page.frame_locator("iframe").locator(".circuitsvis")
        view.locator("canvas").first.wait_for()
        assert "8.6" in view.inner_text()
