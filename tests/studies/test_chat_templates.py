"""The studies read exactly a template's tokens, and saved work is never mixed across a change in them."""

import datetime
import json
import os
import zipfile
from pathlib import Path

import chat_templates as templates
import numpy as np
import pytest
import released
import released_chat
import torch
from safetensors.numpy import load_file

import mechplan as mp
from mechplan.studies.memory import Bundle, generate_runs, read_trajectories, study_preaction
from mechplan.studies.memory.probes.features import Features
from mechplan.studies.memory.replay import actions
from mechplan.studies.reasoning import Agent, Decision

ASKED = [{"role": "user", "content": "When John and Mary went"}]
SUFFIX = '\n\n{\n  "action": "'


def theirs(model, **options):
    found = model.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_dict=True, **options)
    return tuple(found["input_ids"])


@pytest.mark.parametrize(
    ("template", "options"),
    [(templates.NO_FIRST_TOKEN, {}), (templates.OPTIONAL, {"enable_thinking": False, "tools": [{"name": "f"}]})],
)
def test_agents_and_features_read_the_templates_ids(template, options, model_with):
    model = model_with(template)
    expected = theirs(model, **options)
    assert Features(model, False, None, options).encode(ASKED) == expected
    agent = Agent(model, template_options=options)
    for prompt in (ASKED, ASKED[0]["content"]):
        decision = Decision(prompt, "\nThen Dan", ("Tom", "Sid"))
        assert agent.run([decision.cut(0)], "").examples[0].tokens == expected
        assert agent.token_starts(decision.cut(0))[0] == len(expected)
        text = model.tokenizer.decode(expected) + decision.text + SUFFIX
        assert agent.run([decision]).examples[0].tokens == tuple(model.tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize(("template", "first"), [(templates.NO_FIRST_TOKEN, ()), (templates.NO_DEVELOPER, (1,))])
def test_text_that_has_been_through_the_template_starts_as_the_template_does(template, first, model_with):
    agent = Agent(model_with(template))
    assert agent.run([Decision("</s>", "", ("Tom", "Sid"))], "").examples[0].tokens == (*first, 0)


@pytest.mark.parametrize("arguments", [{"code": "X7"}, '{"code": "X7"}'])
def test_a_logs_tool_calls_reach_the_template_as_they_were_given(arguments, model_with):
    model = model_with(templates.QUOTED_ARGUMENTS)
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": arguments}}
    history = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "4A"}]
    (run,) = read_trajectories([{"messages": [*history, {"role": "assistant", "content": "Done"}]}])
    expected = model.tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert Features(model, False).encode(run.points[-1].history.messages) == tuple(expected)
    saved = json.loads(json.dumps(run.points[-1].history.messages))
    scored = actions.log_probs(run.points[-1], [saved], Features(model, False))["values"]
    prompts = mp.Prompts([expected], columns={"action": [[list(Features(model, False).action(run.points[-1]))]]})
    np.testing.assert_allclose(scored, mp.Run(model, prompts).measure(mp.log_prob("action")).values, rtol=1e-6)


def test_a_logs_tools_reach_a_template_that_renders_them_and_its_bundle_keeps_them(model_with, tmp_path):
    model = model_with(templates.OPTIONAL)
    tools = [{"type": "function", "function": {"name": "look_up", "description": "Finds.", "parameters": {}}}]
    records = [{"task_id": run.task, "messages": run.messages, "tools": tools} for run in generate_runs(6, 3)]
    point = read_trajectories(records)[0].points[0]
    assert Features(model, False).at(point, ASKED) == theirs(model, tools=tools) != theirs(model)
    assert Features(model, False, None, {"tools": []}).at(point, ASKED) == theirs(model)
    assert "look_up" not in model.tokenizer.decode(Features(model, False, as_released=True).at(point, ASKED))
    study_preaction(model, records, targets=["tool_call"], cache=False, out=tmp_path)
    bundle = Bundle.load(tmp_path, model)
    scores = [bundle.score(ASKED, "tool_call", tools=given) for given in ((), tools, [{"name": "other"}])]
    assert scores[0] == scores[1] != scores[2]
    for other in ([{"name": "other"}], []):
        changed = [{**record, "tools": other} for record in records]
        with pytest.raises(mp.InputError, match="not the same: .*tools"):
            study_preaction(model, changed, targets=["tool_call"], cache=False, out=tmp_path)


def test_a_bundle_keeps_its_rendering_and_refuses_another_template(model_with, tmp_path):
    model = model_with(templates.DATED)
    options = {"date": "2025-03-04"}
    settings = {"targets": ["tool_call"], "cache": False, "out": tmp_path}
    bundle, report = study_preaction(model, generate_runs(6, 3), template_options=options, **settings)
    assert report.settings["template_options"] == options
    loaded = Bundle.load(tmp_path, model)
    assert "4 March 2025" in model.tokenizer.decode(loaded.features.encode(ASKED))
    assert loaded.score(ASKED, "tool_call") == bundle.score(ASKED, "tool_call")
    with pytest.raises(mp.InputError, match="different run"):
        study_preaction(model, generate_runs(6, 3), **settings)
    with pytest.raises(mp.InputError, match="another chat template"):
        Bundle.load(tmp_path, model_with(templates.NO_FIRST_TOKEN))


