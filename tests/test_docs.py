"""The README, the tutorial and the common tasks are run, not only read."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def blocks(language, page="README.md"):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [code for kind, code in found if language in (kind, None)]


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert all(f"docs/{page.name}" in (ROOT / "README.md").read_text() for page in (ROOT / "docs").glob("*.md"))


def test_every_lower_bound_is_a_version_that_the_tests_run_on():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = [(ROOT / name).read_text().replace("_", "-") for name in ("constraints.txt", "lowest.txt")]
    lowest = dict(re.findall(r"^([\w.-]+)==(\S+)", "".join(pins), re.MULTILINE))
    extras = [one for name in ("rhyme", "memory", "ray") for one in project["optional-dependencies"][name]]
    for wanted in map(Requirement, project["dependencies"] + extras):
        (bound,) = [one.version for one in wanted.specifier if one.operator == ">="]
        assert Version(bound) == Version(lowest[wanted.name]) or wanted.name == "torch", wanted


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_a_pages_examples_print_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks("python", page)), {})
    assert capsys.readouterr().out.split() == "".join(blocks("text", page)).split()


@pytest.mark.filterwarnings("ignore::mechplan.MechplanWarning")
def test_the_common_tasks_run(beside_a_tiny_gpt2, monkeypatch):
    monkeypatch.chdir(beside_a_tiny_gpt2)
    exec("".join(blocks("python", "docs/tasks.md")), {})
    assert Path("heads.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_the_readmes_commands_run(tmp_path):
    run, test = (line.split("#")[0].split() for line in blocks("sh")[0].splitlines())
    assert test == ["scripts/test.sh"] and "scripts/test.sh --slow" in (ROOT / ".ci" / "run").read_text()
    if Path(sys.prefix) != ROOT / ".venv":
        pytest.skip("outside scripts/test.sh, this would install a second environment")
    ended = subprocess.run([ROOT / run[0], *run[1:]], capture_output=True, text=True, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.startswith("Handoff at layer 9") and list(tmp_path.glob("runs/handoff-*/report.html"))
    assert all(head in ended.stdout for head in ("7.3", "7.9", "8.6", "8.10"))
