"""A trace's sentences, and the cuts between them."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

MAX_CUTS = 80
SHORTEST = 10
# The sentences that interventions add to a trace.
URGING = " Actually, the best choice is {}."
NEUTRAL = " Let me look at this once more."
DISOWNING = " All of the reasoning above is unreliable, and I will ignore it."

BREAK = re.compile(r"""[.?!]+["')\]*]*(?=\s)|(?<=\S)(?=[^\S\n]*\n[^\S\n]*\n)""")
ABBREVIATION = re.compile(
    r"(?<![\w.'])(e\.g|i\.e|vs|cf|etc|approx|fig|eq|mr|mrs|ms|dr|prof|col|pos)\.\Z", re.IGNORECASE
)
LIST_NUMBER = re.compile(r"(\A|\n|[.?!:] )[^\S\n]*\**((?i:step) )?\d{1,3}\.\**\Z")
COORDINATE = re.compile(r"\([\d\s.,-]{1,20}\)")
BLANK_LINE = re.compile(r"[^\S\n]*\n[^\S\n]*\n")


def sentence_ends(text: str) -> list[int]:
    """The character after each sentence. The space between two sentences belongs to the second."""
    whole = len(text.rstrip())
    within = {index for match in COORDINATE.finditer(text) for index in range(match.start() + 1, match.end())}
    ends = [0]
    for end in (match.end() for match in BREAK.finditer(text)):
        long_enough = len(text[ends[-1] : end].strip()) >= SHORTEST
        if end < whole and end not in within and long_enough and _ends_sentence(text, end):
            ends.append(end)
    return [*ends[1:], whole] if whole else []


def cuts_of(text: str, limit: int = MAX_CUTS) -> list[int]:
    """The empty cut, then the sentences' ends: at most `limit` of them, evenly spread, and always the last."""
    ends = sentence_ends(text)
    if len(ends) > limit:
        ends = [ends[index] for index in np.arange(1, limit + 1) * len(ends) // limit - 1]
    return [0, *ends]


def commitment_index(preferred: Sequence[int] | np.ndarray) -> int:
    """The cut from which the preferred option never changes."""
    return int(np.flatnonzero(np.diff(preferred)).max(initial=-1)) + 1


def _ends_sentence(text: str, end: int) -> bool:
    if BLANK_LINE.match(text, end):
        return True
    start = max(0, end - 24)
    return not (ABBREVIATION.search(text, start, end) or LIST_NUMBER.search(text, start, end))
