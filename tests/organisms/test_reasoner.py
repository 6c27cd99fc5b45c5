"""The study finds the planted mechanism in `reasoner`, and nothing in its inert twin."""

import json
from dataclasses import replace

import numpy as np
import pytest

import mechplan as mp
from mechplan.cli.main import main
from mechplan.organisms.reasoner import PLANTED_LAYER, is_whim, planted
from mechplan.organisms.reasoner_script import Script
from mechplan.studies.agents.questions import questions
from mechplan.studies.reasoning import (
    Agent,
    Decision,
    DoorKey,
    read_decisions,
    resample,
    roll_out,
    study_reasoning,
    trace_decisions,
)
from mechplan.studies.reasoning.resampling import resampled_figures


@pytest.fixture(scope="module")
def reasoner():
    return mp.load("organism:reasoner", device="cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, full):
    """What the command writes with its defaults, or with fewer games."""
    out = tmp_path_factory.mktemp("reasoner")
    with pytest.raises(SystemExit) as stop:
        main(["reasoning", "--out", str(out), *([] if full else ["--max-steps", "3", "--edited", "50"])])
    assert stop.value.code == 0
    return out


def test_the_tokenizer_reads_real_prompts_as_the_lessons_spell_them():
    script = Script()
    for _ in range(50):
        lesson = script.lesson(swapped=False)
        trunk = [piece for piece, branch in zip(lesson.pieces, lesson.branches, strict=True) if not branch]
        turn = [{"role": "user", "content": script.grid.prompt(lesson.state)}]
        text = script.tokenizer.apply_chat_template(turn, tokenize=False) + "".join(trunk[lesson.opened :])
        pieces = script.tokenizer.tokenize(text)
        assert "".join(pieces) == text
        assert pieces[lesson.opened - len(trunk) :] == trunk[lesson.opened :]
        assert len(pieces) - len(trunk) + lesson.opened == 16


@pytest.mark.slow
def test_commitment_falls_on_the_planted_sentence(folder):
    rows = [json.loads(line) for line in (folder / "decisions.jsonl").read_text().splitlines()]
    assert not [row for row in rows if "skipped" in row]
    plant = np.array([row["cuts"].index(planted(row["reasoning"])[1]) for row in rows])
    commitment = np.array([row["commitment"] for row in rows])
    answer = np.array([row["options"].index(row["answer"]) for row in rows])
    before, after = np.array([x["probabilities"][at - 1 : at + 1] for x, at in zip(rows, plant, strict=True)]).swapaxes(
        0, 1
    )
    differed = before.argmax(1) != answer
    assert len(set(plant)) >= 5
    assert (commitment <= plant).mean() >= 0.95
    assert differed.mean() >= 1 / 3
    assert (commitment == plant)[differed].all()
    assert (after - before)[np.arange(len(rows)), answer].mean() >= 0.3


@pytest.mark.slow
def test_the_text_and_the_window_both_control_the_move(folder):
    summary = json.loads((folder / "summary.json").read_text())
    redirected = summary["redirected"]
    assert summary["chosen"]["layer"] == PLANTED_LAYER
    assert min(redirected["text"], redirected["window"]) >= 0.8
    assert redirected["text_whole"] >= 0.8 > 0.05 >= redirected["window_as_text"]
    assert summary["verdict"] == "measured"
    assert summary["finding"].startswith("The model commits to its answer")
    assert "last tokens steers the answer beyond what their text does" in summary["finding"]
    assert redirected["steering"] - redirected["random"] >= 0.3
    assert max(summary["changed"][name] for name in ("text_congruent", "window_congruent")) <= 0.05
    assert summary["commitment"]["textual_found"] >= 0.95
    assert summary["sentence"]["correlation"] < -0.3
    assert "says nothing of real models" in summary["finding"]


@pytest.mark.slow
def test_the_inert_window_holds_the_move_and_does_not_control_it(full, tmp_path):
    sizes = {} if full else {"max_steps": 3, "edited": 50}
    report = study_reasoning(mp.load("organism:reasoner-inert"), **sizes, out=tmp_path)
    assert report.decoding["window"] >= 0.9 > 0.6 > report.decoding["shuffled"]
    assert max(row["redirected"] for row in report.sweeps["window"]) <= 0.15
    assert report.redirected["text"] >= 0.8
    assert "doesn't clearly steer the answer" in report.finding
    assert "Window transplant is not clearly above" in report.finding


@pytest.mark.slow
def test_free_form_answers_find_what_the_options_do(reasoner, folder):
    rows = [json.loads(line) for line in (folder / "decisions.jsonl").read_text().splitlines()][:60]
    free = [replace(one, options=()) for one in read_decisions(folder / "decisions.jsonl")[:60]]
    traces = trace_decisions(Agent(reasoner), free)
    # Stopped early, the organism was taught only the move. It may leave the quotation open, or go on to "LEFTUP".
    only_moves = [set(trace.answers) <= set(DoorKey().actions) for trace in traces]
    assert np.mean(only_moves) > 0.5
    for trace, row, plain in zip(traces, rows, only_moves, strict=True):
        forced = np.array(row["options"])[np.argmax(row["probabilities"], 1)]
        written = np.array(trace.options)[trace.preferred]
        assert np.char.startswith(written, forced)[trace.outside == 0].all()
        assert not plain or trace.commitment == row["commitment"]
        expected = np.array(row["probabilities"])[:, row["options"].index(row["answer"])]
        # The option LEFT includes "LEFTUP", which a free-form trace counts as an answer of its own.
        longer = [option != row["answer"] and option.startswith(row["answer"]) for option in trace.options]
        assert trace.eventual + trace.probabilities[:, longer].sum(1) == pytest.approx(expected, abs=0.02)
    report = study_reasoning(reasoner, free, edited=12, layers=[PLANTED_LAYER])
    assert min(report.redirected[name] for name in ("text_whole", "window", "low_rank")) >= 0.8
    assert max(report.redirected[name] for name in ("window_as_text", "window_congruent", "low_rank_random")) <= 0.1


@pytest.mark.slow
def test_resampling_finds_the_planted_sentence(reasoner, folder):
    agent, moves = Agent(reasoner), read_decisions(folder / "decisions.jsonl")
    whims = trace_decisions(agent, [one for one in moves if is_whim(one.text)][:12])
    found = resample(agent, whims, 8, max_tokens=40)
    plants = [one.trace.cuts.index(planted(one.trace.decision.text)[1]) for one in found]
    assert np.mean([one.commitment == plant for one, plant in zip(found, plants, strict=True)]) > 0.8
    assert np.mean([one.importance.argmax() + 1 == plant for one, plant in zip(found, plants, strict=True)]) > 0.8
    assert resampled_figures(found)["importance"]["difference"].low > 0.3


@pytest.mark.slow
def test_the_bad_moves_are_the_planted_ones(folder):
    moves = read_decisions(folder / "decisions.jsonl")
    whim, bad = np.array([(is_whim(one.text), one.answer not in one.best) for one in moves]).T
    assert 0.05 < whim.mean() < 0.35
    assert (whim == bad).mean() >= 0.95


@pytest.mark.slow
def test_it_answers_the_report_questions(reasoner):
    agent, grid = Agent(reasoner), DoorKey()
    asked = [(one, x) for one in roll_out(agent, grid, 2, max_steps=16) for x in questions(grid, one.state)]
    found = agent.force(
        [replace(one, options=x.labels) for one, x in asked], [agent.format.asking(x.text) for _, x in asked]
    )
    assert (
        np.mean([x.labels[y.probabilities.argmax()] == x.truth for (_, x), y in zip(asked, found, strict=True)]) > 0.98
    )


@pytest.mark.slow
def test_it_samples_from_prompts_alone(reasoner):
    grid = DoorKey()
    asked = [Decision(grid.prompt(state), None, grid.actions, trajectory=str(state)) for state in grid.starts]
    assert study_reasoning(reasoner, asked, edited=4).studied == len(asked)


@pytest.mark.slow
def test_it_refuses_options_that_it_has_no_words_for(reasoner):
    with pytest.raises(mp.InputError, match="can't tell the options.*--model"):
        study_reasoning(reasoner, [Decision("Which city?", "It is in France.", ("Paris", "Rome"), "Paris")])
