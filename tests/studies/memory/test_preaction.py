import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from conversations import OPENING, chat, history, word_counts
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

import mechplan as mp
from mechplan.studies.memory import Bundle, Similarity, generate_runs, study_preaction
from mechplan.studies.memory.probes import scores as scoring
from mechplan.studies.memory.probes.contexts import Context
from mechplan.studies.memory.probes.fitting import constant, distil, fit_head, majority, splits
from mechplan.studies.memory.probes.readouts import Inputs, fit_split, measure
from mechplan.studies.memory.replay.votes import folds

FIXTURES = Path(__file__).parents[2] / "fixtures" / "memory-v1"
TASKS = st.lists(st.sampled_from("abcdefghijklmnop"), min_size=4, max_size=60).filter(lambda x: len(set(x)) > 3)


@given(TASKS, st.integers(0, 99))
def test_no_task_is_on_two_sides_of_a_split(tasks, seed):
    def assert_apart(*parts):
        held = [{tasks[i] for i in rows} for rows in parts]
        assert all(held) and sum(map(len, held)) == len(set(tasks))
        assert sorted(np.concatenate(parts)) == list(range(len(tasks)))

    for part in splits(tasks, seed):
        assert_apart(*part)
    replayed = []
    for held, parts in folds(tasks, tasks, seed):
        replayed += held.tolist()
        assert len(parts) == 5
        for part in parts:
            assert_apart(held, *part)
    assert sorted(replayed) == list(range(len(tasks)))


@given(st.integers(0, 999))
def test_the_measures_are_scikit_learns_with_ties_and_repeats(seed):
    rng = np.random.default_rng(seed)
    labels, scores, weights = np.arange(40) % 3 // 2, rng.integers(0, 6, (2, 30)) / 5, rng.integers(0, 4, 40)
    rows = rng.permutation(40)[:30]
    found = scoring.Tested(rows, labels, scores, scores > 0.5).measures(weights)
    truth, repeated = np.repeat(labels[rows], weights[rows]), np.repeat(scores, weights[rows], axis=1)
    expected = [
        [roc_auc_score(truth, s), average_precision_score(truth, s), f1_score(truth, s > 0.5)] for s in repeated
    ]
    np.testing.assert_allclose(found.T, expected)


def test_the_sign_flip_test_and_its_floor():
    assert scoring.sign_flip(np.array([0.1, 0.2, 0.3, 0.4, 0.5])) == (0.0625, 0.0625)
    assert scoring.sign_flip(np.array([-0.1, 0.2, 0.3, 0.4, 0.5])).p == 0.125


def planted(signal):
    """Noise, but for the label in the mean of layer 1."""
    from scipy.sparse import csr_matrix

    rng = np.random.default_rng(0)
    labels, full = rng.integers(0, 2, 600).astype(float), rng.normal(size=(2, 3, 600, 8))
    full[1, 1, :, 0] += signal * labels
    noise = rng.normal(size=(600, 4))
    return Inputs(full, {"recent": Context(noise, np.ones(600))}, noise, [csr_matrix(noise > 0)], 0.5), labels


