import functools
import gc
import subprocess
from pathlib import Path

import hooked
import pytest
import tiny
from hypothesis import settings

import mechplan as mp
from mechplan.methods import ioi
from mechplan.studies.rhyme import verse

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
# The pretend GPU can't be unregistered, so its tests run only when named: pytest tests/gpu
collect_ignore = ["gpu"]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--full", action="store_true", help="run the slow checks at their full sizes")


def pytest_configure(config):
    examples = 30 if config.getoption("--full") else 15
    settings.register_profile("seeded", deadline=None, derandomize=True, max_examples=examples, database=None)
    settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that was imported, which takes half a second


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("acceptance") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="too long for every commit: run scripts/acceptance.py"))
        if "slow" in item.keywords and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: run with --slow"))


@pytest.fixture(scope="session", autouse=True)
def installs():
    """Refuses, and records, any attempt to install a package. TransformerLens tries to on multimodal models."""
    attempts, start = [], subprocess.Popen.__init__

    def guarded(self, args, *more, **options):
        if "install" in args and "torchvision" in args:
            attempts.append(args)
            raise PermissionError(f"tests must not run {args}")
        start(self, args, *more, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", guarded)
        yield attempts
    assert not attempts


@pytest.fixture(scope="session")
def full(request):
    """Whether slow checks run at the sizes that the documented figures come from."""
    return request.config.getoption("--full")


@pytest.fixture
def resumable():
    """For tests that resume a released folder."""
    if hooked.AVAILABLE:
        pytest.skip("they were written under TransformerLens 4, whose sample of the weights differs")


@pytest.fixture(scope="session")
def data():
    """`data(name)` is the path of an outside data file; the test skips where it is absent."""

    def find(name):
        if not (DATA / name).exists():
            pytest.skip(f"the outside data file {name} is not here")
        return DATA / name

    return find


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return functools.cache(lambda family: tiny.save(family, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def beside_a_tiny_gpt2(tmp_path_factory):
    """A folder in which GPT-2's name is that of a tiny model, so that examples run as they are written."""
    folder = tmp_path_factory.mktemp("examples")
    words = [ioi.NAMES, *ioi.PLACES, *ioi.THINGS, *ioi.TEMPLATES, *verse.first_lines()]
    tiny.save("gpt2", folder / "openai-community/gpt2", tiny.tokenizer(" " + " ".join(words)))
    return folder


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    """`tiny_model(family)` is loaded once and shared: leave it as you found it."""

    def load(family):
        return hooked.tiny_model(family) if family in hooked.FAMILIES else mp.load(tiny_folder(family), device="cpu")

    return functools.cache(load)


@pytest.fixture
def model_with(tiny_model, monkeypatch):
    def with_template(template):
        model = tiny_model("gpt2")
        monkeypatch.setattr(model.tokenizer, "chat_template", template)
        return model

    return with_template


@pytest.fixture(scope="session")
def gpt2():
    return mp.load("openai-community/gpt2", device="cpu")


@pytest.fixture(scope="session")
def smollm():
    return mp.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
