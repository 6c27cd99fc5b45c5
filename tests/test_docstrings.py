"""What `help()` shows: every public argument is named, and every public function and class has an example that runs."""

import contextlib
import doctest
import importlib
import inspect
import re

import pytest
import tiny
from test_surface import MODULES

import mechplan as mp
from mechplan import organisms

ONLY_AT_FULL_SIZE = ["mechplan.organisms.folder"]  # it trains one
PARSER = doctest.DocTestParser()

pytestmark = pytest.mark.filterwarnings("ignore::mechplan.MechplanWarning")


def functions_and_classes():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if callable(thing := getattr(module, name)):
                yield f"{module.__name__}.{name}", thing
    for name, thing in inspect.getmembers(organisms, inspect.isfunction):
        if thing.__module__ == organisms.__name__ and not name.startswith("_"):
            yield f"{organisms.__name__}.{name}", thing


def methods(things):
    for name, thing in things.items():
        for member, value in vars(thing).items() if inspect.isclass(thing) else ():
            if not member.startswith("_") and inspect.isfunction(getattr(value, "__func__", value)):
                yield f"{name}.{member}", getattr(thing, member)


NAMES = dict(functions_and_classes())
WITH_METHODS = NAMES | dict(methods(NAMES))


def arguments(thing):
    if inspect.isclass(thing) and (issubclass(thing, Exception) or getattr(thing, "_is_protocol", False)):
        return []
    return [name for name in inspect.signature(thing).parameters if name != "self" and not name.startswith("_")]


def prose(thing):
    return "".join(part for part in PARSER.parse(thing.__doc__ or "") if isinstance(part, str))


def unnamed(thing):
    """The arguments that the prose has neither as `name`, nor as `name=value` or `name(...)`."""
    quoted = {re.split(r"[=(]", code)[0] for code in re.findall(r"`([^`]+)`", prose(thing))}
    return [name for name in arguments(thing) if name not in quoted]


def examples(thing):
    return PARSER.get_examples(thing.__doc__ or "")


def run_examples(thing, names):
    """The names that there are afterwards."""
    test = PARSER.get_doctest(thing.__doc__, dict(names), thing.__name__, None, 0)
    told = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    runner.run(test, out=told.append, clear_globs=False)
    assert not runner.failures, "".join(told)
    return test.globs


@pytest.fixture(scope="module")
def shared(beside_a_tiny_gpt2):
    """The names that each package's own docstring sets up for the examples within it."""
    with contextlib.chdir(beside_a_tiny_gpt2):
        everywhere = run_examples(mp, {})
    assert everywhere["model"].cfg.d_model == tiny.SHAPE["hidden_size"]
    return everywhere, run_examples(importlib.import_module("mechplan.studies.reasoning"), everywhere)


def test_every_public_name_has_a_docstring():
    assert [name for name, thing in WITH_METHODS.items() if not prose(thing).strip()] == []


def test_every_public_argument_is_named_in_its_docstring():
    assert {name: missing for name, thing in WITH_METHODS.items() if (missing := unnamed(thing))} == {}


def test_every_public_function_and_class_has_an_example():
    assert [name for name, thing in NAMES.items() if not examples(thing)] == []


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.acceptance] * (name in ONLY_AT_FULL_SIZE))
        for name, thing in WITH_METHODS.items()
        if examples(thing)
    ],
)
def test_an_example_runs(name, beside_a_tiny_gpt2, shared, monkeypatch):
    monkeypatch.chdir(beside_a_tiny_gpt2)
    everywhere, in_reasoning = shared
    run_examples(WITH_METHODS[name], in_reasoning if name.startswith("mechplan.studies.reasoning.") else everywhere)


def test_the_checks_can_fail():
    def careless(run, layer, layers, pos, seed=0):
        """Reads `layers` with `seed=0`, at a pos of `run.tokens`.

        >>> print("`layer`")
        another text
        """

    assert unnamed(careless) == ["run", "layer", "pos"]
    assert not examples(unnamed)
    with pytest.raises(AssertionError, match="another text"):
        run_examples(careless, {})
