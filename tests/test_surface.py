"""The public names, their arguments, and the commands' flags. A program written against them must keep working.

After adding to them, and never after taking away: python tests/test_surface.py > tests/fixtures/surface.txt
"""

import importlib
import inspect
import re
from pathlib import Path

import typer

from mechplan.cli.main import app

STUDIES = ["plan", "rhyme", "reasoning", "belief", "memory"]
MODULES = ["mechplan", "mechplan.toolkit", *(f"mechplan.studies.{name}" for name in STUDIES)]
HERE = Path(__file__).parent


def arguments(function):
    def shown(one):
        default = "" if one.default is one.empty else "=" + getattr(one.default, "__name__", repr(one.default))
        marks = {one.KEYWORD_ONLY: "*, ", one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}
        return marks.get(one.kind, "") + one.name + re.sub(r" at 0x\w+", "", default)

    given = inspect.signature(function).parameters.values()
    listed = ", ".join(shown(one) for one in given if one.name != "self" and not one.name.startswith("_"))
    first, star, rest = listed.partition("*, ")
    return f"({first}{star}{rest.replace('*, ', '')})"


def names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def surface():
    for name, thing in names():
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        yield name if is_error or not callable(thing) else name + arguments(thing)
        for member, value in sorted(vars(thing).items()) if inspect.isclass(thing) else ():
            if not member.startswith("_") and inspect.isfunction(getattr(value, "__func__", value)):
                yield f"{name}.{member}{arguments(getattr(thing, member))}"
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            yield f"mechplan {name} {'/'.join(option.opts + option.secondary_opts)} = {option.default!r}"


def test_the_surface_is_the_pinned_one():
    assert list(surface()) == (HERE / "fixtures" / "surface.txt").read_text().splitlines()


def test_every_public_name_is_in_the_manual():
    page = "".join((HERE.parent / "docs" / name).read_text() for name in ("api.md", "toolkit.md"))
    assert [name for name, _ in names() if not re.search(rf"`{name.rpartition('.')[2]}\b", page)] == []


def test_the_toolkit_stays_small():
    assert len(importlib.import_module("mechplan.toolkit").__all__) <= 30


if __name__ == "__main__":
    print(*surface(), sep="\n")