def test_a_version_2_bundle_loads_with_its_date(tiny_model, monkeypatch):
    model = tiny_model("llama")
    monkeypatch.setattr(model.tokenizer, "chat_template", templates.DATED)
    bundle = Bundle.load(released.SETS.parent / "bundle-v2.safetensors", model)
    assert "4 March 2025" in model.tokenizer.decode(bundle.features.encode(ASKED))
    assert bundle.tasks == ["a"] and bundle.vote(ASKED)


@pytest.fixture
def saved(case, tmp_path, monkeypatch, resumable):
    """The case's function. Its folder, as version 0.1.0 left it, is "saved"."""
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(released_chat.ARCHIVES / f"{case}.zip") as packed:
        packed.extractall("saved")
    noon = datetime.datetime.combine(released_chat.WRITTEN_ON, datetime.time(12)).timestamp()
    os.utime("saved/run.json", (noon, noon))
    return released_chat.prepare(case)


def pieces(folder):
    return {path.name: load_file(path) for path in Path(folder).glob("pieces/*")}


def told(run, capsys):
    run("saved")
    return capsys.readouterr().err


SLOW = ("reasoning", "belief", "memory", "probe")
CORRECTED = [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in released_chat.CASES if x != "unchanged"]


@pytest.mark.parametrize("case", CORRECTED)
def test_a_released_folder_whose_tokens_were_corrected_is_computed_again_once(case, saved, capsys):
    before = pieces("saved")
    assert "computed again: version 0.1.0 gave these chat prompts other tokens" in told(saved, capsys)
    saved("fresh")
    np.testing.assert_equal(pieces("saved"), pieces("fresh"))
    with pytest.raises(AssertionError):
        np.testing.assert_equal(pieces("saved"), before)
    assert "computed again" not in told(saved, capsys)
    np.testing.assert_equal(pieces("saved/version-0.1.0"), before)
    assert mp.Report.load("saved/version-0.1.0").summary


@pytest.mark.parametrize("case", ["unchanged"])
def test_a_released_folder_whose_tokens_were_right_keeps_its_pieces(case, saved, capsys):
    def written():
        return {path.name: path.stat().st_mtime_ns for path in Path("saved/pieces").iterdir()}

    before = written()
    assert "computed again" not in told(saved, capsys)
    assert written() == before


@pytest.mark.parametrize("case", ["dated"])
def test_a_run_on_a_template_that_prints_the_date_resumes_on_another_day(case, saved, monkeypatch):
    class Tomorrow(datetime.datetime):
        now = staticmethod(lambda: datetime.datetime.now() + datetime.timedelta(1))

    saved("new")
    before = pieces("new")
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Tomorrow)
    saved("new")
    np.testing.assert_equal(pieces("new"), before)


@pytest.mark.parametrize("case", ["reasoning"])
def test_a_released_study_is_not_taken_for_one_with_template_options(case, saved, capsys):
    line = [*released.COMMANDS["reasoning"].split(), "--device", "cpu", "--out", "saved"]
    assert released.command(*line, "--template-options", '{"date": "2025-03-04"}') == 2
    assert "different run" in capsys.readouterr().err


@pytest.mark.parametrize("case", ["sweep", "dated"])
def test_another_runs_released_folder_is_still_refused_and_kept(case, saved):
    before = pieces("saved")
    with pytest.raises(mp.InputError, match="different run"):
        saved("saved", seed=1)
    np.testing.assert_equal(pieces("saved"), before)


@pytest.mark.parametrize("case", ["probe"])
def test_a_bundle_of_version_1_keeps_the_old_way(case, saved):
    model = mp.load("agent", device="cpu")
    bundle = Bundle.load("saved", model)
    bundle.save("again.safetensors")
    tokens = (model.tokenizer.bos_token_id, *theirs(model))
    with torch.no_grad():
        state = model.run_with_cache(torch.tensor([tokens]))[1]["unembed.hook_in"][:, -1].numpy()
    expected = np.mean([head.scores(state) for head in bundle.heads_for("tool_call", "full")])
    for one in (bundle, Bundle.load("again.safetensors", model)):
        assert one.features.encode(ASKED) == tokens
        assert one.score(ASKED, "tool_call") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("case", ["sweep"])
def test_a_command_takes_the_templates_options_and_records_them(case, saved, capsys):
    Path("writer/chat_template.jinja").write_text(templates.OPTIONAL)
    pairs = released_chat.chat_pairs()
    rows = zip(pairs.base.rows, pairs.donor.rows, strict=True)
    Path("chat.json").write_text(json.dumps([{"base": a.content, "donor": b.content, **a.columns} for a, b in rows]))
    command = ["handoff", "chat.json", "--model", "writer", "--device", "cpu", "--template-options"]
    assert released.command(*command, '{"enable_thinking": false}') == 0
    assert released.command(*command, '{"enable_thinking": true}') == 0
    used = [json.loads(path.read_text())["settings"]["template_options"] for path in Path().glob("runs/*/summary.json")]
    assert sorted(options["enable_thinking"] for options in used) == [False, True]
    capsys.readouterr()
    assert released.command(*command, "enable_thinking") == 2
    said = capsys.readouterr().err
    assert "--template-options" in said and "Loading" not in said
