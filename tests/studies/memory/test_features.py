import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from conversations import word_counts
from peak import on_linux, peak_bytes

import mechplan as mp
from mechplan.core.store.fingerprint import weights_digest
from mechplan.core.store.folder import read_tensors, write_tensors
from mechplan.studies.memory import Similarity, generate_runs, read_trajectories
from mechplan.studies.memory.probes.contexts import (
    Points,
    Wanted,
    bags,
    bank,
    full_states,
    metadata,
    other_contexts,
    retrieved,
)
from mechplan.studies.memory.probes.features import Chain, Features

FIXTURES = Path(__file__).parents[2] / "fixtures" / "memory-v1"
# Like a reasoning model's template, it writes an earlier turn differently once it is past.
REWRITING = tiny.CHAT.replace("{{ m.content }}", "{{ m.content }}{% if loop.last %} (latest){% endif %}")


def states_of(features, runs):
    points = Points.of(runs, features)
    return points, np.array(full_states(points, features))


def assert_as_a_pass_for_each(features, folder, runs):
    points, states = states_of(features, runs)
    reference = tiny.reference(folder)
    for index, point in enumerate(points.points):
        tokens = features.encode(point.history.messages)
        with torch.no_grad():
            hidden = torch.cat(reference(torch.tensor([tokens]), output_hidden_states=True).hidden_states[1:])
        ours = np.delete(states[:, :, index], -2, axis=1)  # Hugging Face omits the last layer before the norm
        np.testing.assert_allclose(ours, torch.stack([hidden[:, -1], hidden.mean(1)]), atol=1e-4)
    np.testing.assert_allclose(features.last([tokens])[0], hidden[-1, -1], atol=1e-4)
    return points


@pytest.fixture
def fed(tiny_model, monkeypatch):
    """The number of tokens in each pass, after the engine's self-check."""
    mp.Run(tiny_model("llama"), [[3, 4, 5]])[mp.final()]
    counts, embed = [], torch.nn.functional.embedding
    monkeypatch.setattr(torch.nn.functional, "embedding", lambda x, *more: counts.append(x.numel()) or embed(x, *more))
    return counts


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3", "qwen3.5"])
def test_one_pass_equals_a_pass_for_each_point(tiny_model, tiny_folder, family):
    points = assert_as_a_pass_for_each(Features(tiny_model(family), False), tiny_folder(family), generate_runs(2, 10))
    assert len(points.chains) == 2 and points.lengths.max() > 768  # long enough to be fed in pieces


@pytest.mark.parametrize(("template", "passes"), [(REWRITING, 6), (None, 2)], ids=["rewriting", "none"])
def test_other_templates_are_still_exact(tiny_model, tiny_folder, monkeypatch, template, passes):
    monkeypatch.setattr(tiny_model("llama").tokenizer, "chat_template", template)
    points = assert_as_a_pass_for_each(Features(tiny_model("llama"), False), tiny_folder("llama"), generate_runs(2, 3))
    assert len(points.chains) == passes


def test_a_shared_start_is_computed_once_and_a_second_analysis_needs_no_pass(tiny_model, fed, tmp_path):
    system = {"role": "system", "content": "Follow every rule. " * 50}
    runs = read_trajectories([[system, *run.messages[1:]] for run in generate_runs(4, 4)])
    points, first = states_of(Features(tiny_model("llama"), tmp_path), runs)
    longest = [chain.ends[-1] for chain in points.chains]
    assert max(longest) <= sum(fed) < 0.6 * sum(longest)
    fed.clear()
    assert (states_of(Features(tiny_model("llama"), tmp_path), runs)[1] == first).all() and not fed

    next(tmp_path.rglob("*.safetensors")).write_bytes(b"damaged")
    np.testing.assert_allclose(states_of(Features(tiny_model("llama"), tmp_path), runs)[1], first, atol=1e-4)
    assert sum(fed) in longest
    assert np.abs(states_of(Features(tiny_model("qwen3"), tmp_path), runs)[1] - first).max() > 0.1


