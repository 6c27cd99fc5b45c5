"""A folder that version 0.1.0 wrote for these prompts, when it gave them other tokens. See `core.rerendered`."""

from __future__ import annotations

import datetime
import shutil
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from mechplan.core.errors import InputError, say
from mechplan.core.rerendered import Rerendered
from mechplan.core.store.fingerprint import Digests
from mechplan.core.tokens import Example

EARLIER = "version-0.1.0"
FROM_THE_TOKENS = {"prepend_bos", "axes", "edits"}  # an axis of positions, say, or a mean to patch in


def has_other_tokens(folder: Path, held: Mapping[str, str], differing: Mapping[str, Any]) -> bool:
    """Whether the parts that don't match the `held` digests would, on the tokens of version 0.1.0."""
    for date in _days_around(folder / "run.json"):
        digests = _AsReleased(date)
        try:
            left = {name for name, part in differing.items() if digests.of([part]) != held[name]}
        except InputError:  # that version refused these prompts
            return False
        if left < differing.keys() and left <= FROM_THE_TOKENS:
            return True
    return False


def set_aside(folder: Path, outputs: Sequence[str]) -> None:
    """Moves the work into a folder of its own, where it still opens. The pieces, which are listed first, go last."""
    present = [name for name in outputs if (folder / name).exists()]
    places = (folder / (EARLIER + f"-{number}" * (number > 1)) for number in count(1))
    place = next(place for place in places if not place.exists())
    try:
        place.mkdir()
        shutil.copy2(folder / "run.json", place)
        for name in reversed(present):
            (folder / name).rename(place / name)
    except OSError as error:
        raise InputError(f"{folder} can't be written to ({error.strerror}). Choose a writable folder.") from None
    say(
        f"The work in {folder} is computed again: version 0.1.0 gave these chat prompts other tokens than their "
        f"template does. What it saved is now in {place}."
    )


def _days_around(record: Path) -> Iterator[str]:
    """A template may have printed the day on which the run began, in another time zone."""
    day = datetime.date.fromtimestamp(record.stat().st_mtime)
    return (str(day + datetime.timedelta(days)) for days in (0, -1, 1))


class _AsReleased(Digests):
    def __init__(self, date: str):
        super().__init__()
        self.date = date

    def of(self, value: Any) -> str:
        if isinstance(value, Rerendered):
            return self.of(value.inputs)
        if isinstance(value, Example) and value.as_released and id(value) not in self.seen:
            before = value.as_released(self.date)
            self.seen[id(value)] = value, self.of(before)
            self.seen[id(value.tokens)] = value.tokens, self.of(before.tokens)  # they also name a probe's groups
        return super().of(value)
