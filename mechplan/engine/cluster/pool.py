"""Handing pieces to Ray workers. The workers last from one sweep to the next, so each loads the model once."""

from __future__ import annotations

import atexit
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from mechplan.core.errors import InputError, brief, warn
from mechplan.core.store.folder import Piece
from mechplan.engine.cluster.connection import connected
from mechplan.engine.cluster.worker import Outcome, Recipe, Worker, digest, packed_model, packed_task
from mechplan.engine.session import Session

Tasks = Mapping[str, Callable[[], Piece]]
MOST_DEATHS = 3  # on one piece, or while loading, before the run stops
PATIENCE_SECONDS = 600

_pools: dict[Any, Pool] = {}  # at most one


def computed(session: Session, tasks: Tasks) -> Iterator[tuple[str, Piece]]:
    """Each task's piece, as soon as it is done. What can't be sent to a worker runs here."""
    if hooked := _has_hooks(session):
        warn("Running in this process, without Ray: the model has hooks attached, which workers would lack.")
    if hooked or any(pool.running_here for pool in _pools.values()):
        yield from ((name, task()) for name, task in tasks.items())
        return
    try:
        yield from pool_for(session).computed(session, tasks)
    except BaseException:  # workers may still be busy with pieces that nobody will collect
        close()
        raise


def pool_for(session: Session) -> Pool:
    key = (session.runtime.workers, session.runtime.ray, id(session.adapter.model), digest(session.adapter))
    if key not in _pools or not _pools[key].ray.is_initialized():
        close()
        _pools[key] = Pool(session)
        atexit.unregister(close)
        atexit.register(close)  # after Ray's own, so that it runs first
    return _pools[key]


def close() -> None:
    """Stop the workers, and Ray if it was started here."""
    while _pools:
        _pools.popitem()[1].close()


def _has_hooks(session: Session) -> bool:
    hooks = [
        x for one in session.adapter.modules for x in (*one._forward_hooks.values(), *one._forward_pre_hooks.values())
    ]
    foreign = [x for x in hooks if not getattr(x, "__module__", "").startswith(("transformer_lens", "transformers"))]
    return session.adapter.has_user_hooks() or bool(foreign)


class Call(NamedTuple):
    worker: Any
    step: str  # "find", "receive" or "run"
    piece: str = ""


class Pool:
    def __init__(self, session: Session):
        self.model, self.recipe, self._stack = session.adapter.model, Recipe.of(session.adapter), ExitStack()
        gpus = {weight.device for weight in self.model.parameters() if weight.is_cuda}
        self.cluster = self._stack.enter_context(connected(session.runtime, len(gpus)))
        self.ray = self.cluster.ray
        self.idle: list[Any] = []
        self.calls: dict[Any, Call] = {}  # by Ray's reference to the answer
        self.deaths: Counter[str] = Counter()
        self._packed_model: Any = None
        self.running_here = False  # while so, a task's own sweeps must not collect the answers meant for ours
        for _ in range(self.cluster.workers):
            self._hire()

    def close(self) -> None:
        with self._stack:
            for worker in [*self.idle, *(call.worker for call in self.calls.values())] * self.ray.is_initialized():
                self.ray.kill(worker)

    def computed(self, session: Session, tasks: Tasks) -> Iterator[tuple[str, Piece]]:
        waiting = deque(tasks)
        self.deaths.clear()
        while waiting or any(call.step == "run" for call in self.calls.values()):
            if not (waiting and self.idle):
                yield from self._collect(session, waiting)
            elif not self._send(name := waiting.popleft(), tasks[name]):
                self.running_here = True
                yield name, tasks[name]()
                self.running_here = False

    def _hire(self) -> None:
        cluster = self.cluster
        kind = self.ray.remote(num_cpus=cluster.cpus, num_gpus=cluster.gpus)(Worker)
        worker = kind.remote(cluster.threads, cluster.gpus, sys.path if cluster.local else [])
        self.calls[worker.find.remote(self.recipe)] = Call(worker, "find")

    def _send(self, name: str, task: Callable[[], Piece]) -> bool:
        try:
            packed = packed_task(task, self.model)
        except Exception as error:  # a user's objects may refuse to be pickled in any way
            warn(f"Some work runs in this process, because it can't be sent to Ray's workers: {error}.")
            return False
        worker = self.idle.pop(0)
        self.calls[worker.run.remote(packed)] = Call(worker, "run", name)
        return True

    def _collect(self, session: Session, waiting: deque[str]) -> Iterator[tuple[str, Piece]]:
        """Wait for one answer, and act on it."""
        ready, _ = self.ray.wait(list(self.calls), timeout=PATIENCE_SECONDS)
        if not ready and all(call.step != "run" for call in self.calls.values()):
            warn("No Ray worker has the model yet. Still waiting: `ray status` shows whether the cluster has room.")
        for reference in ready:
            call = self.calls.pop(reference)
            try:
                answer = self.ray.get(reference)
            except self.ray.exceptions.RayTaskError as error:
                if call.step == "run":
                    raise
                raise _cannot_load(brief(error.cause, 300)) from error
            except self.ray.exceptions.RayError as error:
                self._replace(call, error)
                waiting.extendleft([call.piece] if call.step == "run" else [])
                continue
            if call.step == "run":
                self.idle.append(call.worker)
                yield call.piece, _piece_of(answer, session)
            else:
                self._after_loading(call, answer)

    def _after_loading(self, call: Call, loaded: bool) -> None:
        if loaded:
            self.idle.append(call.worker)
            self.deaths[""] = 0
        elif call.step == "find":
            self.calls[call.worker.receive.remote(self._sent_model(), self.recipe)] = Call(call.worker, "receive")
        else:
            raise _cannot_load("the copy that was sent gives other logits there")

    def _sent_model(self) -> Any:
        if self._packed_model is None:
            try:
                packed = packed_model(self.model)
            except Exception as error:
                raise _cannot_load(f"it has no name that they can load, and can't be sent: {error}") from error
            self._packed_model = self.ray.put(packed)
        return self._packed_model

    def _replace(self, call: Call, error: Exception) -> None:
        self.ray.kill(call.worker)
        self.deaths[call.piece] += 1
        # Every worker may have died while idle, and each then fails on the next piece through no fault of that piece.
        if self.deaths[call.piece] >= MOST_DEATHS + self.cluster.workers - 1:
            raise InputError(
                f"Ray's workers keep dying {'on one piece' if call.piece else 'as they start'} "
                f"({brief(str(error).strip().splitlines()[-1], 300)}). Check that each node has mechplan, and "
                "memory for its workers' copies of the model. Finished pieces are kept in the run's folder."
            ) from error
        warn("A Ray worker died. Another takes its place, and no finished work is lost.")
        self._hire()


def _piece_of(outcome: Outcome, session: Session) -> Piece:
    for message in dict.fromkeys(outcome.warnings):
        warn(message)
    if outcome.piece is None:
        raise InputError(outcome.refusal)
    session.executors |= outcome.executors
    return outcome.piece


def _cannot_load(reason: str) -> InputError:
    return InputError(
        f"Ray's workers can't get this model ({reason}). Install the same package versions on every node, "
        "and load the model with mechplan.load from the hub, or from a folder that every node has."
    )