def test_a_cache_entry_is_read_unless_it_was_filed_under_a_sample_of_the_weights(tiny_model, tmp_path):
    model, chain = tiny_model("llama"), Chain((1, 5, 6, 7), (2, 4))
    released = shutil.copytree(FIXTURES / "features", tmp_path / f"features/{weights_digest(model)}-float32/layers")
    (old,) = released.iterdir()
    (states,) = Features(model, tmp_path).layers([chain])
    np.testing.assert_array_equal(states, *Features(model, False).layers([chain]))
    (new,) = set(tmp_path.glob(f"features/*/layers/{old.name}")) - {old}
    write_tensors(new, read_tensors(old), checked=True)
    (states,) = Features(model, tmp_path).layers([chain])
    assert (states == np.arange(2 * 2 * 4 * 32).reshape(2, 2, 4, 32)).all()


@pytest.mark.parametrize("turn", [0, 3, 5])
def test_an_action_and_all_after_it_never_reach_its_features(tiny_model, turn):
    features, (run,) = Features(tiny_model("llama"), False), generate_runs(1, 7)
    changed = copy.deepcopy(run.messages)
    for message in changed[len(run.points[turn].history.messages) :]:
        message["content"] = "Something else, ZZ9999."
        message.pop("tool_calls", None)

    def read(runs):
        points, states = states_of(features, runs)
        wanted = Wanted(["recent", "retrieved", "bank"], [1], [9999])
        others = other_contexts(points.points, features, wanted, Similarity(word_counts))
        full = states.transpose(2, 0, 1, 3).reshape(7, -1)
        words = [bag.toarray() for bag in bags(points.points)]
        return [full, *(one.states for one in others.values()), metadata(points)[:, :5], *words]

    for ours, theirs in zip(read([run]), read(read_trajectories([changed])), strict=True):
        np.testing.assert_allclose(ours[: turn + 1], theirs[: turn + 1], atol=1e-4)
        assert np.abs(ours[turn + 1] - theirs[turn + 1]).max() > 0.01


def test_the_bank_stays_within_a_run():
    points = [point for run in generate_runs(2, 6) for point in run.points]
    rows = bank(points, np.arange(12.0)[:, None])
    assert rows[5].tolist() == [5, 4, 3, 2, 1] and rows[7].tolist() == [7, 6, 6, 6, 6]


def test_retrieval_takes_the_nearest_blocks_within_the_cap(tiny_model):
    texts = ["red kite", "blue sea", "old boots", "green tea", "a", "the blue sea", "next"]
    messages = [{"role": "user", "content": "Hi"}] + [{"role": "assistant", "content": text} for text in texts]
    point, parts = read_trajectories([messages])[0].points[-1], (Similarity(word_counts), Features(tiny_model("llama")))
    assert [m["content"] for m in retrieved(point, 1, 999, *parts)] == ["Hi", "blue sea", "a", "the blue sea"]
    assert retrieved(point, 1, 1, *parts) == point.history.recent()


@pytest.mark.slow
def test_a_real_model_in_one_pass(smollm):
    features = Features(smollm, False)
    points, states = states_of(features, generate_runs(2, 4))
    for index, point in enumerate(points.points):
        _, cache = smollm.run_with_cache(
            torch.tensor([features.encode(point.history.messages)]), names_filter="unembed.hook_in"
        )
        final = cache["unembed.hook_in"][0].detach()
        np.testing.assert_allclose(states[:, -1, index], torch.stack([final[-1], final.mean(0)]), atol=1e-4)


@pytest.mark.acceptance
@on_linux
def test_an_8000_token_run_stays_under_3_gb():
    code = """
import mechplan as mp
from mechplan.studies.memory.probes.features import Chain, Features
features = Features(mp.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu"), False)
(states,) = features.layers([Chain(tuple(range(100, 8100)), tuple(range(400, 8001, 400)))])
"""
    assert peak_bytes(code) < 3e9
