"""What the study of preaction probes found, for its bundle and its report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mechplan.studies.memory.logs.trajectories import Trajectory
from mechplan.studies.memory.probes.contexts import Points
from mechplan.studies.memory.probes.labels import Labels
from mechplan.studies.memory.probes.readouts import Inputs, Measured


@dataclass(frozen=True)
class Target:
    labels: Labels
    pieces: Sequence[dict[str, Any]]  # of the splits that could be fitted
    measured: Measured


@dataclass(frozen=True)
class Preaction:
    runs: Sequence[Trajectory]
    points: Points
    inputs: Inputs
    targets: Mapping[str, Target]
    context: int
