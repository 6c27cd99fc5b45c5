"""Runs notebooks and saves them with their text and PNGs only, which keeps them small and lets GitHub show them.

python scripts/notebooks.py [NOTEBOOK ...]
"""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))


def run(notebook: nbformat.NotebookNode, folder: str | Path) -> None:
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    client = NotebookClient(notebook, timeout=None, record_timing=False, resources={"metadata": {"path": folder}})
    client.execute(env=environment)


def is_kept(output: nbformat.NotebookNode) -> bool:
    return output.get("name") != "stderr" and "application/vnd.jupyter.widget-view+json" not in output.get("data", {})


def lighten(notebook: nbformat.NotebookNode) -> None:
    """Standard error and widgets go too: they hold progress bars and local paths."""
    notebook.metadata.pop("widgets", None)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [output for output in cell.outputs if is_kept(output)]
        for output in cell.outputs:
            output.get("data", {}).pop("text/html", None)


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        notebook = nbformat.read(path, as_version=4)
        with tempfile.TemporaryDirectory() as folder:
            run(notebook, folder)
        lighten(notebook)
        nbformat.write(notebook, path)
