import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from conversations import controller, history

from mechplan import InputError
from mechplan.studies.memory import Store

TESTS = Path(__file__).parents[2]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
START = """
import os, signal, sys
from conversations import OPENING, controller, history, tools
control = controller(sys.argv[1])
large = history(6) + tools("x" * 5_000_000) + history(2)[2:]
"""


def child(code, *arguments):
    return subprocess.Popen([sys.executable, "-c", START + code, *map(str, arguments)], cwd=TESTS)


def assert_sound(path):
    store = Store(path)
    (memory,) = store.memories("default")
    assert sum(store.blocks("default", memory), []) == history(2)[2:]
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert controller(path).prepare(history(8)).compressed == [3, 4, 5, 6]


@posix
def test_a_disk_that_takes_no_more(tmp_path):
    controller(tmp_path / "s")(history(4))
    code = """
import resource
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
turn = control.prepare(large)
assert turn.messages == large and "disk" in turn.failure
"""
    assert child(code, tmp_path / "s").wait() == 0
    assert_sound(tmp_path / "s")


@posix
def test_a_kill_in_the_middle_of_a_write(tmp_path):
    controller(tmp_path / "s")(history(4))
    code = """
from mechplan.studies.memory.controller import store
store._read = lambda _, name, memory, read=store._read: (
    os.kill(os.getpid(), signal.SIGKILL) if memory.stop == 7 else read(_, name, memory)
)
control(large)
"""
    assert child(code, tmp_path / "s").wait() == -signal.SIGKILL
    assert (tmp_path / "s").stat().st_size > 1_000_000 and (tmp_path / "s-journal").exists()  # it was half written
    assert_sound(tmp_path / "s")


def test_two_processes_share_a_store_and_even_a_conversation(tmp_path):
    code = """
for turns in range(3, 31):
    for name in (sys.argv[2], "both"):
        assert control.prepare(history(turns, name), name).failure is None
"""
    children = [child(code, tmp_path / "s", name) for name in ("one", "two")]
    assert [process.wait() for process in children] == [0, 0]
    store = Store(tmp_path / "s")
    for name in ("one", "two", "both"):
        stored = [block for memory in store.memories(name) for block in store.blocks(name, memory)]
        assert sum(stored, []) == history(28, name)[2:]


def test_a_version_1_store_still_matches_its_conversation(tmp_path):
    shutil.copy(TESTS / "fixtures" / "memory-v1" / "store.sqlite", tmp_path / "s")
    assert_sound(tmp_path / "s")


def test_forgetting_leaves_no_text_and_spares_other_conversations(tmp_path):
    control = controller(tmp_path / "s")
    for name in ("private", "public"):
        control(history(6, name), name)
    assert b"private" in (tmp_path / "s").read_bytes()
    control.store.forget("private")
    assert b"private" not in (tmp_path / "s").read_bytes() and control.store.memories("public")


def test_other_files_are_refused(tmp_path):
    (tmp_path / "text").write_text("not a database, and long enough to have a header " * 5)
    Store(tmp_path / "newer")
    for name, statement in {"other": "CREATE TABLE t (x)", "newer": "PRAGMA user_version = 2"}.items():
        with closing(sqlite3.connect(tmp_path / name)) as database:
            database.execute(statement)
    for name, words in {
        "text": "can't be opened",
        "other": "another program",
        "newer": "Upgrade",
        ".": "can't be",
    }.items():
        with pytest.raises(InputError, match=words):
            Store(tmp_path / name)
