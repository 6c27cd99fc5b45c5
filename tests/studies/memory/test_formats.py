import json
import random
import sys
import warnings
import zipfile
from pathlib import Path

import log_shapes as shapes
import pandas as pd
import pytest
from conversations import OPENING, assert_valid, chat, tools

from mechplan import InputError, MechplanWarning
from mechplan.studies.memory import read_trajectories
from mechplan.studies.memory.logs import files
from mechplan.studies.memory.logs.conversation import is_complete, text_of

pytestmark = pytest.mark.filterwarnings("error::mechplan.MechplanWarning")

LOGS = Path(__file__).parents[2] / "fixtures" / "logs"
GOOD = json.dumps({"messages": OPENING + chat("Thanks.")})


def written(folder, values, name="log.jsonl"):
    (folder / name).write_text("\n".join(map(json.dumps, values)))
    return folder / name


def exchanges(run):
    """Each call's name and arguments, with its result."""
    results = {m["tool_call_id"]: m["content"] for m in run.messages if m["role"] == "tool"}
    calls = [call for message in run.messages for call in message.get("tool_calls", [])]
    return [(one["function"]["name"], one["function"]["arguments"], results.get(one["id"])) for one in calls]


def assert_is_the_conversation(run, has_system=True):
    assert_valid(run.messages)
    assert run.conversation.prefix == shapes.OPENING[not has_system :] and run.messages[-1] == shapes.CLOSING
    assert exchanges(run) == [("weather", '{"city": "Oslo"}', "4 C"), ("time", '{"city": "Oslo"}', "09:10")]
    assert [point.action["content"] for point in run.points] == ["", shapes.ANSWER]
    assert run.reasoning == [{"reasoning_content": "Hm."}, {}] and "Hm." not in json.dumps(run.messages)


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_every_shape_gives_the_same_conversation(shape, tmp_path):
    (run,) = read_trajectories(written(tmp_path, shape()))
    assert_is_the_conversation(run, shape is not shapes.claude_code)
    if shape not in (shapes.codex, shapes.early_codex, shapes.claude_code, shapes.tau2):
        assert run.tools == [{"type": "function", "function": shapes.TOOL}]


@pytest.mark.parametrize("shape", [shapes.ollama, shapes.converse, shapes.gemini, shapes.sharegpt, shapes.responses])
def test_parquet(shape, tmp_path):
    (record,) = shape()
    if shape is shapes.responses:
        record = {key: json.dumps(value) if key == "tools" else value for key, value in record.items()}
    pd.DataFrame([record]).to_parquet(tmp_path / "runs.parquet")
    (run,) = read_trajectories(tmp_path)
    assert_is_the_conversation(run)
    assert run.tools == [{"type": "function", "function": shapes.TOOL}]


def test_parquet_with_messages_as_json_text(tmp_path):
    pd.DataFrame([{key: json.dumps(v) for key, v in shapes.ollama()[0].items()}]).to_parquet(tmp_path / "runs")
    assert_is_the_conversation(*read_trajectories(tmp_path / "runs"))


def archive(path, library=zipfile, method=zipfile.ZIP_DEFLATED):
    (log,) = shapes.inspect_ai()
    with library.ZipFile(path, "w", method) as packed:
        packed.writestr("header.json", json.dumps({"eval": log["eval"]}))
        for epoch in (1, 2):
            packed.writestr(f"samples/1_epoch_{epoch}.json", json.dumps(log["samples"][0]))
    return path


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, files.ZSTANDARD])
def test_inspects_archives(method, tmp_path):
    library = zipfile if sys.version_info >= (3, 14) else pytest.importorskip("backports.zstd.zipfile")
    first, second = read_trajectories(archive(tmp_path / "log.eval", library, method))
    assert_is_the_conversation(second)
    assert first.task == second.task == "oslo 1"


