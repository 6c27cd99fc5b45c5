"""One choice among fixed options, with the reasoning that led to it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

ANSWER_JSON = re.compile(r'\{[^{}]*"(?:action|answer)"\s*:\s*(?:"([^"]*)"|([^\s,{}"]+))[^{}]*\}', re.IGNORECASE)


@dataclass(frozen=True)
class Decision:
    """`prompt` is text or chat messages. `answer` is one of `options`, or None where none could be parsed.

    `reasoning` is None until it is sampled. `best` holds the right options, where they are known, `final`
    the text in which the answer was given, and `state` the environment's state, for a rollout.
    """

    prompt: Any
    reasoning: str | None
    options: Sequence[str]
    answer: str | None = None
    trajectory: str = "1"
    step: int = 0
    best: Sequence[str] = ()
    final: str = ""
    state: Any = None
    where: str = ""
    finished: bool = True  # false where sampling ran into its limit of tokens

    @property
    def name(self) -> str:
        return self.where or f"trajectory {self.trajectory}, step {self.step}"

    @property
    def text(self) -> str:
        return self.reasoning or ""

    def cut(self, characters: int, more: str = "") -> Decision:
        """This decision with only the start of its reasoning, and then perhaps other text."""
        return replace(self, reasoning=self.text[:characters] + more)


def parse_answer(text: str, options: Sequence[str]) -> str | None:
    """The option that a text is, or that its last JSON "action" or "answer" is. Only case is forgiven."""
    found = ANSWER_JSON.findall(text)
    said = ("".join(found[-1]) if found else text).strip()
    exact = [option for option in options if option.strip() == said]
    matches = exact or [option for option in options if option.strip().casefold() == said.casefold()]
    return matches[0] if len(matches) == 1 else None
