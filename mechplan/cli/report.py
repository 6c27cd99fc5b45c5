from pathlib import Path
from typing import Annotated

import typer

import mechplan as mp
from mechplan.cli import options


def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run's folder.")]) -> None:
    """Draw a run's report again. No model is loaded."""
    folder = options.expanded(folder)
    saved = mp.Report.load(folder)
    saved.write_html(folder / "report.html")
    options.show(saved, folder)
