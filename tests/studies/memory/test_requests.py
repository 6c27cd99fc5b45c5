"""What every request holds, whatever the vote."""

import json
import random
import tempfile
from pathlib import Path

import pytest
from conversations import OPENING, assert_valid, chat, controller, history, tools, word_counts
from hypothesis import given
from hypothesis import strategies as st

from mechplan import InputError
from mechplan.studies.memory import Controller, Policy, Similarity, read_trajectories
from mechplan.studies.memory.logs.conversation import counter, tokens_in

LOGS = Path(__file__).parents[2] / "fixtures" / "logs"
KINDS = st.sampled_from(["tool"] * 4 + ["user", "tool user", "system", "developer", "alone"])


def step(kind, number):
    said = [{"role": role, "content": f"{role} {number}"} for role in kind.split() if role not in ("tool", "alone")]
    return (chat("")[:1] if kind in ("user", "alone") else tools(f"result {number} " * 9)) + said


@given(st.lists(st.tuples(KINDS, st.booleans()), min_size=5, max_size=14), st.booleans(), st.booleans(), st.booleans())
def test_the_latest_request_and_every_instruction_go_out_whole(steps, stable, as_text, limited):
    with tempfile.TemporaryDirectory() as folder:
        policy = Policy(min_tokens=0, max_tokens=200 if limited else None)
        options = {"stable": stable, "note": "text" if as_text else "auto"}
        control = controller(Path(folder) / "s", lambda _: steps[len(seen) - 1][1], policy, **options)
        whole = fed_back = OPENING
        seen = []
        for number, (kind, _) in enumerate(steps):
            seen.append(step(kind, number))
            whole = whole + seen[-1]
            turn = control.prepare(whole, "whole")
            assert turn.failure is None
            assert_valid(turn.messages)
            assert [m for m in whole if m["role"] == "user"][-1] in turn.messages
            instructions = [m for m in whole if m["role"] in ("system", "developer")]
            assert [m for m in turn.messages if m["role"] in ("system", "developer")] == instructions
            assert turn.active == tokens_in(turn.messages, counter())
            assert bool(turn.over_limit) == (limited and turn.active > 200)
            assert not turn.compressed or turn.compressed[-1] == turn.recalled[-1].stop
            fed_back = control(fed_back + seen[-1], "fed back")
            assert fed_back == turn.messages


def test_the_request_that_was_lost(tmp_path):
    messages = json.loads((LOGS / "log-request-lost.json").read_text())
    turn = controller(tmp_path / "s", lambda _: False, Policy()).prepare(messages)
    assert 1 in turn.compressed and turn.active < tokens_in(messages, counter()) / 2
    assert messages[3] in turn.messages and messages[3]["content"].endswith("Do not delete or edit anything.")


def test_a_request_outlasts_a_reminder_beside_a_result_and_goes_once_it_is_replaced(tmp_path):
    control = controller(tmp_path / "s", select=None)
    request = chat("Move nothing.")
    messages = OPENING + request + step("tool user", 1) + history(4)[2:]
    assert request[1] in control(messages)
    assert request[1] not in control(messages + chat("Now move it."))


def test_a_list_that_version_0_1_0_returned_goes_on(tmp_path):
    control = controller(tmp_path / "s", select=None)
    whole = OPENING + chat("a") + chat("b") + chat("c")
    control(whole)
    (memory,) = control.store.memories("default")
    note = chat("Steps 1-1 were put in memory.", f'recall_memory({{"id": "{memory.key[:8]}", "shown": 0}})')
    assert control(OPENING + note + whole[-4:] + chat("d")) == control(whole + chat("d"))


THOUGHT = "think " * 500


@pytest.mark.parametrize(
    "action",
    [
        [{"role": "assistant", "content": "Hi", "reasoning_content": THOUGHT, "reasoning": THOUGHT}],
        [{"role": "assistant", "content": "Hi", "reasoning_details": [{"type": "reasoning.text", "text": THOUGHT}]}],
        [{"role": "assistant", "content": "Hi", "thinking": THOUGHT}],
        [{"role": "assistant", "content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": "Hi"}]}],
        [{"role": "assistant", "content": [{"type": "redacted_thinking", "data": "A" * 5000}, "Hi"]}],
        [{"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "A" * 5000}, "Hi"]}],
        [{"role": "assistant", "content": "Hi", "reasoning": "Hm.", "thinking_blocks": [{"signature": "A" * 5000}]}],
        [{"type": "reasoning", "summary": [], "encrypted_content": "A" * 5000}, {"role": "assistant", "content": "Hi"}],
    ],
)
def test_reasoning_counts_as_tokens_once(action, tmp_path):
    control = controller(tmp_path / "s", lambda _: False, Policy(max_tokens=900))
    plain = control.prepare([*OPENING, {"role": "assistant", "content": "Hi"}])
    assert control.prepare(OPENING + action).active == plain.active + 1000
    assert control.prepare([*OPENING, *action, OPENING[1], *chat("a"), *chat("b")]).compressed == [1]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "system", "content": "rule " * 300}, *history(5)[1:]], "the messages before the first step"),
        (history(5) + tools("x" * 1500), "the last two steps"),
        (OPENING + chat("please " * 300) + history(5)[2:], "older requests"),
    ],
)
def test_a_request_that_stays_over_its_limit_says_why(messages, cause, tmp_path):
    control = controller(tmp_path / "s", policy=Policy(max_tokens=400))
    assert cause in control.prepare(messages).over_limit.partition("must stay: ")[2].partition(", ")[0]
    assert control.prepare(history(40), "short steps").over_limit is None
    control.summarise = lambda _: 1 / 0
    assert "ZeroDivisionError" in control.prepare(history(40), "failing").over_limit


