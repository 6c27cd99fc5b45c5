"""A study's settings, checked once: they are the function's arguments, the command's flags and the saved record."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from mechplan.core.errors import InputError, brief
from mechplan.methods.patching import Align
from mechplan.studies.rhyme import paper
from mechplan.studies.rhyme.couplets import MOST_PAIRS

PROBE_LINES = 1200
MIN_RHYME_RATE = 0.2


@dataclass(frozen=True)
class Settings:
    heads: Any
    head_layers: Any
    pairs: int | None
    samples: int
    sample_all: bool
    probe_lines: int
    min_rhyme_rate: float
    align: Align
    seed: int

    def __post_init__(self) -> None:
        least = {"samples": 1, "probe_lines": 0, "seed": 0} | ({} if self.pairs is None else {"pairs": 1})
        for name, smallest in least.items():
            if not isinstance(value := getattr(self, name), Integral) or int(value) < smallest:
                raise InputError(f"{name} is a whole number, {smallest} or more: found {brief(value)}.")
        if (self.pairs or 0) > MOST_PAIRS:
            raise InputError(f"pairs is at most {MOST_PAIRS}: found {self.pairs}.")
        if not isinstance(self.min_rhyme_rate, Real) or not 0 <= self.min_rhyme_rate <= 1:
            raise InputError(f"min_rhyme_rate is a share from 0 to 1: found {brief(self.min_rhyme_rate)}.")

    def given_heads(self, layers: int, heads: int) -> Any:
        return paper.preset(self.heads, layers, heads) if isinstance(self.heads, str) else self.heads

    def searched_layers(self, layers: int, heads: int) -> Any:
        """The paper ranks heads above its handoff too, so a search below the handoff could miss two of its five."""
        if self.head_layers is None and paper.fits(layers, heads):
            return range(paper.LAST_RANKED_LAYER + 1)
        return self.head_layers
