"""One recorded run, sent again under every policy."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from einops import rearrange

from mechplan.studies.memory.controller.controller import Controller, Policy, Selector, Summariser, Turn
from mechplan.studies.memory.controller.history import History
from mechplan.studies.memory.logs.conversation import Count, tokens_in
from mechplan.studies.memory.logs.identifiers import identifiers_in
from mechplan.studies.memory.logs.trajectories import DecisionPoint, Trajectory
from mechplan.studies.memory.similarity import Similarity

POLICIES = ("full", "recent", "periodic", "pamer", "pamer+", "no_recall", "no_compression", "no_probe")
VOTING = ("pamer", "pamer+", "no_recall")
FIELDS = ("sent", "calls", "local", "needed", "kept", "compressed", "failed")


class Periodic(Controller):
    """The usual baseline: when it compresses, every summary is in that request and in all after it."""

    def _compress(self, history: History, conversation: str, turn: Turn) -> History:
        history = super()._compress(history, conversation, turn)
        turn.recalled = list(history.memories)
        return history


@dataclass(frozen=True)
class Player:
    votes: Mapping[DecisionPoint, bool]
    policy: Policy
    every: int
    summarise: Summariser
    select: Selector
    similarity: Similarity
    count: Count

    def __call__(self, run: Trajectory) -> dict[str, Any]:
        """The values, as (policy, field, point)."""
        with tempfile.TemporaryDirectory() as folder:
            rows = [self._point(point, Path(folder) / "store.sqlite") for point in run.points]
        values = np.array(rows, dtype=float).reshape(len(rows), len(POLICIES), len(FIELDS))  # there may be no points
        return {"values": rearrange(values, "point policy field -> policy field point")}

    def _point(self, point: DecisionPoint, store: Path) -> list[list[float]]:
        whole, recent = point.history.messages, point.history.recent()
        turns = {name: Turn(sent, tokens_in(sent, self.count)) for name, sent in (("full", whole), ("recent", recent))}
        turns |= {name: one.prepare(whole, name) for name, one in self._controllers(point, store).items()}
        needed = identifiers_in([point.action]) & identifiers_in(whole)
        return [_fields(turns[name], needed, name in VOTING) for name in POLICIES]

    def _controllers(self, point: DecisionPoint, store: Path) -> dict[str, Controller]:
        """A controller's only state is its store, so each point can have its own, with its vote."""

        def make(
            vote: bool, select: Selector | None, kind: Callable[..., Controller] = Controller, **changes: int | None
        ) -> Controller:
            helpers = {"summarise": self.summarise, "select": select, "similarity": self.similarity}
            return kind(store, lambda _: vote, **helpers, policy=replace(self.policy, **changes), count=self.count)  # type: ignore[arg-type]

        vote = self.votes.get(point, False)
        return {
            "periodic": make(point.turn % self.every == 0, None, Periodic, min_tokens=0, max_tokens=None, summaries=0),
            "pamer": make(vote, None),
            "pamer+": make(vote, self.select),
            "no_recall": make(vote, None, summaries=0),
            "no_compression": make(False, self.select, max_tokens=None),
            "no_probe": make(True, self.select),
        }


def _fields(turn: Turn, needed: set[str], votes: bool) -> list[float]:
    evidence = [len(needed), len(needed & identifiers_in(turn.messages))]
    return [turn.active, turn.calls, turn.local * votes, *evidence, bool(turn.compressed), turn.failure is not None]