def test_restored_steps_give_way_to_the_limit(tmp_path):
    messages = OPENING + tools("red kite " * 60) + history(4)[2:]
    for limit, restored in ((400, [1]), (200, [])):
        control = controller(tmp_path / str(limit), policy=Policy(0, limit), select=lambda *_: [1])
        control(messages)
        turn = control.prepare(messages + tools("kite"))
        assert turn.restored == restored and turn.active <= limit


def test_an_unknown_item_is_carried_and_warned_of(tmp_path):
    item = {"type": "compaction", "encrypted_content": "e30="}
    with pytest.warns(UserWarning, match="1 of 'compaction'"):
        turn = controller(tmp_path / "s").prepare([*history(2), item, *history(4)[2:]])
    assert turn.compressed == [1, 3, 4] and item in turn.messages


def test_the_recall_tool(tmp_path):
    control = controller(tmp_path / "s")
    messages = history(6) + tools("long " * 9000) + history(2)[2:]
    assert control.recall("{}", messages).startswith("Nothing is in memory")
    control(messages)
    assert control.recall({"query": "ZX1004"}, messages).startswith("Step 4:\nassistant: Tool call: get({})\ntool: the")
    assert "ZX1002" in control.recall('{"steps": [2, 99]}', control(messages))
    assert control.recall({"steps": [7]}, messages).endswith('{"steps": [7], "offset": 12288}.]')
    assert control.recall({"steps": [1, 7]}, messages).endswith("no room for steps [7]. Ask for them by number.")
    for bad in ("{", "[]", {"steps": [0, 8, True, "1"]}, {"id": "a", "shown": 0}):
        assert control.recall(bad, messages).startswith("Steps 1-7 are in memory. Give")
    assert control.recall({"steps": [1]}, messages, "another").startswith("Nothing")
    assert control.recall({"steps": [1]}, history(9, "edited")).startswith("Nothing")
    with pytest.raises(InputError, match="api is one of"):
        control.recall_tool("gemini")


@pytest.mark.acceptance
@pytest.mark.parametrize("chance", [0, 0.5, 1], ids=["never", "coin", "always"])
def test_no_airline_request_lacks_the_users_latest_message(chance, data, tmp_path):
    from transformers import AutoTokenizer

    count = counter(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    rng = random.Random(0)
    control = Controller(tmp_path / "s", lambda _: rng.random() < chance, similarity=Similarity(), count=count)
    whole = lacking = lacking_in_recent = 0
    for number, run in enumerate(read_trajectories(data("airline-trajectories.json.gz"))):
        for point in run.points:
            messages = point.history.messages
            latest = [message for message in messages if message["role"] == "user"][-1]
            lacking += latest not in control(messages, str(number))
            lacking_in_recent += latest not in point.history.recent()
            whole += tokens_in(messages, count)
    share = sum(account.total for account in control.accounts.values()) / whole
    print(f"lacking {lacking}, and in Recent2 {lacking_in_recent}; share of the tokens {share:.3f}")
    assert lacking == 0 < lacking_in_recent and not any(account.failures for account in control.accounts.values())
    assert share <= 0.9 or not chance


def test_the_end_of_a_long_text_reaches_an_encoder_that_reads_only_a_start():
    seen = []

    def short_sighted(texts):
        seen.extend(texts)
        return word_counts([" ".join(text.split()[:200]) for text in texts])

    long = "filler " * 900 + "the gate code is marigold"
    documents = [[long], ["the weather"], ["filler"]]
    assert Similarity(short_sighted).nearest(["gate code marigold"], documents, 1) == [0]
    assert Similarity(short_sighted).nearest([long.replace("filler", "other")], [["gate code"], ["sun"]], 1) == [0]
    assert max(len(text.split()) for text in seen) <= 200
