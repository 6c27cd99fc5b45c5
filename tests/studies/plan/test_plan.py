"""The plan study on planted models, on random weights, and against plain hooks."""

import csv
import json
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import planted_plan
import pytest
import tiny
import torch
from planted_plan import CONTEXTS, ITEMS
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import mechplan as mp
from mechplan.cli.main import app
from mechplan.studies.plan import items, sentences, study_plan
from mechplan.studies.plan.edits import Edits
from mechplan.studies.plan.findings import Findings, is_clear, verdict_of
from mechplan.studies.plan.states import Goals, Task, auroc, gap
from mechplan.toolkit import Estimate


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {is_used: planted_plan.save(tmp_path_factory.mktemp("plan"), is_used) for is_used in (True, False)}


@pytest.fixture(scope="module")
def used(folders, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return study_plan(mp.load(folders[True], device="cpu"), ITEMS, contexts=CONTEXTS, out=out), out


def test_a_planted_plan_is_found_with_the_head_that_writes_it(used):
    report, _ = used
    assert (report.verdict, report.layer, report.heads) == ("plan used", 1, [list(planted_plan.WRITER)])
    assert report.read["goal"] == 1 and report.read["shuffled"] < 0.1 and len(report.reported_goals) == 16
    assert report.removed["own"] > 0.8 and abs(report.removed["other"]) < 0.1 and report.forward["gain"] > 0.5
    assert report.writing["direction"] == pytest.approx({"heads": 1, "random_heads": 0}, abs=1e-3)
    headings = [block["text"].split()[0] for block in report.blocks if block["kind"] == "heading"]
    assert headings == ["Does", "Where", "What", "Which", "Sentences"]
    assert any(block["kind"] == "circuitsvis" for block in report.blocks)


def test_a_goal_that_can_be_read_and_does_not_move_the_lead_is_held_and_not_used(folders):
    report = study_plan(mp.load(folders[False], device="cpu"), ITEMS, contexts=CONTEXTS)
    assert report.verdict == "plan held, not used" and report.task["auroc"] == 1 and report.read["goal"] == 1
    assert abs(report.removed["own"]) < 0.1 and abs(report.backward["over_same_lead"]) < 0.1


@pytest.mark.filterwarnings("ignore:The lead")
def test_random_weights_get_no_plan(tiny_model):
    assert study_plan(tiny_model("llama"), ITEMS).verdict == "cannot do task"
    rows = [{**row, "prompt": f"{row['prompt'][-40:]}"} for row in sentences.rows("a-an")]
    forced = study_plan(tiny_model("llama"), rows, force=True)
    assert forced.verdict == "no plan" and forced.heads == []


@torch.no_grad()
def test_steering_and_removal_equal_plain_hooks(tiny_model, tiny_folder):
    """On random weights, with three leads, and leads and goals of several tokens."""
    rows = [{**row, "lead": ["the", "a", "went to"][i // 2 % 3]} for i, row in enumerate(ITEMS[:36])]
    report = study_plan(tiny_model("llama"), rows, contexts=CONTEXTS, layers=[2], force=True)
    reference, words, given = tiny.reference(tiny_folder("llama")), tiny.tokenizer(), items.read_items(rows)

    def ids(text):
        return [1, *words.encode(text, add_special_tokens=False)]

    def state(text):
        return reference(torch.tensor([ids(text)]), output_hidden_states=True).hidden_states[2][0, -1]

    def score(item, lead, answer, vector):
        def add(_, arguments):
            arguments[0][0, len(ids(item.prompt)) - 1] += vector

        tokens, start = ids(item.prompt + lead + answer), len(ids(item.prompt + lead))
        with reference.model.layers[2].register_forward_pre_hook(add):
            logs = reference(torch.tensor([tokens])).logits[0, start - 1 : -1].log_softmax(-1)
        return logs[range(len(logs)), tokens[start:]].sum().item()

    directions = torch.stack([state(CONTEXTS[0].format(goal=item.word)) for item in given])
    directions -= directions.mean(0)
    states = torch.stack([state(item.prompt) for item in given])
    states -= states.mean(0)
    held_out = np.array(report.reported_items, dtype=int) - 1
    partners, leads = items.partners(given, held_out, 0), sorted({item.lead for item in given})
    assert all(set(some) <= set(held_out) for some in partners.values())
    backward, forward, odds = [], [], []
    for i, other, same in zip(held_out, partners["other_lead"], partners["same_lead"], strict=True):
        item = given[i]
        for found, partner, lead, theirs, ours in (
            (backward, other, "", given[other].lead, item.lead),
            (forward, same, item.lead, given[same].goal, item.goal),
        ):
            vector = 2 * (directions[partner] - directions[i])
            before, after = (score(item, lead, theirs, x) - score(item, lead, ours, x) for x in (0, vector))
            found.append(after - before)
        own = directions[i] / directions[i].norm()
        odds.append([[score(item, "", lead, x) for lead in leads] for x in (0, -own * (own @ states[i]))])
    classes = np.array([leads.index(given[int(name) - 1].lead) for name in report.reported_items])
    means = np.array([np.mean(np.array(odds)[classes == lead], 0) for lead in range(3)])
    gaps = sum(means[a, :, a] - means[a, :, b] - means[b, :, a] + means[b, :, b] for a, b in ((0, 1), (0, 2), (1, 2)))
    assert report.backward["other_lead"] == pytest.approx(np.mean(backward), abs=1e-3)
    assert report.forward["goal"] == pytest.approx(np.mean(forward), abs=1e-3)
    assert report.removed["own"] == pytest.approx(1 - gaps[1] / gaps[0], rel=0.01, abs=1e-3)


def test_the_tasks_figures_are_the_usual_ones_for_two_leads():
    random = np.random.default_rng(0)
    odds, classes = random.normal(size=(2, 30)).round(1), random.integers(2, size=30)
    margin = odds[1] - odds[0]
    assert auroc(odds, classes) == pytest.approx(roc_auc_score(classes, margin))
    assert gap(odds, classes) == pytest.approx(margin[classes == 1].mean() - margin[classes == 0].mean())


def test_noise_seldom_passes_the_task_or_is_read(monkeypatch):
    """The states know the lead, and not the goal."""
    monkeypatch.setattr("mechplan.studies.plan.states.DRAWS", 100)
    random, given = np.random.default_rng(0), items.read_items("a-an")
    own = np.unique([item.word for item in given], return_inverse=True)[1]
    is_an = np.array([item.lead == " an" for item in given])
    own = np.where(is_an, own % 4, 4 + own % 4)  # few goals, so that the lead says much of the goal
    passed, read = [], []
    for _ in range(100):
        states = random.normal(size=(96, 1, 1, 16)) + 3 * is_an[:, None, None, None]
        task = Task(given, None, [0], random.normal(size=(2, 48)).repeat(2, axis=1), is_an, states, 0)
        directions = random.normal(size=(8, 1, 16)) + 3 * np.sign(3.5 - np.arange(8))[:, None, None]
        unused = defaultdict(lambda: Estimate(0, -1, 1))
        figures = {"read": Goals(task, directions, own).reading(items.halves(given, 0)[1], 0)}
        passed.append(Findings(task, {"task": task.figures()}).can_do_task)
        read.append(verdict_of({**figures, "backward": unused, "removed": unused}) != "no plan")
    assert np.mean(passed) <= 0.05 and np.mean(read) <= 0.05


@pytest.mark.parametrize(("taken", "least", "most"), [(0, 0, 0.05), (1, 0.9, 1)])
def test_removal_is_clear_only_where_the_own_goal_takes_more(taken, least, most, monkeypatch):
    """Either direction takes half of the gap, with noise that a goal's two items share."""
    monkeypatch.setattr("mechplan.studies.plan.states.DRAWS", 100)
    random, given = np.random.default_rng(0), items.read_items("a-an")
    is_an = np.array([item.lead == " an" for item in given])
    rows = items.halves(given, 0)[1]
    clear = []
    for _ in range(100):
        before = np.stack([np.zeros(96), 2 * is_an + random.normal(size=96)])
        after = np.stack([before, before])
        after[:, 1] += random.normal(0, 0.5, (2, 48)).repeat(2, axis=1) - np.outer([1 + taken, 1], is_an)
        goals = SimpleNamespace(task=Task(given, None, [0], before, is_an, None, 0))
        clear.append(is_clear(Edits(None, goals, rows).removed(after[:, None, :, rows])["gain_in_log_odds"].at(0)))
    assert least <= np.mean(clear) <= most


@pytest.mark.parametrize("name", sentences.SETS)
def test_our_sets_are_balanced_and_split_by_goal(name):
    given = items.read_items(name)
    assert (
        len({item.prompt for item in given}) == len(given) >= 80
        and len(set(Counter(x.lead for x in given).values())) == 1
    )
    assert not any(f" {item.word}" in item.prompt for item in given)
    first, second = ({given[row].word for row in half} for half in items.halves(given, 3))
    assert not first & second and len(first) == len(second)


def with_few_goals(goals):
    """Each in twelve prompts."""
    rows = [row for row in ITEMS if row["goal"] in planted_plan.GOALS[:goals]]
    return [{**row, "prompt": "so " * 2 * n + row["prompt"]} for row in rows for n in range(6)]


@pytest.mark.parametrize(("goals", "verdict"), [(2, "too few goals"), (6, "plan used")])
def test_with_few_goals_the_halves_share_them(goals, verdict, folders):
    with pytest.warns(mp.MechplanWarning, match="share goals"):
        report = study_plan(mp.load(folders[True], device="cpu"), with_few_goals(goals), contexts=CONTEXTS)
    assert report.verdict == verdict and len(report.reported_goals) == goals


def test_a_direction_that_holds_what_decides_the_lead_counts_as_used(tmp_path):
    """The limit that the docs state: the lead reads only a feature that the goal's direction shares."""
    folder = planted_plan.save(tmp_path, is_used=False, shared=0.3)
    assert study_plan(mp.load(folder, device="cpu"), ITEMS, contexts=CONTEXTS).verdict == "plan used"


def test_a_lead_that_begins_another_is_warned_of(folders):
    rows = [{**row, "lead": row["lead"].replace("ko", "ka ko")} for row in ITEMS]
    with pytest.warns(mp.MechplanWarning, match='"ka ko" begins with the tokens of "ka"'):
        study_plan(mp.load(folders[True], device="cpu"), rows, contexts=CONTEXTS)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (("She is ", "an", "architect"), "She is| an| architect"),
        (("It costs", "about", "$5"), "It costs| about| $5"),
        (("The boys'", " are", "."), "The boys'| are|."),
        (("Voici", "un", "e\u0301te\u0301"), "Voici| un| été"),
        (("Voici", " l'", "eau"), "Voici| l'|eau"),
        (("我有一", "本", "书"), "我有一|本|书"),
        (("Now there\n", "are", 3), "Now there\n|are| 3"),
    ],
)
def test_spaces_go_where_the_language_has_them(row, text):
    rows = [dict(zip(items.COLUMNS, one, strict=True)) for one in (row, ("x", "y", "z"))]
    first = items.read_items([{**one, "prompt": "-" * n + one["prompt"]} for n in range(6) for one in rows])[0]
    assert f"{first.prompt}|{first.lead}|{first.goal}" == text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"items": ITEMS[:2]}, "2 to 12 different"),
        ({"items": [*ITEMS, {"prompt": "x", "lead": "ka"}]}, 'row 65: "goal"'),
        ({"items": "a-the"}, "can't be read"),
        ({"items": 3}, "a-an or much-many"),
        ({"contexts": ["I like the"]}, "holds .{goal}"),
        ({"contexts": ["{GOAL}, the"]}, "holds .{goal}"),
        ({"items": ITEMS[:10] * 3}, "at least 6 different prompts"),
        ({"layers": [3]}, "no layer 3"),
    ],
)
def test_bad_input_is_refused(settings, words, tiny_model):
    with pytest.raises(mp.InputError, match=words):
        study_plan(tiny_model("llama"), **{"items": ITEMS, **settings})


