import functools

import pytest
import tiny
import tiny_traces

import mechplan as mp


@pytest.fixture(scope="session")
def twins(tmp_path_factory):
    """`twins(family)` is a tiny model, and the same weights untouched by TransformerLens."""

    @functools.cache
    def load(family):
        folder = tiny.save(family, tmp_path_factory.mktemp("reasoning"), tiny_traces.tokenizer())
        return mp.load(folder, device="cpu"), tiny.reference(folder)

    return load
