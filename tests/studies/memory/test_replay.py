import json
import socket
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from conversations import OPENING, chat, mock_endpoint, tools, word_counts

import mechplan as mp
from mechplan.cli.main import main
from mechplan.studies.memory import (
    Bundle,
    Endpoint,
    LLMSummariser,
    Policy,
    Similarity,
    generate_runs,
    similarity,
    study_memory,
)
from mechplan.studies.memory.logs.conversation import Conversation
from mechplan.studies.memory.probes.bundle import live
from mechplan.studies.memory.probes.fitting import constant
from mechplan.studies.memory.replay.actions import log_probs
from mechplan.studies.memory.replay.report import _opening
from mechplan.toolkit import Estimate

pytestmark = pytest.mark.filterwarnings("ignore:Some heads had only one class")


def replay(model, runs, **options):
    options = {"policy": Policy(min_tokens=300), "similarity": Similarity(word_counts), "cache": False, **options}
    return study_memory(model, runs, **options)


def voting(model, answer, tasks=()):
    return Bundle(live(model), {("compress", "recent"): [constant(32, answer)] * 5}, tasks, {})


def test_a_run_counted_by_hand(tiny_model):
    model = tiny_model("llama")
    blocks = [tools("AB1234 " + "x " * 200), chat("a"), chat("b"), chat("CD5678"), chat("c", "AB1234, CD5678, EF9012")]
    run = {"task_id": 1, "messages": OPENING + sum(blocks, [])}
    report = replay(model, [run], bundle=voting(model, True), every=4)
    kept = {name: own["evidence_kept"] for name, own in report.policies.items()}
    assert kept == dict.fromkeys(kept, 1.0) | {"recent": 0.5, "no_recall": 0.5}
    assert (report.evidence, report.lost_by_recent) == (2, 1)

    def cost(message):
        text = message["content"] or "Tool call: get({})"
        return len(model.tokenizer(text, add_special_tokens=False).input_ids) + 4

    sent = [m for turn in range(5) for m in Conversation(OPENING, blocks[:turn]).messages]
    assert report.policies["full"]["tokens"] == report.policies["no_compression"]["tokens"] == sum(map(cost, sent))
    ours = report.policies["pamer"]
    assert ours["compressions"] == 1 and ours["calls"] > 400 and ours["tokens"] == ours["sent"] + ours["calls"]

    never = replay(model, [run], bundle=voting(model, False))
    assert never.policies["pamer+"]["token_share"] == 1 and never.finding.startswith("PaMER+ never compressed")


@pytest.mark.parametrize(
    ("share", "recovered", "opening"),
    [
        (0.9, 0.1, "The controller saves tokens, and its probe beats chance"),
        (1.1, -0.1, "The controller does not clearly save tokens, and its probe does not clearly beat chance"),
    ],
)
def test_the_opening_sentence_follows_the_intervals(share, recovered, opening):
    vote = {"recovered": Estimate(0.2, recovered, 0.3), "token_share": Estimate(0, -0.1, 0.1)}
    assert _opening(Estimate(0.8, 0.7, share), vote).startswith(opening)


def test_the_share_of_requests_that_hold_the_users_latest_message(tiny_model):
    model = tiny_model("llama")
    run = OPENING + chat("Move nothing.") + [m for _ in range(5) for m in tools("x " * 200)]
    report = replay(model, [run], bundle=voting(model, True), every=1)
    kept = {name: own["request_kept"] for name, own in report.policies.items()}
    assert kept == dict.fromkeys(kept, 1.0) | {"recent": 0.5} and report.policies["pamer"]["compressions"]
    assert all(own["action_log_prob"] is None for own in json.loads(json.dumps(report.summary))["policies"].values())


def test_a_logs_reasoning_counts_as_tokens(tiny_model):
    model = tiny_model("llama")
    thinking = [{**chat("a")[0], "reasoning_content": "Let me think."}, *chat("a")[1:]]
    runs = [OPENING + first + chat("b") for first in (chat("a"), thinking)]
    plain, thought = (replay(model, [run], bundle=voting(model, True)).policies for run in runs)
    size = len(model.tokenizer("Let me think.", add_special_tokens=False).input_ids)
    assert {thought[name]["tokens"] - plain[name]["tokens"] for name in plain} == {size}


def test_the_actions_log_probability_is_the_plain_models(tiny_model, tiny_folder, tmp_path):
    model = tiny_model("llama")
    blocks = [chat("x " * 200), chat("a"), chat("b"), chat("c", "Use AB1234.")]
    options = {"bundle": voting(model, True), "action_points": 5, "out": tmp_path}
    report = replay(model, [OPENING + sum(blocks, [])], **options)

    def by_hand(messages):
        template = partial(model.tokenizer.apply_chat_template, tokenize=False)
        prompt = template(messages, add_generation_prompt=True)
        texts = prompt, template([*messages, blocks[3][0]]).removeprefix(prompt)
        before, action = (model.tokenizer(text, add_special_tokens=False).input_ids for text in texts)
        with torch.no_grad():
            scores = tiny.reference(tiny_folder("llama"))(torch.tensor([before + action])).logits[0].log_softmax(-1)
        return sum(float(scores[len(before) + i - 1, token]) for i, token in enumerate(action))

    found = {name: own["action_log_prob"] for name, own in report.policies.items()}
    assert report.action_points == 1 and abs(found["full"] - found["recent"]) > 0.01
    assert found["full"] == found["no_compression"] == pytest.approx(by_hand(OPENING + sum(blocks[:3], [])), abs=1e-3)
    assert found["recent"] == pytest.approx(by_hand(OPENING + sum(blocks[1:3], [])), abs=1e-3)
    assert report.policies["pamer"]["action_log_prob_change"] == pytest.approx(found["pamer"] - found["full"])
    assert replay(model, [OPENING + sum(blocks, [])], **options).policies["pamer"]["action_log_prob"] == found["pamer"]


