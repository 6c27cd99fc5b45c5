"""Edits at the planning position, each beside its controls: steering to another goal, and removing one's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

import mechplan as mp
from mechplan.studies.plan import items
from mechplan.studies.plan.states import Goals, Rows, gap, unit
from mechplan.toolkit import Analysis, Estimate

STRENGTH = 2.0
STEERS = ("other_lead", "same_lead", "random")
REMOVALS = ("own", "other")
SHOWN_ITEMS = 6
SHOWN_TOKENS = 4


@dataclass(frozen=True)
class Edits:
    """On some of the items."""

    work: Analysis
    goals: Goals
    rows: Rows

    @cached_property
    def partners(self) -> dict[str, Rows]:
        task = self.goals.task
        return items.partners(task.items, self.rows, task.seed)

    def run(self, rows: Rows | None = None, **columns: Sequence[Any]) -> mp.Run:
        task = self.goals.task
        chosen = [task.items[row] for row in (self.rows if rows is None else rows)]
        return task.run.on(items.prompts(chosen, group=[task.groups[row] for row in self.rows], **columns))

    def direction(self, whose: str, layer: int) -> Float[np.ndarray, "some width"]:
        """Of each item's "own" goal, or of a partner's."""
        return self.goals.directions[self.goals.own[self.rows if whose == "own" else self.partners[whose]], layer]

    def towards(self, whose: str, layer: int) -> Float[np.ndarray, "some width"]:
        return self.direction(whose, layer) - self.direction("own", layer)

    def edit(self, kind: str, layer: int) -> mp.Edit:
        if kind in REMOVALS:
            along = unit(self.direction(kind, layer))
            return _add(-along * (along * self.goals.planning(layer)[self.rows]).sum(-1, keepdims=True), layer)
        if kind == "random":
            return _add(STRENGTH * mp.random_like(self.towards("other_lead", layer), self.goals.task.seed), layer)
        return _add(STRENGTH * self.towards(kind, layer), layer)

    def odds(self, kinds: Sequence[str], layers: Sequence[int]) -> Float[np.ndarray, "kind layer lead some"]:
        """Each lead's log odds against the first, under each edit."""
        first, *others = self.goals.task.leads
        found = []
        for lead in others:
            run = self.run(first=[first] * len(self.rows), lead=[lead] * len(self.rows))
            over = {"edit": kinds, "layer": layers}
            result = run.sweep(self.edit, over, mp.logit_diff("lead", "first"), title="Editing", out=self.work.folder)
            found.append(result.values.values)
        return np.stack([np.zeros_like(found[0]), *found], axis=2)

    def removed(self, odds: Float[np.ndarray, "2 layer lead some"]) -> dict[str, Estimate]:
        """By layer, the share of the gap between the leads' items that goes, and the own goal's gain in log odds."""
        task = self.goals.task
        before = task.odds[:, self.rows]
        classes = task.classes[self.rows]

        def figures(some: Rows) -> np.ndarray:
            whole = gap(before[:, some], classes[some]) or np.nan
            own, other = whole - gap(odds[..., some], classes[some])
            return np.stack([own / whole, other / whole, (own - other) / whole, own, own - other, whole + 0 * own])

        shares = [*REMOVALS, "gain"]
        in_log_odds = ["own_in_log_odds", "gain_in_log_odds", "gap"]
        found = task.intervals(self.rows).statistic(figures).named([*shares, *in_log_odds])
        if not found["gap"].low[0] > 0:  # a share of what may be 0 has no bounds
            unknown = np.full(odds.shape[1], np.nan)
            found |= {name: Estimate(found[name].value, unknown, unknown) for name in shares}
        return found

    def backward(self, odds: Float[np.ndarray, "3 layer lead some"]) -> dict[str, Estimate]:
        """How far the log odds move from an item's own lead to its partner's, by layer."""
        task = self.goals.task
        changes = odds - task.odds[:, self.rows]
        each = np.arange(len(self.rows))
        moves = (
            changes[..., task.classes[self.partners["other_lead"]], each] - changes[..., task.classes[self.rows], each]
        )
        moves[..., self.partners["other_lead"] < 0] = np.nan
        moves[1, :, self.partners["same_lead"] < 0] = np.nan
        names = [*STEERS, "over_same_lead", "over_random"]
        return task.intervals(self.rows).mean([*moves, moves[0] - moves[1], moves[0] - moves[2]]).named(names)

    def forward(self, layer: int) -> dict[str, Estimate]:
        """Steering to a goal with the same lead, which is then given: how far that goal gains on the item's own."""
        task = self.goals.task
        run = self.run(partner=[task.items[row].goal for row in self.partners["same_lead"]])
        vectors = STRENGTH * self.towards("same_lead", layer)
        edits = {"goal": _add(vectors, layer), "random": _add(mp.random_like(vectors, task.seed), layer)}
        leads = [task.items[row].lead for row in self.rows]
        result = run.branch("target", leads).sweep(
            lambda kind: run.edit(edits[kind]).branch("target", leads),
            {"edit": list(edits)},
            mp.logit_diff("partner", "goal"),
            title="Steering the goal",
            out=self.work.folder,
        )
        goal, random = np.where(self.partners["same_lead"] < 0, np.nan, result.values.values - np.asarray(result.base))
        return task.intervals(self.rows).mean([goal, random, goal - random]).named([*edits, "gain"])

    def sentences(self, layer: int) -> list[list[str]]:
        """Evenly spaced items, none picked by its outcome: the prompt, the two goals, and what the model writes."""
        shown = np.unique(np.linspace(0, len(self.rows) - 1, SHOWN_ITEMS).astype(int))
        edits = [[], [self.edit("other_lead", layer)], [self.edit("own", layer)]]
        runs = [self.run().edit(edit).subset(shown) for edit in edits]
        (piece,) = self.work.pieces({"sentences": partial(_written, runs)}, "Writing")
        every = self.goals.task.items
        pairs = zip(self.rows[shown], self.partners["other_lead"][shown], *piece["texts"], strict=True)
        return [[every[own].prompt, every[own].word, every[other].word, *texts] for own, other, *texts in pairs]


def _add(vectors: Any, layer: int) -> mp.Edit:
    return mp.steer(mp.resid(layer, "target"), list(torch.tensor(np.asarray(vectors))))


def _written(runs: Sequence[mp.Run]) -> dict[str, Any]:
    written = mp.Run.generate_each(runs, mp.Sampling(SHOWN_TOKENS))
    return {"texts": [[str(text) for (text,) in each] for each in written]}
