"""The unedited model: which lead it prefers, and whose goal its state is nearest to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from einops import einsum, rearrange, reduce
from jaxtyping import Bool, Float, Int
from scipy.stats import rankdata

import mechplan as mp
from mechplan.studies.plan.items import Item, filled, groups
from mechplan.toolkit import Analysis, Chat, Estimate, Intervals, Sizes

EARLIER_TOKENS = 3
DRAWS = 1000

Rows = Int[np.ndarray, "_some"]  # items, by their numbers


@dataclass(frozen=True)
class Task:
    """`offsets` count from the planning position, which is the prompt's last token. At 1 the lead has begun."""

    items: Sequence[Item]
    run: mp.Run
    offsets: Sequence[int]
    odds: Float[np.ndarray, "lead item"]  # log-probabilities
    writes_goal: Bool[np.ndarray, "item"]
    states: Float[np.ndarray, "item layer offset width"]
    seed: int

    @classmethod
    def measure(cls, work: Analysis, items: Sequence[Item], run: mp.Run, seed: int) -> Task:
        earlier = min(EARLIER_TOKENS, *(len(example.tokens) - 1 for example in run.examples))
        offsets = list(range(-earlier, 2))
        found = work.map("items", partial(_read, offsets), run, label="Reading the items")
        return cls(items, run, offsets, found["odds"].T, found["writes_goal"], found["states"], seed)

    @cached_property
    def leads(self) -> list[str]:
        return sorted({item.lead for item in self.items})

    @cached_property
    def classes(self) -> Int[np.ndarray, "item"]:
        return np.array([self.leads.index(item.lead) for item in self.items])

    @cached_property
    def groups(self) -> list[str]:
        return groups(self.items)

    def intervals(self, rows: Rows) -> Intervals:
        return Intervals([self.groups[row] for row in rows], self.seed, DRAWS)

    def figures(self) -> dict[str, Any]:
        intervals = self.intervals(np.arange(len(self.items)))
        area = intervals.statistic(lambda rows: auroc(self.odds[:, rows], self.classes[rows]))
        is_right = self.odds.argmax(0) == self.classes
        recall = np.where(self.classes == np.arange(len(self.leads))[:, None], is_right, np.nan)
        return {
            "auroc": intervals.within(area, 0, 1),
            "gap": intervals.statistic(lambda rows: gap(self.odds[:, rows], self.classes[rows])),
            "recall": intervals.rate(recall).named(lead.strip() for lead in self.leads),
            "goal_written": intervals.rate(self.writes_goal),
        }


def _read(offsets: Sequence[int], run: mp.Run) -> dict[str, np.ndarray]:
    chat = Chat(run.model)
    leads = [example.columns["lead"] for example in run.examples]
    goals = [chat.continuations(f"{x.text}{x.columns['lead']}", [x.columns["goal"]])[0][0] for x in run.examples]
    texts = [f"{example.text}{lead}" for example, lead in zip(run.examples, leads, strict=True)]
    led = run.on(mp.Prompts(texts, spans={"prompt": [(0, len(example.text or "")) for example in run.examples]}))
    places = [mp.span("prompt")[-1] + offset for offset in offsets]
    sites = [led.at(mp.resid(layer, places)) for layer in range(Sizes.of(run.model).layers)]
    rows = list(run.download(mp.answers("leads"), led.at(mp.logits()), *sites))
    return {
        "odds": np.array([odds for odds, *_ in rows], dtype=float),
        "writes_goal": np.array([logits.argmax() for _, logits, *_ in rows]) == goals,
        "states": np.array([states for _, _, *states in rows]),
    }


