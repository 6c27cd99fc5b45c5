"""What a replay found, for its report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from mechplan.studies.memory.logs.trajectories import Trajectory
from mechplan.studies.memory.replay.votes import Votes


@dataclass(frozen=True)
class Replay:
    runs: Sequence[Trajectory]
    values: Mapping[str, Mapping[str, Float[np.ndarray, "point"]]]  # by policy and field
    votes: Votes
    source: str
    left_out: int
    seed: int
