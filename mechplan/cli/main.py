"""The `mechplan` command."""

import sys
import warnings
from typing import Any

import typer

from mechplan.cli.belief import belief
from mechplan.cli.check import check
from mechplan.cli.discover import discover
from mechplan.cli.handoff import handoff
from mechplan.cli.memory import memory
from mechplan.cli.plan import plan
from mechplan.cli.probe import probe
from mechplan.cli.reasoning import reasoning
from mechplan.cli.report import report
from mechplan.cli.rhyme import rhyme
from mechplan.core.errors import InputError, MechplanWarning

COMMANDS = (check, handoff, discover, plan, rhyme, reasoning, belief, probe, memory, report)
MOST_WARNINGS = 8
INTERRUPTED = 130

app = typer.Typer(
    help="Find where a language model holds its plan, and test whether the plan is used.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in COMMANDS:
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        _show_warnings_plainly()
        try:
            app(arguments, prog_name="mechplan")
        except InputError as error:
            typer.echo(f"Error: {error}", err=True)
            sys.exit(2)
        except SystemExit as stop:
            if stop.code == INTERRUPTED:
                typer.echo("Stopped. Finished work is saved: run the same command to go on.", err=True)
            raise


def _show_warnings_plainly() -> None:
    said: set[str] = set()
    usual = warnings.showwarning
    warnings.simplefilter("always", MechplanWarning)

    def show(message: Any, category: type[Warning], *rest: Any, **more: Any) -> None:
        if not issubclass(category, MechplanWarning):
            usual(message, category, *rest, **more)
        elif str(message) not in said:
            said.add(str(message))
            if len(said) <= MOST_WARNINGS + 1:
                typer.echo(
                    f"Warning: {message}" if len(said) <= MOST_WARNINGS else "More warnings follow, unshown.", err=True
                )

    warnings.showwarning = show