def test_the_command_reads_a_file_and_resumes(used, folders, tmp_path):
    report, out = used
    with open(tmp_path / "items.csv", "w", newline="", encoding="utf-8-sig") as file:
        table = csv.DictWriter(file, items.COLUMNS)
        table.writeheader()
        table.writerows(ITEMS)
    saved = {path: path.stat().st_mtime_ns for path in out.glob("pieces/*")}
    flags = ["--model", str(folders[True]), "--context", *CONTEXTS, "--out", str(out), "--device", "cpu"]
    ended = CliRunner().invoke(app, ["plan", str(tmp_path / "items.csv"), *flags])
    assert ended.exit_code == 0 and ended.stdout.startswith("Plan used"), ended.output
    assert json.loads((out / "summary.json").read_text())["backward"] == report.backward
    assert saved == {path: path.stat().st_mtime_ns for path in out.glob("pieces/*")}


@pytest.mark.acceptance
def test_the_default_run_finds_a_plan_in_a_real_model():
    report = study_plan(mp.load("HuggingFaceTB/SmolLM2-360M-Instruct", device="cpu"))
    print(report)
    assert report.verdict == "plan used" and report.read["goal"] >= 0.7 and report.removed["gain"] >= 0.3
    assert min(report.backward["over_same_lead"], report.backward["over_random"]) >= 0.5