def test_archives_that_are_too_large_damaged_or_something_else(tmp_path, monkeypatch):
    data = archive(tmp_path / "log.eval").read_bytes()
    for damaged in (data[:-30], data[:150] + bytes(20) + data[170:]):
        (tmp_path / "damaged.eval").write_bytes(damaged)
        with pytest.raises(InputError, match="can't be read as an archive"):
            read_trajectories(tmp_path / "damaged.eval")
    with zipfile.ZipFile(tmp_path / "runs.zip", "w") as packed:
        packed.writestr("runs.json", GOOD)
    with pytest.raises(InputError, match="Unpack it"):
        read_trajectories(tmp_path / "runs.zip")
    monkeypatch.setattr(files, "MOST_BYTES", 1000)
    with pytest.raises(InputError, match="the limit for one file"):
        read_trajectories(tmp_path / "log.eval")


def test_the_cases():
    (run,) = read_trajectories(LOGS / "log-calls-without-ids.json")
    assert [(name, result) for name, _, result in exchanges(run)] == [("weather", "4 C"), ("time", "09:10")]
    assert all(map(is_complete, run.conversation.blocks))
    (run,) = read_trajectories(LOGS / "log-converse.json")
    assert exchanges(run) == [("weather", '{"city": "Oslo"}', "4 C")]
    with pytest.warns(MechplanWarning, match=r"run 2 \(task '2'\) has no assistant message"):
        assert [run.task for run in read_trajectories(LOGS / "log-one-empty-run.json")] == ["1"]