def test_scoring_an_action_in_half_precision_takes_no_passes_for_a_noise_floor(tiny_folder, monkeypatch):
    model = mp.load(tiny_folder("llama"), dtype="bfloat16", device="cpu")
    monkeypatch.setattr("mechplan.engine.noise.floor", lambda *_: pytest.fail("rounding was measured"))
    point = generate_runs(1, 2)[0].points[-1]
    assert log_probs(point, [point.history.messages], live(model))["values"] < 0


def test_tasks_that_a_bundle_saw_are_not_replayed(tiny_model):
    model, runs = tiny_model("llama"), generate_runs(2, 4)
    report = replay(model, runs, bundle=voting(model, True, ["generated-1"]))
    assert (report.runs, report.runs_seen_by_bundle) == (1, 1)
    with pytest.raises(mp.InputError, match="every one of these tasks"):
        replay(model, runs[:1], bundle=voting(model, True, ["generated-1"]))
    with pytest.raises(mp.InputError, match="differ"):
        replay(tiny_model("qwen3"), runs, bundle=voting(model, True))


def test_a_replay_resumes_and_contacts_nothing(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was attempted"))
    first = replay(tiny_model("llama"), generate_runs(5, 14), out=tmp_path)
    policies = first.policies
    assert policies["recent"]["tokens"] < policies["no_recall"]["tokens"] < policies["full"]["tokens"]
    assert policies["pamer+"]["recovered"] > policies["recent"]["recovered"] == 0
    assert policies["pamer+"]["local"] > policies["no_probe"]["local"] == 0
    (tmp_path / "pieces" / "run-1.safetensors").unlink()
    np.testing.assert_equal(replay(tiny_model("llama"), generate_runs(5, 14), out=tmp_path).policies, policies)


def test_an_endpoint_that_refuses_stops_the_replay_before_it_starts(tiny_model):
    with mock_endpoint((404, "{}")) as (url, requests), pytest.raises(mp.InputError, match="404"):
        replay(tiny_model("llama"), generate_runs(5, 14), summarise=LLMSummariser(Endpoint(url, "m")))
    assert len(requests) == 1


def test_failures_are_reported(tiny_model):
    model = tiny_model("llama")
    with pytest.warns(mp.MechplanWarning, match="the whole history was sent"):
        report = replay(model, generate_runs(1, 8), bundle=voting(model, True), summarise=lambda _: "")
    assert report.policies["pamer"]["failures"] and report.policies["pamer"]["token_share"] > 1


@pytest.fixture
def command(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MECHPLAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(similarity, "_load", lambda _: word_counts)
    monkeypatch.chdir(tmp_path)
    for name, runs in {"seen": generate_runs(9, 8)[:6], "new": generate_runs(9, 8)[6:]}.items():
        (tmp_path / name).write_text("\n".join(json.dumps({"task_id": r.task, "messages": r.messages}) for r in runs))

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([*arguments, "--model", str(tiny_folder("llama")), "--out", arguments[0]])
        path = tmp_path / arguments[0] / "summary.json"
        return json.loads(path.read_text()) if stop.value.code == 0 else (stop.value.code, capsys.readouterr().err)

    return run


def test_the_commands_from_an_annotator_to_a_replay(command):
    with mock_endpoint(*["yes", "no"] * 9, "[1]") as (url, requests):
        named = ["--endpoint", url, "--endpoint-model", "m"]
        probed = command(
            "probe", "seen", "--target", "compress", "--context", "recent", "--labels", "annotator", *named
        )
        assert probed["targets"]["compress"]["labels"] == "model-labelled" and len(requests) == 18
        assert {"auroc", "metadata_auroc", "shuffled_auroc"} <= probed["targets"]["compress"].keys()
        flags = ["--bundle", "probe", "--limit", "2", "--min-tokens", "200", "--summariser", "llm", "--selector", "llm"]
        replayed = command("memory", "new", *flags, *named)
    assert replayed["runs"] == 2 and not replayed["synthetic"] and replayed["labels"] == "model-labelled"
    assert {"full", "recent", "periodic", "pamer", "pamer+"} <= replayed["policies"].keys()
    assert sum(own["calls"] for own in replayed["policies"].values()) == 77 * (len(requests) - 19) > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["probe", "absent.json"], "absent.json can't be read"),
        (["probe", "seen", "--labels", "annotator"], "no default endpoint"),
        (["memory", "seen", "--endpoint-model", "m"], "nothing would use it"),
        (["memory", "new"], "found 3 task"),
        (["memory", "new", "--bundle", "seen"], "can't be read"),
    ],
)
def test_bad_input_exits_with_2(command, arguments, words):
    code, message = command(*arguments)
    assert code == 2 and words in message


@pytest.mark.acceptance
def test_pamer_plus_saves_tokens_and_keeps_evidence_on_the_airline_runs(smollm, data):
    ours = study_memory(smollm, data("airline-trajectories.json.gz"), limit=50).policies["pamer+"]
    assert ours["token_share"] <= 0.9 and ours["recovered"] >= 0.5
