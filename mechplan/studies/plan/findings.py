"""What the study found, and its verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mechplan.studies.plan.edits import Edits
from mechplan.studies.plan.heads import Writers
from mechplan.studies.plan.states import Task
from mechplan.toolkit import Estimate

LEAST_LEAD = 0.1  # over a control: in accuracy, or in log odds


@dataclass
class Findings:
    """`figures` are at the chosen `layer`, and `curves` at each of `layers`. But for the task's, all are held out."""

    task: Task
    figures: dict[str, Any]
    verdict: str = "cannot do task"
    layer: int | None = None
    layers: Sequence[int] = ()
    held_out: Edits | None = None
    curves: Mapping[str, Mapping[str, Estimate]] = field(default_factory=dict)
    sentences: Sequence[Sequence[str]] = ()
    writers: Writers | None = None

    @property
    def can_do_task(self) -> bool:
        return bool(self.figures["task"]["auroc"].low > 0.5)


def verdict_of(figures: Mapping[str, Mapping[str, Estimate]]) -> str:
    if not is_clear(figures["read"]["gain"]):
        return "no plan"
    return "plan used" if steers(figures) and is_needed(figures) else "plan held, not used"


def steers(figures: Mapping[str, Mapping[str, Estimate]]) -> bool:
    return all(is_clear(figures["backward"][name]) for name in ("over_same_lead", "over_random"))


def is_needed(figures: Mapping[str, Mapping[str, Estimate]]) -> bool:
    return all(is_clear(figures["removed"][name]) for name in ("own_in_log_odds", "gain_in_log_odds"))


def is_clear(lead: Estimate) -> bool:
    return bool(lead.low > 0 and lead.value >= LEAST_LEAD)