def gap(odds: Float[np.ndarray, "*cell lead item"], classes: Int[np.ndarray, "item"]) -> Float[np.ndarray, "*cell"]:
    """How far two leads' log odds differ between their own items, averaged over every two leads."""
    count = odds.shape[-2]
    members = classes == np.arange(count)[:, None]
    with np.errstate(invalid="ignore"):  # a resample may lack a lead
        means = odds @ (members / members.sum(1, keepdims=True)).T
    return (count * np.trace(means, axis1=-2, axis2=-1) - means.sum((-2, -1))) * 2 / (count * (count - 1))


def auroc(odds: Float[np.ndarray, "lead item"], classes: Int[np.ndarray, "item"]) -> float:
    """How well two leads' log odds tell their items apart, averaged over every two leads."""
    areas = []
    for first, second in zip(*np.triu_indices(len(odds), 1), strict=True):
        ours, theirs = ((odds[first] - odds[second])[classes == lead] for lead in (first, second))
        above = rankdata(np.concatenate([ours, theirs]))[: len(ours)].sum() - len(ours) * (len(ours) + 1) / 2
        areas.append(above / (len(ours) * len(theirs) or np.nan))
    return float(np.mean(areas))


@dataclass(frozen=True)
class Goals:
    """Each goal's direction in each layer, and each item's goal, by its number."""

    task: Task
    directions: Float[np.ndarray, "goal layer width"]
    own: Int[np.ndarray, "item"]

    @classmethod
    def measure(cls, work: Analysis, task: Task, contexts: Sequence[str]) -> Goals:
        words, own = np.unique([item.word for item in task.items], return_inverse=True)
        read = partial(_mean_states, task.run, contexts)
        means = work.map("goals", read, words.tolist(), label="Directions")["means"]
        return cls(task, means - means.mean(0), own)

    @cached_property
    def centred(self) -> Float[np.ndarray, "item layer offset width"]:
        return self.task.states - self.task.states.mean(0)

    @cached_property
    def nearest(self) -> Int[np.ndarray, "layer offset item"]:
        """The goal that is nearest by cosine. A state's own length changes no ranking."""
        axes = "item layer offset width, goal layer width -> layer offset item goal"
        return einsum(self.centred, unit(self.directions), axes).argmax(-1)

    def planning(self, layer: int) -> Float[np.ndarray, "item width"]:
        return self.centred[:, layer, self.task.offsets.index(0)]

    def is_read(self, rows: Rows) -> Bool[np.ndarray, "layer offset some"]:
        return self.nearest[..., rows] == self.own[rows]

    def reading(self, rows: Rows, layer: int) -> dict[str, Estimate]:
        """At the planning position. A control is the mean over every shuffle of these items' goals.

        A state that knows only the lead would beat a shuffle of all of them, so the gain is over one within each lead.
        """
        return self.scored(self.nearest[layer, self.task.offsets.index(0), rows], rows)

    def scored(self, guesses: Int[np.ndarray, "some"], rows: Rows) -> dict[str, Estimate]:
        hits = guesses[:, None] == self.own[rows]
        classes = self.task.classes[rows]
        within_leads = hits.mean(1, where=classes[:, None] == classes)
        intervals = self.task.intervals(rows)
        return {
            "goal": intervals.rate(hits.diagonal()),
            "shuffled": intervals.within(intervals.mean(hits.mean(1)), 0, 1),
            "within_leads": intervals.within(intervals.mean(within_leads), 0, 1),
            "gain": intervals.within(intervals.mean(hits.diagonal() - within_leads), -1, 1),
        }


def _mean_states(run: mp.Run, contexts: Sequence[str], words: Sequence[str]) -> dict[str, np.ndarray]:
    sites = [mp.resid(layer, -1) for layer in range(Sizes.of(run.model).layers)]
    states = mp.read_features(run.on(filled(contexts, words)), sites)
    by_word = rearrange(states, "(goal context) layer width -> goal context layer width", goal=len(words))
    return {"means": reduce(by_word, "goal context layer width -> goal layer width", "mean")}


def unit(vectors: Float[np.ndarray, "*each width"]) -> Float[np.ndarray, "*each width"]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
