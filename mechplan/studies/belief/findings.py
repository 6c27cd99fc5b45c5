"""Everything that the study measured, as estimates, summary keys and a table of decisions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from mechplan.studies.agents.decisions import Decision
from mechplan.studies.belief.questions import along_reasoning, asking
from mechplan.studies.belief.questions.asking import Questioning
from mechplan.studies.belief.regret.change import gap_shares
from mechplan.studies.belief.regret.decoding import NEVER
from mechplan.studies.belief.regret.stage import BETAS, PARTS, Scores, Stage
from mechplan.studies.belief.world import BAD_MOVES, HOPELESS, INVALID, OPTIMAL, World
from mechplan.toolkit import Estimate, Intervals, nanmean, with_intervals

MAIN_PARTS = PARTS[:4]


@dataclass
class Findings:
    """`outside` is the probability that each forced answer put on text other than an action."""

    world: World
    decisions: Sequence[Decision]
    stages: Mapping[str, Stage]
    outside: Float[np.ndarray, "decision"]
    asked: Questioning | None
    of_moves: pd.DataFrame
    seed: int

    @cached_property
    def moves(self) -> np.ndarray:
        return np.array(self.world.moves(self.decisions))

    @cached_property
    def intervals(self) -> Intervals:
        return Intervals([decision.trajectory for decision in self.decisions], self.seed)

    @cached_property
    def by_state(self) -> Intervals:
        """A probe's errors repeat in every visit to a state, whichever trajectory makes it."""
        return Intervals([decision.state for decision in self.decisions], self.seed)

    @cached_property
    def compared(self) -> Bool[np.ndarray, "decision"]:
        """The decisions that every fitted stage could decompose. Before and after are means over the same ones."""
        measured = [np.isfinite(part["gap"]) for stage in self.stages.values() for part in stage.parts.values()]
        return np.all(measured, axis=0) if measured else np.zeros(len(self.decisions), dtype=bool)

    def parts(self, stage: str, kind: str) -> Scores:
        found = self.stages[stage].parts.get(kind, {})
        return {name: np.where(self.compared, found.get(name, np.nan), np.nan) for name in PARTS}

    @cached_property
    def figures(self) -> dict[str, Any]:
        """Nested estimates, with the keys of the summary."""
        return {
            **self._decomposition("own"),
            "planner_values": self._decomposition("planner"),
            "blind_belief": self._decomposition("blind"),
            "gap_share": gap_shares(self.world, self.stages, self.compared, self.intervals, self.by_state),
            "gap_by_move": self._gap_by_move(),
            "play": self._play(),
            "decoded": {name: self._decoded(stage) for name, stage in self.stages.items()},
            "action_accuracy": {name: _each(self.intervals.rate, one.accuracy) for name, one in self.stages.items()},
            "beta_sweep": {name: _each(self.intervals.mean, stage.sweep) for name, stage in self.stages.items()},
            "says_blocked": asking.says_blocked(self.of_moves),
            **self._reported(),
        }

    def _decomposition(self, kind: str) -> dict[str, Any]:
        pre, post = (self.parts(stage, kind) for stage in ("pre", "post"))
        change = {name: post[name] - pre[name] for name in PARTS}
        found = _each(self.intervals.mean, {"pre": pre, "post": post, "change": change})
        return {**found, "change_by_state": _each(self.by_state.mean, change)}

    def _gap_by_move(self) -> dict[str, Estimate]:
        gap = self.parts("post", "planner")["gap"]
        classes = {OPTIMAL: [OPTIMAL], "bad": list(BAD_MOVES), **{move: [move] for move in BAD_MOVES}}
        gaps = {name: np.where(np.isin(self.moves, members), gap, np.nan) for name, members in classes.items()}
        difference = self.intervals.statistic(lambda rows: nanmean(gaps["bad"][rows]) - nanmean(gaps[OPTIMAL][rows]))
        return {**_each(self.intervals.mean, gaps), "bad_minus_optimal": difference}

    def _play(self) -> dict[str, Estimate]:
        world, pre, optimal = self.world, self.stages["pre"].visits, self.moves == OPTIMAL
        shares = {
            "invalid": self.moves == INVALID,
            "optimal": optimal,
            "optimal_of_valid": np.where(self.moves == INVALID, np.nan, optimal),
            "forced_optimal": world.optimal[pre.state, pre.action],
            "chance_optimal": world.optimal[pre.state].mean(-1),
            "constant_optimal": world.optimal[pre.state, world.optimal[pre.state].sum(0).argmax()],
            "forced_outside": self.outside,
        }
        return _each(self.intervals.rate, shares)

    def _decoded(self, stage: Stage) -> dict[str, Any]:
        if not stage.decoded:
            return {}
        probes, blind = (stage.decoded[name]["belief_in_truth"] for name in ("probes", "blind"))
        # Holding a state out makes its classes rarer in training, so an even belief can be the harder one to beat.
        even = 1 / len(set(stage.visits.state))
        gain = self.by_state.mean(probes - (blind if nanmean(blind) > even else even))
        return {**_each(self.by_state.rate, stage.decoded), "gain": self.by_state.within(gain, -1, 1)}

    def _reported(self) -> dict[str, Any]:
        if self.asked is None:
            return {}
        return {
            "reported": asking.scores(self.asked.ends, self.world, self.decisions),
            "reported_against_decoded": asking.against_decoded(self.asked.ends, self.stages, self.world),
            "along_reasoning": along_reasoning.analyse(self.asked.cuts, self.seed),
        }

    @property
    def solved(self) -> int:
        step, done = self.world.environment.step, self.world.environment.done
        return sum(done(step(one.state, one.answer)) for one in self.decisions if one.answer is not None)

    @property
    def counts(self) -> dict[str, Any]:
        pre, moves = self.stages["pre"], Counter(self.moves.tolist())
        return {
            "trajectories": len({decision.trajectory for decision in self.decisions}),
            "solved": self.solved,
            "decisions": len(self.decisions),
            "cut_off": sum(one.answer is None and not one.finished for one in self.decisions),
            "without_reasoning": sum(not decision.text for decision in self.decisions),
            "decomposed": int(self.compared.sum()),
            "never_held_out": int((pre.folds[pre.visits.state] == NEVER).sum()),
            "questioned": 0 if self.asked is None else self.asked.reports["decision"].nunique(),
            "states": len(self.world.open),
            "states_visited": len(set(pre.visits.state)),
            "states_held_out": int((pre.folds != NEVER).sum()),
            "moves": {move: moves[move] for move in (OPTIMAL, *BAD_MOVES, HOPELESS, INVALID)},
        }

    def summary(self) -> dict[str, Any]:
        """Each figure is a number or null, and `intervals` has its bounds under the same keys."""
        needs = {name: stage.needs for name, stage in self.stages.items()}
        facts = {"verdict": "too little data" if any(needs.values()) else "decomposed", "needs": needs}
        axes = {"betas": BETAS, "commitment_offsets": along_reasoning.OFFSETS}
        return {**facts, "counts": self.counts, **axes, **with_intervals(self.figures)}

    def table(self) -> pd.DataFrame:
        """A row for each decision. `decision` is its number in the table of reports."""
        world, rows = self.world, []
        for number, (one, forced) in enumerate(zip(self.decisions, self.stages["pre"].visits.action, strict=True)):
            place = {"decision": number, "trajectory": one.trajectory, "step": one.step, "state": str(one.state)}
            acts = {"forced": world.actions[forced], "answer": one.answer, "best": " ".join(one.best)}
            words = {"reasoning": one.text, "final": one.final, "finished": one.finished}
            rows.append({**place, **acts, "move": self.moves[number], **words})
        parts = {
            f"{stage}_{prefix}{name}": self.parts(stage, kind)[name]
            for stage in self.stages
            for kind, prefix, names in (("own", "", MAIN_PARTS), ("planner", "planner_", MAIN_PARTS[:3]))
            for name in names
        }
        return pd.DataFrame(rows).assign(**parts)


def _each(estimate: Callable[[Any], Estimate], scores: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _each(estimate, x) if isinstance(x, Mapping) else estimate(x) for name, x in scores.items()}
