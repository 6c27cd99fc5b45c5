"""One writer to a folder, without file locks: a mounted Drive has none."""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from mechplan.core.errors import InputError

HEARTBEAT_SECONDS = 2.0
SILENT_BEATS = 5  # a writer on another machine is dead after so many


class Lock:
    """A file that names its writer and is touched while the writer lives."""

    def __init__(self, path: Path):
        self.path = path
        self._done = threading.Event()
        self._beat = threading.Thread(target=self._keep_alive, daemon=True)

    def acquire(self) -> None:
        while not self._create():
            holder = self._read()
            if self._is_alive(holder):
                raise InputError(
                    f"{self.path.parent} is being written by another run. Wait for it to end, or choose another folder."
                )
            if self._read() == holder:
                self.path.unlink(missing_ok=True)
        self._beat.start()

    def release(self) -> None:
        self._done.set()
        self._beat.join()
        with suppress(OSError):
            self.path.unlink()

    def is_something_else(self) -> bool:
        """Whether someone's own file has the lock's name. A lock is empty for a moment as it is made."""
        start = b'{"machine": '
        try:
            with self.path.open("rb") as file:
                return not start.startswith(file.read(len(start)))
        except OSError:
            return self.path.is_dir() or self.path.is_symlink()

    def _create(self) -> bool:
        try:
            with self.path.open("x") as file:
                json.dump({"machine": _machine(), "pid": os.getpid(), "started": _started(os.getpid())}, file)
        except FileExistsError:
            return False
        return True

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.path.read_text()))
        except (OSError, ValueError, TypeError):
            return {}

    def _is_alive(self, holder: dict[str, Any]) -> bool:
        if holder.get("machine") == _machine():
            started = _started(holder["pid"])
            return started is not None and abs(started - holder["started"]) < 2
        # Clocks differ between machines, so watch for a change and never compare times.
        first = self._touched()
        for _ in range(4 * SILENT_BEATS):
            time.sleep(HEARTBEAT_SECONDS / 4)
            if (touched := self._touched()) != first:
                return touched is not None
        return False

    def _touched(self) -> int | None:
        with suppress(OSError):
            return self.path.stat().st_mtime_ns
        return None

    def _keep_alive(self) -> None:
        while not self._done.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self.path)


def _machine() -> str:
    # Containers may share a host name and still number their processes apart.
    return socket.gethostname() + os.path.basename(os.path.realpath("/proc/self/ns/pid"))


def _started(pid: int) -> float | None:
    """When a living process began: process ids are used again."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    except psutil.Error:
        return None
