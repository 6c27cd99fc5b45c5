"""What a chunk keeps is freed when it ends, and doesn't wait for the cycle collector, which can't see a GPU fill."""

import gc
import weakref

import pytest
import tiny

import mechplan as mp
from mechplan.engine.executors.fast import Runner

pytestmark = pytest.mark.filterwarnings("error:Using the plain")


@pytest.fixture
def kept(monkeypatch):
    """Weak references to every chunk's shelves and cache."""
    references, start = [], Runner.__init__

    def watched(self, *given):
        start(self, *given)
        references.extend(map(weakref.ref, (self.shelves, self.cache)))

    monkeypatch.setattr(Runner, "__init__", watched)
    gc.disable()
    yield references
    gc.enable()


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
@pytest.mark.parametrize(
    "work",
    [
        lambda base, donor: base.sweep(lambda i: mp.patch(mp.resid(i, -1), donor), {"i": [0, 1]}, mp.logit_diff()),
        lambda base, donor: base.edit(mp.Edit(mp.resid(1), lambda x: 2 * x))[mp.logits()],
        lambda base, donor: base.generate(mp.Sampling(3, samples=2)),
    ],
    ids=["sweep", "function", "sampling"],
)
def test_nothing_outlives_its_chunk(work, family, tiny_model, kept):
    work(*tiny.runs(tiny_model(family)))
    assert kept and not any(one() for one in kept)


@pytest.mark.parametrize(("prompts", "freed"), [(1, True), (2, False)])
def test_a_lone_examples_passes_are_freed_before_its_values_are_used(prompts, freed, tiny_model, kept):
    stream = mp.Run(tiny_model("llama"), [[5, 6, 7], [7, 6, 5]][:prompts]).stream(mp.resid(1))
    next(stream)
    assert kept and all(one() is None for one in kept) == freed
