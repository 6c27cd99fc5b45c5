"""What the study found, and its summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mechplan.studies.reasoning.edits.trials import Outcome
from mechplan.studies.reasoning.resampling import Resampled
from mechplan.studies.reasoning.screening import REASONS, Skipped
from mechplan.studies.reasoning.traces import Trace
from mechplan.toolkit import Estimate, with_intervals

HEADLINES = ("text", "text_whole", "window", "window_as_text", "low_rank", "steering", "random")
MEASURED = "measured"
CANNOT_READ = "cannot read answers"


@dataclass(frozen=True)
class Edits:
    """The window edits on the reported trajectories, and what was chosen on the others."""

    layer: int
    steering_layer: int
    strength: float
    ranks: Mapping[str, int]
    chosen_on: Sequence[str]
    window: Outcome
    as_text: Outcome
    low_rank: Outcome
    steering: Outcome
    deletion: Outcome
    disowning: Outcome
    decisiveness: Mapping[str, Estimate]


@dataclass
class Findings:
    """`parts` holds each part of the study that could be measured, and `unmeasured` the reason for each other."""

    traces: Sequence[Trace]
    skipped: Sequence[Skipped]
    layer: int
    parts: dict[str, Any] = field(default_factory=dict)
    unmeasured: dict[str, str] = field(default_factory=dict)
    resampled: Sequence[Resampled] = ()

    @property
    def verdict(self) -> str:
        """All else rests on the forced answers, so they must follow the given ones better than a constant does."""
        can_read = self.traces and self.parts["commitment"]["agreement_minus_constant"].low > 0
        return MEASURED if can_read else CANNOT_READ

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """Every edit and control at the latest cut, or at the chosen layer and strength."""
        found: dict[str, Outcome] = {}
        if text := self.parts.get("text_transplant"):
            late = text.at(share=text.axes["share"][-1])
            found |= {"text": late.at(donor="other"), "text_congruent": late.at(donor="congruent")}
        if text := self.parts.get("whole_text"):
            found |= {"text_whole": text.at(donor="other"), "text_whole_congruent": text.at(donor="congruent")}
        if edits := self.parts.get("window_edits"):
            whole, low = edits.window.at(layer=edits.layer), edits.low_rank.at(layer=edits.layer)
            steered = edits.steering.at(layer=edits.steering_layer, strength=edits.strength)
            found |= {
                "window": whole.at(donor="other"),
                "window_congruent": whole.at(donor="congruent"),
                "window_as_text": edits.as_text,
                "low_rank": low.at(subspace="actions", basis="fitted"),
                "low_rank_random": low.at(subspace="actions", basis="random"),
                "rank_one": low.at(subspace="decisiveness", basis="fitted"),
                "rank_one_random": low.at(subspace="decisiveness", basis="random"),
                "steering": steered.at(direction="action"),
                "random": steered.at(direction="random"),
                "disowning": edits.disowning.at(sentence="disowning"),
                "neutral": edits.disowning.at(sentence="neutral"),
            }
        return found

    def advantage(self, edit: str, control: str) -> Estimate:
        """An edit's redirected share minus its control's, on the same decisions."""
        if edit not in (outcomes := self.outcomes):
            return Estimate()
        trials = outcomes[edit].trials
        gains = outcomes[edit].prefers(trials.targets) - outcomes[control].prefers(trials.targets)
        return trials.intervals.within(trials.intervals.mean(gains), -1, 1, gains)

    def beats(self, edit: str, control: str) -> bool:
        return bool(self.advantage(edit, control).low > 0)

    def summary(self) -> dict[str, Any]:
        """Each figure is a number or null, and `intervals` has its bounds under the same keys."""
        outcomes, absent = self.outcomes, dict.fromkeys(HEADLINES, Estimate())
        figures = {
            "commitment_median": self.parts.get("commitment", {}).get("median", Estimate()),
            "redirected": absent | {name: outcome.redirected for name, outcome in outcomes.items()},
            "changed": absent | {name: outcome.changed for name, outcome in outcomes.items()},
            "steering_minus_random": self.advantage("steering", "random"),
            "window_minus_text": self.advantage("window", "window_as_text"),
            **{
                name: self.parts.get(name, {})
                for name in ("commitment", "resampling", "attention", "readout", "decoding")
            },
            "sentence": {name: x for name, x in self.parts.get("sentence", {}).items() if name != "cuts"},
        }
        counts = Counter(one.reason for one in self.skipped)
        return {
            "verdict": self.verdict,
            "decisions": len(self.traces) + len(self.skipped),
            "studied": len(self.traces),
            "resampled": len(self.resampled),
            "skipped": {reason: counts[reason] for reason in REASONS},
            "skipped_decisions": [
                {"where": x.decision.name, "reason": x.reason, "found": x.found} for x in self.skipped
            ],
            "unmeasured": self.unmeasured,
            **with_intervals(figures),
            "clusters": self.parts.get("clusters", []),
            **self._edits(),
        }

    def _edits(self) -> dict[str, Any]:
        sweeps = {"text": self.parts["text_transplant"]} if "text_transplant" in self.parts else {}
        chosen = None
        if edits := self.parts.get("window_edits"):
            sweeps |= {name: getattr(edits, name) for name in ("window", "low_rank", "steering", "deletion")}
            chosen = {
                name: getattr(edits, name) for name in ("layer", "steering_layer", "strength", "ranks", "chosen_on")
            }
            chosen["reported_on"] = sorted({base.decision.trajectory for base in edits.window.trials.bases})
        return {"chosen": chosen, "sweeps": {name: x.table().to_dict("records") for name, x in sweeps.items()}}
