"""Saved work whose chat prompts version 0.1.0 gave other tokens.

That version added a first token where the template has none, printed the day's date, wrote tool calls as text and let
a template drop messages. Its folders are still this run's, but their pieces must not be mixed with new ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from mechplan.core.encoder import Encoder, Rendered
from mechplan.core.errors import InputError
from mechplan.core.templates import Options

SOME_OTHER_DAY = "2001-02-03"


@dataclass(frozen=True)
class Rerendered:
    """A study's inputs in its identity. No released folder matches them until `store.corrected` looks."""

    inputs: Any


def study_inputs(inputs: Any, options: Options, changed: Iterable[bool]) -> Any:
    """What identifies a study whose pieces aren't named after their tokens. `changed` has an entry for each prompt."""
    if options:
        return [inputs, options]
    return Rerendered(inputs) if any(changed) else inputs


def has_changed(encoder: Encoder, now: str, as_released: Callable[[str], str]) -> bool:
    """Whether a prompt's text, or its first token, is not what it was. `as_released` renders it on a date."""
    try:
        before = as_released(SOME_OTHER_DAY)
    except InputError:
        return True
    start = now[:200].encode(errors="replace").decode()  # enough to hold a first token
    return before != now or (isinstance(now, Rendered) and encoder.encode(start) != encoder.encode(Rendered(start)))
