"""A study's settings, checked once: they are the function's arguments, the command's flags and the saved record."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

import mechplan as mp
from mechplan.studies.rhyme import paper
from mechplan.studies.rhyme.couplets import MOST_PAIRS
from mechplan.toolkit import Sizes, brief

PROBE_LINES = 1200
MIN_RHYME_RATE = 0.2
PARTS = ("handoff", "patching", "steering", "probes")


def checked_parts(parts: Iterable[str] | None, probe_lines: int) -> list[str]:
    """In the order in which they run. They are no setting: a folder goes on with any others."""
    given = PARTS if parts is None else parts.split(",") if isinstance(parts, str) else parts
    names = [str(name).strip().lower() for name in given] if isinstance(given, Iterable) else []
    if not names or set(names) - set(PARTS):
        raise mp.InputError(f"The parts are one or more of {','.join(PARTS)}: found {brief(parts)}.")
    if set(names) == {"probes"} and not probe_lines:
        raise mp.InputError("The only part is probes, and there are 0 probe lines. Give some, or add another part.")
    return [name for name in PARTS if name in names and (probe_lines or name != "probes")]


@dataclass(frozen=True)
class Settings:
    heads: Any
    head_layers: Any
    pairs: int | None
    samples: int
    sample_all: bool
    probe_lines: int
    min_rhyme_rate: float
    align: Literal["last"] | None
    seed: int

    def __post_init__(self) -> None:
        least = {"samples": 1, "probe_lines": 0, "seed": 0} | ({} if self.pairs is None else {"pairs": 1})
        for name, smallest in least.items():
            if not isinstance(value := getattr(self, name), Integral) or int(value) < smallest:
                raise mp.InputError(f"{name} is a whole number, {smallest} or more: found {brief(value)}.")
        if (self.pairs or 0) > MOST_PAIRS:
            raise mp.InputError(f"pairs is at most {MOST_PAIRS}: found {self.pairs}.")
        if not isinstance(self.min_rhyme_rate, Real) or not 0 <= self.min_rhyme_rate <= 1:
            raise mp.InputError(f"min_rhyme_rate is a share from 0 to 1: found {brief(self.min_rhyme_rate)}.")

    def for_model(self, sizes: Sizes) -> Settings:
        """With the paper's heads and layers filled in, and the layers checked."""
        heads = paper.preset(self.heads, sizes) if isinstance(self.heads, str) else self.heads
        layers = self.head_layers
        if layers is None and paper.fits(sizes):
            # The paper ranks heads above its handoff too, so a search below the handoff could miss two of its five.
            layers = range(paper.LAST_RANKED_LAYER + 1)
        if layers is not None:
            layers = sizes.checked_layers(layers, "head_layers")
        return replace(self, heads=heads, head_layers=layers)
