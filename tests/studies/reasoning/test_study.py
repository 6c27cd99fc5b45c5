import json
from dataclasses import replace

import pytest
from tiny_traces import FUSING, OPTIONS, decisions

import mechplan as mp
from mechplan.studies.reasoning import Decision, read_decisions, study_reasoning

QUICK = {"suffix": FUSING, "edited": 3, "layers": [1]}


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3.5"])
def test_the_study_chooses_on_some_trajectories_and_reports_on_others(twins, family):
    report = study_reasoning(twins(family)[0], decisions(16), **QUICK)
    assert all(0 <= report.redirected[name] <= 1 for name in ("text", "window", "low_rank", "steering", "random"))
    assert report.chosen["reported_on"]
    assert not set(report.chosen["chosen_on"]) & set(report.chosen["reported_on"])


def test_every_decision_that_is_left_out_is_counted_and_named(twins, tmp_path):
    good, *others = decisions(5)
    faults = [{"reasoning": " "}, {"answer": None}, {"answer": "<b>Bob</b>"}, {"reasoning": "The cat sat. " * 900}]
    bad = [replace(one, **fault, where=f"row {i}") for i, (one, fault) in enumerate(zip(others, faults, strict=True))]
    report = study_reasoning(twins("llama")[0], [good, *bad], **QUICK, out=tmp_path)
    reasons = ["empty_trace", "missing_answer", "unparsable_answer", "past_context"]
    assert report.skipped == dict.fromkeys(reasons, 1) | {"cut_off": 0}
    assert [(x["where"], x["reason"]) for x in report.skipped_decisions] == [
        (f"row {i}", x) for i, x in enumerate(reasons)
    ]
    page = (tmp_path / "report.html").read_text()
    assert all(f"row {i}" in page for i in range(4))
    assert "<b>Bob" not in page
    assert report.redirected["window"] is None
    assert "second trajectory" in report.unmeasured["window_edits"]
    assert [one.text for one in read_decisions(tmp_path / "decisions.jsonl")][0] == good.text


def test_a_model_that_never_answers_gives_a_report_that_says_so(twins):
    asked = [Decision(prompt, None, OPTIONS) for prompt in ("Who went?", "Who gave?", "The cat sat. " * 900)]
    report = study_reasoning(twins("llama")[0], asked, max_tokens=4)
    assert (report.decisions, report.studied, report.commitment_median) == (3, 0, None)
    assert (report.skipped["past_context"], report.skipped["cut_off"]) == (1, 2)
    assert report.finding.startswith("Nothing could be measured: 3 of 3")


@pytest.mark.parametrize(("prompt", "key"), [("Who went?", "answer"), ('Reply with {"action": "<name>"}.', "action")])
def test_the_suffix_opens_the_json_that_the_prompt_asks_for(twins, prompt, key):
    report = study_reasoning(twins("llama")[0], [Decision(prompt, "", OPTIONS)])
    assert report.settings["suffix"] == f'\n\n{{\n  "{key}": "'


def test_a_run_resumes_to_the_same_summary_and_refuses_another(twins, tmp_path):
    model, given = twins("llama")[0], decisions(12)
    study_reasoning(model, given, **QUICK, out=tmp_path)
    whole = json.loads((tmp_path / "summary.json").read_text())
    for piece in sorted((tmp_path / "pieces").iterdir())[::2]:
        piece.unlink()
    assert study_reasoning(model, given, **QUICK, out=tmp_path).summary == whole
    with pytest.raises(mp.InputError, match="different run"):
        study_reasoning(model, given[1:], **QUICK, out=tmp_path)


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ([], {}, "list of Decision"),
        ("traces.jsonl", {}, "read_decisions"),
        (None, {"layers": [3]}, "no layer 3.*0 to 2"),
        (None, {"window": 0}, "1 or more"),
        (None, {"preset": "gpt"}, "harmony, think, chat"),
        (None, {"suffix": ""}, "suffix is empty"),
    ],
)
def test_bad_settings(twins, given, settings, message):
    with pytest.raises(mp.InputError, match=message):
        study_reasoning(twins("llama")[0], given, **settings)
