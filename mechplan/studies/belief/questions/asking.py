"""Which questions are asked where, and what the answers add up to. None of it enters the decomposition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mechplan.studies.agents.decisions import Decision
from mechplan.studies.agents.sentences import cuts_of
from mechplan.studies.belief.questions import along_reasoning
from mechplan.studies.belief.questions.interview import GREEDY, PROBABILITIES, SAMPLES, SCORINGS, Ask, Interview
from mechplan.studies.belief.regret.stage import Stage
from mechplan.studies.belief.world import BAD_MOVES, OPTIMAL, POSITION, World
from mechplan.toolkit import Estimate, Intervals

OF_THE_MOVE = ("wall", "blocked")  # asked of a move where there are questions such as "blocked_LEFT"
COORDINATES = ("agent_row", "agent_column")
ALL = "all"


@dataclass(frozen=True)
class Questioning:
    """`reports` has every question at every cut, `ends` those before and after reasoning, and `cuts` a row a cut."""

    reports: pd.DataFrame
    ends: pd.DataFrame
    cuts: pd.DataFrame


def spread_over_trajectories(decisions: Sequence[Decision], count: int, seed: int) -> list[int]:
    """Random decisions, with no second one from a trajectory until each has had a first."""
    seen: Counter[str] = Counter()
    turns = {}
    for number in np.random.default_rng(seed).permutation(len(decisions)).tolist():
        turns[number] = seen[decisions[number].trajectory]
        seen[decisions[number].trajectory] += 1
    return sorted(sorted(turns, key=turns.__getitem__)[:count])


def question(interview: Interview, world: World, count: int, most_cuts: int) -> Questioning | None:
    """Every question of `count` decisions: by label probabilities at each cut, and in all three ways at the ends."""
    decisions = interview.decisions
    chosen = spread_over_trajectories(decisions, count, interview.seed)
    cuts = {number: cuts_of(decisions[number].text, most_cuts) for number in chosen}
    asks = [Ask(n, cut, asked) for n in chosen for cut in cuts[n] for asked in world.questions(decisions[n].state)]
    if not asks:
        return None
    at_ends = [ask for ask in asks if ask.cut in (0, cuts[ask.number][-1])]
    scored = interview.ask("along", asks, PROBABILITIES)
    reports = pd.concat([scored, *(interview.ask("ends", at_ends, scoring) for scoring in (GREEDY, SAMPLES))])
    forced = _forced(interview, cuts)
    tables = [
        along_reasoning.cut_table(decisions[n], cuts[n], forced[n], rows) for n, rows in scored.groupby("decision")
    ]
    return Questioning(reports, _with_stages(reports, decisions), pd.concat(tables, ignore_index=True))


def ask_of_moves(interview: Interview, world: World, moves: Sequence[str]) -> pd.DataFrame:
    """Whether the way that it went was blocked: of every bad move and, as a control, of as many optimal ones."""
    decisions = interview.decisions
    bad, good = (np.flatnonzero(np.isin(moves, classes)) for classes in (BAD_MOVES, [OPTIMAL]))
    control = np.random.default_rng(interview.seed).permutation(good)[: len(bad)]
    asks = [
        Ask(number, cut, asked)
        for number in sorted(np.r_[bad, control].tolist())
        for cut in sorted({0, len(decisions[number].text.rstrip())})
        for asked in world.questions(decisions[number].state)
        if asked.name in [f"{name}_{decisions[number].answer}" for name in OF_THE_MOVE]
    ]
    found = _with_stages(interview.ask("moves", asks, GREEDY), decisions)
    return found.assign(
        about=[name.split("_")[0] for name in found["question"]], move=[moves[n] for n in found["decision"]]
    )


def _forced(interview: Interview, cuts: Mapping[int, list[int]]) -> dict[int, np.ndarray]:
    def force(some: Sequence[Decision]) -> dict[str, Any]:
        return {"forced": np.array([one.probabilities for one in interview.agent.force(some)])}

    every = [interview.decisions[number].cut(cut) for number in cuts for cut in cuts[number]]
    found = interview.work.map("forcing-actions", force, every, size=256)["forced"]
    return dict(zip(cuts, np.split(found, np.cumsum([len(one) for one in cuts.values()])[:-1]), strict=True))


def _with_stages(reports: pd.DataFrame, decisions: Sequence[Decision]) -> pd.DataFrame:
    """The rows before and after reasoning, with their stage and trajectory. With no reasoning, a row is in both."""
    asked = [decisions[number] for number in reports["decision"]]
    rows = reports.assign(trajectory=[decision.trajectory for decision in asked])
    cuts, whole = rows["cut"].to_numpy(), np.array([len(decision.text.rstrip()) for decision in asked])
    return pd.concat([rows[cuts == 0].assign(stage="pre"), rows[cuts == whole].assign(stage="post")], ignore_index=True)


def mean(rows: pd.DataFrame, values: Any) -> Estimate:
    return Intervals(list(rows["trajectory"])).mean(values) if len(rows) else Estimate()


def rate(rows: pd.DataFrame, values: Any) -> Estimate:
    return Intervals(list(rows["trajectory"])).rate(values) if len(rows) else Estimate()


def scores(ends: pd.DataFrame, world: World, decisions: Sequence[Decision]) -> dict[str, Any]:
    """By stage, scoring and kind of question. `commonest` is the control: each question's commonest true answer."""
    truths = pd.DataFrame([{asked.name: asked.truth for asked in world.questions(one.state)} for one in decisions])
    ends = ends.assign(commonest=ends["truth"] == ends["question"].map(truths.mode().iloc[0]))
    kinds = {ALL: ends, **dict(list(ends.groupby("kind", sort=False)))}
    return {
        stage: {scoring: {kind: _scores(rows, stage, scoring) for kind, rows in kinds.items()} for scoring in SCORINGS}
        for stage in ("pre", "post")
    }