@pytest.mark.parametrize("signal", [0, 2])
def test_a_planted_layer_is_found_and_noise_is_not(signal):
    (inputs, labels), tasks = planted(signal), [str(i // 10) for i in range(600)]
    parts = splits(tasks, 0)
    pieces = [fit_split(inputs, labels, part, 0) for part in parts]
    measured = measure(pieces, labels, parts, tasks, 0)
    assert abs(measured.auroc("shuffled").value - 0.5) < 0.08
    if signal:
        assert {(piece["chosen"]["pooling"], piece["chosen"]["layer"]) for piece in pieces} == {("mean", 1)}
        assert measured.auroc("probe").low < 0.92 < measured.auroc("probe").high  # two standard deviations apart
    assert (measured.differences["probe", "metadata"][0].low > 0) == bool(signal)


def test_agreement_with_full_beside_chance():
    (inputs, labels), tasks = planted(0), [str(i // 10) for i in range(600)]
    inputs.full[0, -1, :, 0] += 3 * labels
    inputs.contexts["retrieved k=9 cap=9"] = Context(inputs.full[0, -1], np.ones(600))
    parts = splits(tasks, 0)[:2]
    found = measure([fit_split(inputs, labels, part, 0) for part in parts], labels, parts, tasks, 0).agreement
    same, noise = found["retrieved k=9 cap=9"], found["recent"]
    assert same["agreement"].value == 1 > same["agreement"].low and abs(same["by_chance"].value - 0.5) < 0.05
    assert noise["agreement"].low < noise["by_chance"].value < noise["agreement"].high


def test_test_labels_choose_nothing():
    (inputs, labels), part = planted(0.5), splits([str(i // 10) for i in range(600)], 0)[0]

    def fitted(flipped):
        changed = labels.copy()
        changed[flipped] = 1 - changed[flipped]
        piece = fit_split(inputs, changed, part, 0)
        return np.append(piece["scores"], piece["thresholds"])

    assert (fitted([]) == fitted(part.test)).all() and (fitted([]) != fitted(part.validation)).any()


def test_distillation_moves_from_the_labels_to_the_teacher():
    x = np.random.default_rng(0).normal(size=(400, 2))
    labels, teacher, part = (x[:, 0] > 0) * 1.0, (x[:, 1] > 0) * 1.0, splits([str(i) for i in range(400)], 0)[0]
    alone, mixed, taught = (distil(x, labels, part, teacher, weight) for weight in (0, 0.5, 1))
    np.testing.assert_allclose(alone.scores(x), fit_head(x, labels, part).scores(x), atol=1e-3)
    np.testing.assert_allclose(
        [h.probe.direction() for h in (alone, mixed, taught)], [[1, 0], [0.71, 0.71], [0, 1]], atol=0.15
    )


def test_three_votes_of_five_carry():
    votes = [majority([constant(1, i < ayes) for i in range(5)], np.zeros((1, 1)))[0] for ayes in range(6)]
    assert votes == [False, False, False, True, True, True]


@pytest.fixture(scope="module")
def study(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("probe")
    targets = {
        "compress": None,
        "after a tool": lambda p: p.history.messages[-1]["role"] == "tool",
        "never": lambda _: False,
    }
    options = {
        "targets": targets,
        "contexts": ["retrieved", "bank"],
        "k": [1, 2],
        "similarity": Similarity(word_counts),
    }

    def run():
        return study_preaction(
            tiny_model("llama"), generate_runs(10, 8), **options, cache=out / "cache", out=out / "run"
        )

    return *run(), out / "run", run


def test_the_summary(study):
    summary = json.loads((study[2] / "summary.json").read_text())
    assert summary["synthetic"] and "synthetic" in summary["finding"] and summary["passes"] == 10
    found, never = summary["targets"]["after a tool"], summary["targets"]["never"]
    assert found["labels"] == "user's function" and summary["targets"]["compress"]["labels"] == "rule-derived"
    assert found["metadata_auroc"] == pytest.approx(1) and 0.35 < found["shuffled_auroc"] < 0.65
    assert len(found["layers"]["mean"]) == len(found["intervals"]["layers"]["last"]) == 4
    assert found["paired_tests"]["distilled - recent"]["floor"] == 0.0625
    assert never["auroc"] is None and "never: not measured" in summary["finding"]
    assert set(found["contexts"]) == {*summary["token_share"], "distilled"} - {"full"}
    assert found["tfidf_auroc"] == pytest.approx(1) and not found["above_controls"]
    shares = summary["token_share"]
    assert (
        shares["bank"] == shares["recent"] < shares["retrieved k=1 cap=16384"] < shares["retrieved k=2 cap=16384"] < 1
    )


def test_running_again_resumes(study):
    sorted(study[2].glob("pieces/*"))[0].unlink()
    assert study[3]()[1].targets == study[1].targets


def test_a_bundle_reads_back_for_its_own_model_only(study, tiny_model):
    bundle, messages = Bundle.load(study[2], tiny_model("llama")), history(4)
    assert len(bundle.heads["compress", "recent"]) == 5
    assert bundle.score(messages, "compress", "recent") == study[0].score(messages, "compress", "recent")
    assert bundle.vote(messages) == study[0].vote(messages)
    with pytest.warns(mp.MechplanWarning, match="longer than"):
        assert not bundle.vote(OPENING + chat("x " * 3000))
    with pytest.raises(mp.InputError, match="differ"):
        Bundle.load(study[2], tiny_model("qwen3"))
    with pytest.raises(mp.InputError, match="no heads for"):
        bundle.score(messages, "never")


def test_a_version_1_bundle_loads(tiny_model):
    bundle = Bundle.load(FIXTURES, tiny_model("llama"))
    assert bundle.vote(history(3)) and bundle.tasks == ["a"] and bundle.sources == {"compress": "rule-derived"}


def test_points_past_the_context_are_counted(tmp_path):
    model = mp.load(tiny.save("llama", tmp_path, max_position_embeddings=500), device="cpu")
    with pytest.warns(mp.MechplanWarning, match="past the model's context"):
        _, report = study_preaction(model, generate_runs(6, 8), targets=["tool_call"], cache=False)
    assert report.past_context > 0 and report.past_context + report.decision_points == 48


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limit": 2}, "found 2 task"),
        ({"targets": ["luck"]}, "no labels for the target"),
        ({"targets": {"x": lambda _: 0.3}}, "A label is true"),
        ({"labels": "file"}, "hold no"),
        ({"contexts": ["all"]}, "no context"),
        ({"distillation": 2}, "from 0 to 1"),
    ],
)
def test_bad_options(tiny_model, options, words):
    with pytest.raises(mp.InputError, match=words):
        study_preaction(tiny_model("llama"), generate_runs(3, 2), cache=False, **options)


@pytest.mark.acceptance
def test_a_real_model_holds_the_next_action(smollm, data):
    _, report = study_preaction(smollm, data("airline-trajectories.json.gz"), limit=50, targets=["tool_call"])
    found = report.targets["tool_call"]
    assert found["auroc"] >= found["metadata_auroc"] + 0.05 and abs(found["shuffled_auroc"] - 0.5) < 0.08


@pytest.mark.slow
def test_a_perfect_probe_allows_for_a_task_that_it_would_fail():
    (inputs, labels), tasks = planted(50), [str(i // 30) for i in range(600)]
    parts = splits(tasks, 0)
    auroc = measure([fit_split(inputs, labels, part, 0) for part in parts], labels, parts, tasks, 0).auroc("probe")
    assert auroc.value == auroc.high == 1 and 0.6 < auroc.low < 0.9