@pytest.mark.parametrize(
    "said",
    [
        [
            {
                "role": "assistant",
                "content": [
                    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Oslo"}},
                    {
                        "type": "web_search_tool_result",
                        "tool_use_id": "s",
                        "content": [{"type": "web_search_result", "title": "Cold", "encrypted_content": "U0VDUkVU"}],
                    },
                    {"type": "text", "text": "It is cold."},
                ],
            }
        ],
        [
            {"type": "web_search_call", "id": "s", "action": {"query": "Oslo"}, "results": [{"title": "Cold"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It is cold."}]},
        ],
    ],
    ids=["anthropic", "responses"],
)
def test_a_tool_that_ran_on_the_server_is_a_call_with_its_result(said):
    (run,) = read_trajectories([OPENING + said])
    ((name, arguments, result),) = exchanges(run)
    assert name == "web_search" and "Oslo" in arguments and "Cold" in result and "U0VDUkVU" not in result
    assert [point.action["content"] for point in run.points] == ["It is cold."]


@pytest.mark.parametrize("fence", ["bash", "mswea_bash_command"])
def test_mini_swe_agent(fence):
    messages = OPENING + chat("<returncode>0</returncode> a.py", f"Look.\n```{fence}\nls\n```")
    messages += chat("Give one command.", f"```{fence}\nls\n```\n```{fence}\npwd\n```")
    (run,) = read_trajectories([{"messages": [*messages, {"role": "exit", "content": "Submitted"}]}])
    assert exchanges(run) == [("command", "ls", "<returncode>0</returncode> a.py")] and len(run.points) == 2
    (plain,) = read_trajectories([OPENING + chat("Thanks.", "Try:\n```bash\nls\n```")])
    assert exchanges(plain) == []


def test_one_observation_answers_all_the_calls_of_its_turn():
    turns = [("human", "Hi"), ("function_call", f"[{', '.join(shapes.WRITTEN)}]"), ("observation", "Both.")]
    (run,) = read_trajectories([{"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}])
    assert [result for *_, result in exchanges(run)] == ["Both.", ""]


def test_claude_codes_subagents_and_rewinds_are_runs_of_their_own(tmp_path):
    def line(key, parent, text, **more):
        kind = "user" if text.endswith("?") else "assistant"
        return {"type": kind, "uuid": key, "parentUuid": parent, "message": {"content": text}, **more}

    lines = [line("1", None, "A?"), line("2", "1", "a"), line("3", "2", "B?"), line("4", "3", "b")]
    lines += [line("5", None, "S?", isSidechain=True), line("6", "2", "C?"), line("7", "5", "s", isSidechain=True)]
    runs = read_trajectories(written(tmp_path, [*lines, line("8", "6", "c")]))
    assert ["".join(m["content"] for m in run.messages) for run in runs] == ["A?aB?b", "A?aC?c", "S?s"]
    assert len({run.task for run in runs}) == 1


def test_sessions_that_open_with_the_programs_words_are_not_one_task(tmp_path):
    for name in "ab":
        messages = [{"role": "user", "content": "<environment_context>"}, {"role": "user", "content": name}, *chat("x")]
        written(tmp_path, [{"type": "response_item", "payload": one} for one in messages], f"{name}.jsonl")
    assert len({run.task for run in read_trajectories(tmp_path)}) == 2


def test_unknown_parts_are_counted_and_never_read_as_text():
    odd = [{"type": "hologram", "text": "PRIVATE", "data": "PRIVATE"}, {"type": "text", "text": "See."}]
    record = [
        {"role": "user", "content": odd},
        {"type": "omen", "data": "PRIVATE"},
        *chat([{"wobble": "PRIVATE"}], odd),
    ]
    with pytest.warns(MechplanWarning, match=r"4 part\(s\).*1 of 'omen', ") as caught:
        (run,) = read_trajectories([record])
    assert len(caught) == 1 and "2 of 'hologram'" in str(caught[0].message)
    assert "PRIVATE" not in text_of(run.messages) and run.messages[0]["content"] == "[hologram]\nSee."


def test_a_tools_structured_output_is_read_whole():
    rows = [{"type": "economy", "seat": None}, {"title": "A", "text": "B"}]
    (run,) = read_trajectories([OPENING + tools(rows)])
    assert run.messages[-1]["content"] == "\n".join(map(json.dumps, rows))


def test_bad_lines_and_files_are_skipped_and_named(tmp_path):
    (tmp_path / "runs.jsonl").write_text("\n".join([GOOD, GOOD[:40], GOOD]))
    (tmp_path / "config.json").write_text('{"threads": 4}')
    with pytest.warns(MechplanWarning, match=r"(?s)2 run.*config.json.*runs.jsonl, line 2: this is not valid JSON"):
        assert len(read_trajectories(tmp_path)) == 2


def test_a_session_may_lack_its_last_line_and_no_other(tmp_path):
    lines = list(map(json.dumps, shapes.codex()))
    (tmp_path / "live").write_text("\n".join([*lines, lines[2][:30]]))
    with pytest.warns(MechplanWarning, match="last line is left out"):
        assert_is_the_conversation(*read_trajectories(tmp_path / "live"))
    (tmp_path / "hole").write_text("\n".join([*lines[:3], lines[3][:30], *lines[4:]]))
    with pytest.raises(InputError, match="line 4"):
        read_trajectories(tmp_path / "hole")


@pytest.mark.parametrize("record", [{"spans": []}, {"messages": [{"type": "human"}]}, {"input": "a", "output": "b"}, 5])
def test_an_unknown_format_is_told_what_is_read_and_the_conversion_works(record):
    with pytest.raises(InputError, match="These are read: .*ATIF. To convert") as error:
        read_trajectories([record])
    example, _ = json.JSONDecoder().raw_decode(str(error.value).partition("each run: ")[2])
    assert read_trajectories([example])


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_any_damage_gives_runs_that_can_be_used_or_one_message(shape):
    warnings.simplefilter("ignore")

    def places(value):
        for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            yield from places(entry) if isinstance(entry, dict | list) else ()

    rng = random.Random(0)
    outcomes = set()
    for _ in range(150):
        values = json.loads(json.dumps(shape()))
        holder, key = rng.choice(list(places(values)))
        holder[key] = rng.choice([None, 5, "x", [], {}, [5], {"x": []}, True])
        try:
            runs = read_trajectories(values)
        except InputError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert all(isinstance(message["content"], str) for run in runs for message in run.messages)
    assert outcomes == {"read", "refused"}


SIGNED = {"extra_content": {"google": {"thought_signature": "A" * 50}}}


@pytest.mark.parametrize(
    "action",
    [
        {"role": "model", "parts": [{"text": "Hi", "thoughtSignature": "A" * 50}]},
        {"role": "assistant", "content": [{"reasoningContent": {"reasoningText": {"signature": "A" * 50}}}]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f"}, **SIGNED}]},
    ],
)
def test_a_signature_is_encrypted_reasoning(action):
    assert read_trajectories([[*OPENING, action]])[0].reasoning == [{"encrypted_tokens": 10}]


def test_a_document_is_read_if_it_is_text():
    sources = [
        {"type": "text", "data": "AB1234"},
        {"type": "content", "content": "paid"},
        {"type": "base64", "data": "QQ"},
    ]
    (run,) = read_trajectories([OPENING + chat([{"type": "document", "source": source} for source in sources])])
    assert run.messages[-1]["content"] == "AB1234\npaid\n[document]" and not run.read_as_released


def test_a_bad_first_line_is_skipped_too_but_no_piece_of_one_broken_value_is_read(tmp_path):
    (tmp_path / "runs").write_text("\n".join([GOOD[:40], GOOD, GOOD]))
    with pytest.warns(MechplanWarning, match="runs, line 1: this is not valid JSON"):
        assert len(read_trajectories(tmp_path / "runs")) == 2
    for broken in (f"[\n{GOOD}\n", f"[{GOOD},\n{GOOD},\n{GOOD}\n", f'{{"runs": [\n  {GOOD}\n'):
        (tmp_path / "cut").write_text(broken)
        with pytest.raises(InputError, match="not valid JSON"):
            read_trajectories(tmp_path / "cut")


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"role": "user", "content": "What?", "images": ["QUJD"]}, "What?\n[image]"),
        ({"role": "assistant", "content": None, "audio": {"data": "QUJD", "transcript": "Hello"}}, "Hello"),
        ({"role": "assistant", "audio": {"id": "a"}}, "[audio]"),
    ],
)
def test_media_beside_the_content(message, text):
    (run,) = read_trajectories([[*OPENING, *chat("a"), message]])
    assert run.messages[-1]["content"] == text and not run.read_as_released


def test_geminis_config():
    (record,) = shapes.gemini()
    config = {"system_instruction": shapes.SYSTEM, "tools": record["tools"]}
    (run,) = read_trajectories([{"contents": record["contents"], "config": config}])
    assert_is_the_conversation(run)
    assert run.tools == [{"type": "function", "function": shapes.TOOL}]


@pytest.mark.parametrize(
    ("shape", "key", "wrap"),
    [
        (shapes.converse, "messages", lambda reply: {"output": {"message": reply}}),
        (shapes.ollama, "messages", lambda reply: {"message": reply}),
        (shapes.ollama, "messages", lambda reply: {"response": {"choices": [{"message": reply}]}}),
        (shapes.anthropic, "messages", lambda reply: {"response": reply}),
        (shapes.gemini, "contents", lambda reply: {"candidates": [{"content": reply}]}),
    ],
)
def test_a_reply_beside_its_request_is_read_once(shape, key, wrap):
    (record,) = shape()
    for asked in (record[key][:-1], record[key]):
        assert_is_the_conversation(*read_trajectories([{**record, key: asked, **wrap(record[key][-1])}]))


def test_a_saved_response_keeps_its_instructions():
    (run,) = read_trajectories([{"instructions": shapes.SYSTEM, "output": shapes.items()[-1:]}])
    assert run.messages == [shapes.OPENING[0], shapes.CLOSING]


@pytest.mark.parametrize(
    "part", [{"type": "resource", "resource": {"blob": "QUJD"}}, {"type": "scan", "mimeType": "a/b", "data": "QUJD"}]
)
def test_a_tools_attachment_is_counted_and_never_read_as_text(part):
    with pytest.warns(MechplanWarning, match=f"1 of '{part['type']}'"):
        (run,) = read_trajectories([OPENING + tools([part])])
    assert run.messages[-1]["content"] == f"[{part['type']}]"


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', """'{"city": "Oslo"}'"""])
def test_glaives_calls(arguments):
    call = f'<functioncall> {{"name": "weather", "arguments": {arguments}}} <|endoftext|>'
    turns = [("human", "Hi"), ("gpt", call), ("function_response", "4 C")]
    (run,) = read_trajectories([{"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}])
    assert exchanges(run) == [("weather", '{"city": "Oslo"}', "4 C")]


@pytest.mark.parametrize("step", [[chat("")[0], tools("4 C")[1]], chat("4 C", "<tool_call>weather</tool_call>")])
def test_a_call_that_was_not_read_is_warned_of(step):
    with pytest.warns(MechplanWarning, match=r"1 run\(s\) have .* no call, the first in .* run 2"):
        read_trajectories([OPENING + tools("4 C"), OPENING + step])


def said(text):
    return {"role": "user" if text.endswith("?") else "assistant", "content": text}


def texts(runs):
    return ["".join(message["content"] for message in run.messages) for run in runs]


def session(*turns, **about):
    """Claude Code's lines."""
    return [{"type": said(text)["role"], "message": said(text), **about} for text in turns]


def rollout(*turns):
    return [{"type": "response_item", "payload": said(text)} for text in turns]


def atif(*turns, **about):
    steps = [{"source": "user" if text.endswith("?") else "agent", "message": text} for text in turns]
    return {"schema_version": "ATIF-v1.7", "steps": steps, **about}


def tasks_of(folder, logs):
    for number, lines in enumerate(logs):
        written(folder, lines, f"{number}.jsonl")
    tasks = [run.task for run in read_trajectories(folder)]
    return [tasks.index(task) for task in tasks]


def test_claude_codes_subagents_in_files_of_their_own_have_their_sessions_task(tmp_path):
    helpers = [session("Warm up?", "w", sessionId=key, isSidechain=True) for key in ("1", "2", "lost", "lost")]
    mains = [session(asked, "a", sessionId=key) for key, asked in (("1", "A?"), ("2", "B?"), ("3", "A?"))]
    assert tasks_of(tmp_path, helpers + mains) == [0, 1, 2, 2, 0, 1, 0]


def test_codexs_subagents_and_forks_have_their_parents_task(tmp_path):
    spawned = {"source": {"subagent": {"thread_spawn": {"parent_thread_id": "1"}}}}
    heads = [{"id": "3", "forked_from_id": "2"}, {"id": "2", **spawned}, {"id": "1"}, {"id": "4"}]
    logs = [[{"type": "session_meta", "payload": head}, *rollout(f"{head['id']}?", "a")] for head in heads]
    assert tasks_of(tmp_path, logs) == [0, 0, 0, 3]


def test_atifs_subagents_and_continuations_have_their_parents_task(tmp_path):
    main = atif("A?", "a", session_id="s", subagent_trajectories=[atif("B?", "b")])
    main["steps"][1]["observation"] = {"results": [{"subagent_trajectory_ref": [{"session_id": "t"}]}]}
    others = [atif(f"{key}?", "c", session_id=key) for key in ("t", "s-cont-1", "u")]
    assert tasks_of(tmp_path, [[one] for one in (main, *others)]) == [0, 0, 0, 0, 4]


@pytest.mark.parametrize(
    ("compacted", "after"), [({"message": "S"}, "A?C?SD?d"), ({"replacement_history": [said("S?")]}, "S?D?d")]
)
def test_each_of_codexs_runs_is_a_history_that_the_agent_had(compacted, after, tmp_path):
    undo = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}
    lines = [*rollout("A?", "a", "B?", "b"), undo, *rollout("C?", "c"), {"type": "compacted", "payload": compacted}]
    runs = read_trajectories(written(tmp_path, [*lines, *rollout("D?", "d"), undo]))
    assert texts(runs) == ["A?aB?b", "A?aC?c", after] and len({run.task for run in runs}) == 1


def test_claude_codes_compaction_starts_a_run(tmp_path):
    lines = session("A?", "a") + session("S?", isCompactSummary=True) + session("b")
    runs = read_trajectories(written(tmp_path, lines))
    assert texts(runs) == ["A?a", "S?b"] and runs[0].task == runs[1].task
