import copy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mechplan as mp
from mechplan.core.store.fingerprint import fingerprint

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400, 6)) * [1, 10, 0.1, 1, 1, 5] + 3
Z = (X - 3) / [1, 10, 0.1, 1, 1, 5]


@pytest.mark.parametrize("labels", [Z[:, 0] > Z[:, 1], np.array(list("abc"))[Z[:, :3].argmax(1)]])
def test_a_linear_probe_equals_scikit_learns_pipeline(labels):
    expected = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, labels)
    probe = mp.Probe.fit(X, labels)
    np.testing.assert_allclose(probe.probabilities(X), expected.predict_proba(X), atol=1e-6)
    assert (probe.predict(X) == expected.predict(X)).all()


def test_an_mlp_reads_what_a_line_cannot():
    labels = Z[:, 0] * Z[:, 1] > 0
    right = {
        k: (mp.Probe.fit(X[:300], labels[:300], kind=k).predict(X[300:]) == labels[300:]).mean()
        for k in ("linear", "mlp")
    }
    assert right["linear"] < 0.7 < 0.85 < right["mlp"]


def test_an_mlp_predicts_numbers_too():
    numbers = np.abs(Z[:, 0]) * 10
    errors = mp.Probe.fit(X[:300], numbers[:300], kind="mlp").predict(X[300:]) - numbers[300:]
    assert errors.std() < numbers.std() / 2


def test_numbers_and_their_direction_are_in_raw_units():
    planted = np.array([1.0, 0, 4, 0, 0, -2])
    probe = mp.Probe.fit(X, X @ planted + 100, l2=1e-3)
    np.testing.assert_allclose(probe.predict(X), X @ planted + 100, atol=1e-2)
    np.testing.assert_allclose(probe.direction(), planted / np.linalg.norm(planted), atol=1e-3)


def test_a_class_direction_raises_that_class():
    probe = mp.Probe.fit(Z, Z[:, :3].argmax(1))
    assert (probe.predict(Z + 10 * probe.direction(2).numpy()) == 2).all()


def test_a_saved_probe_loads_for_its_own_model_only(tmp_path, tiny_model, tiny_folder):
    probe = mp.Probe.fit(X, Z[:, 0] > 0, kind="mlp")
    probe.save(tmp_path / "p.safetensors", model=tiny_model("llama"))
    loaded = mp.Probe.load(tmp_path / "p.safetensors", model=mp.load(tiny_folder("llama"), dtype="bfloat16"))
    np.testing.assert_array_equal(loaded.probabilities(X), probe.probabilities(X))
    with pytest.raises(mp.InputError, match="was fitted on"):
        mp.Probe.load(tmp_path / "p.safetensors", model=tiny_model("qwen3"))


def test_a_version_1_probe_opens():
    probe = mp.Probe.load(Path(__file__).parents[1] / "fixtures" / "probe-v1.safetensors")
    assert probe.predict([[-2.0, 0], [2, 0]]).tolist() == ["left", "right"]


@pytest.mark.parametrize(
    ("labels", "message"), [([1] * 400, "two or more values"), ([0, 1], "one label for each"), ([np.nan] * 400, "NaN")]
)
def test_bad_labels_are_refused(labels, message):
    with pytest.raises(mp.InputError, match=message):
        mp.Probe.fit(X, labels)


@pytest.fixture(scope="module")
def marked(tiny_model):
    """Prompts whose fourth token is one of two, which is the label."""
    tokens = RANDOM.integers(5, 200, size=(120, 6))
    tokens[:, 3] = RANDOM.integers(3, 5, size=120)
    return mp.Run(tiny_model("llama"), tokens), tokens[:, 3]


def test_features_are_pooled_slices(marked):
    run, _ = marked
    whole = run[mp.resid(1)]
    for pool, expected in {"last": whole[:, -1], "mean": whole.mean(1), "concat": whole.flatten(1)}.items():
        torch.testing.assert_close(torch.tensor(mp.read_features(run, [mp.resid(1)], pool)[:, 0]), expected)


def test_a_sweep_finds_a_label_where_it_is_and_not_before(marked, tmp_path):
    run, labels = marked
    probe, report = mp.sweep_probes(run, labels, positions=[2, 3], out=tmp_path)
    assert report.position == "3" and report.probe == 1 and report.shuffled < 0.8
    assert report.finding.startswith("The label can be read")
    assert mp.Probe.load(tmp_path / "probe.safetensors", model=run.model).classes == probe.classes == [3, 4]
    _, before = mp.sweep_probes(run, labels, positions=[2])
    assert before.finding.startswith("No evidence")


def test_a_sweep_reports_on_whole_groups(marked):
    run, labels = marked
    _, report = mp.sweep_probes(run, labels, groups=np.arange(120) // 6, layers=[0])
    held = np.array(report.results["probe"].values.example, dtype=int) - 1
    assert set(np.bincount(held // 6)) == {0, 6}


def test_a_direction_is_saved_shown_and_trained_as_a_plain_tensor(tmp_path):
    direction = mp.Probe.fit(X, Z[:, 0]).direction()
    plain = torch.from_numpy(direction.numpy().copy())
    torch.save(direction, tmp_path / "direction.pt")
    copies = [
        torch.load(tmp_path / "direction.pt", weights_only=True),
        safetensors.torch.load(safetensors.torch.save({"direction": direction}))["direction"],
        copy.deepcopy(direction),
    ]
    assert all(torch.equal(one, plain) for one in copies)
    assert fingerprint([mp.steer(mp.resid(1), direction)]) == fingerprint([mp.steer(mp.resid(1), plain)])
    assert (repr(direction), f"{direction.norm():.2f}") == (repr(plain), "1.00")
    weight = torch.nn.Parameter(direction)
    (2 * weight @ plain).backward()
    assert torch.equal(weight.grad, 2 * plain)


def test_a_seed_may_be_past_scikit_learns_range():
    features = np.repeat(np.eye(2), 20, axis=0)
    labels = features[:, 1].astype(int)
    assert (mp.Probe.fit(features, labels, kind="mlp", seed=2**40).predict(features) == labels).all()