def _scores(rows: pd.DataFrame, stage: str, scoring: str) -> dict[str, Estimate]:
    rows = rows[(rows["stage"] == stage) & (rows["scoring"] == scoring)]
    columns = {"accuracy": "correct", "commonest": "commonest", "invalid": "invalid"}
    rates = {name: rate(rows, rows[column]) for name, column in columns.items()}
    return rates | {"entropy": mean(rows, rows["entropy"])}


def against_decoded(ends: pd.DataFrame, stages: Mapping[str, Stage], world: World) -> dict[str, Any]:
    """For each factor that a question asks for: on the same decisions, how often the report and the probe are right."""
    names = set(ends["question"])
    asking = {name: COORDINATES if name == POSITION and name not in names else (name,) for name in world.factors}
    return {
        stage: {
            factor: _compare(ends[ends["stage"] == stage], asked, found.decoded["probes"][factor])
            for factor, asked in asking.items()
            if names.issuperset(asked)
        }
        for stage, found in stages.items()
        if found.decoded
    }


def _compare(ends: pd.DataFrame, asked: Sequence[str], decoded: np.ndarray) -> dict[str, Estimate]:
    rows = ends[ends["question"].isin(asked) & (ends["scoring"] == PROBABILITIES)]
    rows = rows.groupby(["decision", "trajectory"], as_index=False)["correct"].min()
    probe = decoded[rows["decision"].to_numpy()]
    report = np.where(np.isnan(probe), np.nan, rows["correct"])
    found = {"reported": report, "decoded": probe, "both": report * probe}
    return {name: rate(rows, values) for name, values in found.items()} | {"difference": mean(rows, report - probe)}


def says_blocked(of_moves: pd.DataFrame) -> dict[str, Any]:
    """By stage and class of move, how often the model's valid answer is that its own move is blocked."""
    rows = of_moves[(of_moves["about"] == "blocked") & (of_moves["said"] != "")]

    def share(stage: str, move: str) -> Estimate:
        some = rows[(rows["stage"] == stage) & (rows["move"] == move)]
        return rate(some, some["said"] == "yes")

    return {stage: {move: share(stage, move) for move in (*BAD_MOVES, OPTIMAL)} for stage in ("pre", "post")}
