"""Random numbers that depend only on where they are used."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Float

KEPT_TOKENS = 4096  # every cell of a sweep asks for the same ones


@dataclass(frozen=True)
class Gaussian:
    """An edit's source: standard normal values, fixed by the seed, the hook point, the example and the position."""

    seed: int

    def at(
        self, hook: str, example_id: str, positions: Sequence[int], shape: tuple[int, ...]
    ) -> Float[np.ndarray, "pos ..."]:
        return np.stack([_drawn(self.seed, hook, example_id, position, shape) for position in positions])


@lru_cache(maxsize=KEPT_TOKENS)
def _drawn(seed: int, hook: str, example_id: str, position: int, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
    """On the CPU, so that every device gets the same bits."""
    key = hashlib.sha256(ascii((seed, hook, example_id, position)).encode()).digest()
    return np.random.default_rng(int.from_bytes(key[:16], "little")).standard_normal(shape, dtype=np.float32)
