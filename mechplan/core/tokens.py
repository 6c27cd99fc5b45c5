"""One prompt and its answers, as tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

from mechplan.core.encoder import Encoder, Offsets, Tokens
from mechplan.core.errors import InputError, brief, warn
from mechplan.core.positions import Span

ENDING = 200  # characters


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences share at their start."""
    shortest = min(len(first), len(second))
    if first[:shortest] == second[:shortest]:
        return shortest
    return next((i for i in range(shortest) if first[i] != second[i]), shortest)


@dataclass(frozen=True, eq=False)
class Example:
    """One prompt, tokenised: `spans` holds token indices, and `offsets` each token's characters."""

    id: str
    where: str
    tokens: Tokens
    spans: Mapping[str, Sequence[int]]
    columns: Mapping[str, Any]
    encoder: Encoder
    text: str | None = None
    offsets: Offsets = ()
    _known: dict[Any, Any] = field(default_factory=dict, repr=False)

    def _identity(self) -> list[Any]:
        return [self.id, self.tokens, self.spans, self.columns, self.encoder]

    @cached_property
    def words(self) -> list[str]:
        """Each token as text."""
        return [self.encoder.decode_after(self.tokens[i - 1 : i], [t]) for i, t in enumerate(self.tokens)]

    def positions(self, span: Span) -> tuple[int, ...]:
        if span not in self._known:
            self._known[span] = span.resolve(len(self.tokens), self.spans, self.where)
        return self._known[span]

    def column(self, name: str) -> Any:
        if name not in self.columns:
            raise InputError(f'{self.where}: there is no column "{name}". Its columns are {sorted(self.columns)}.')
        return self.columns[name]

    def answers(self, name: str) -> list[Tokens]:
        """The tokens of a column's answers: text, a token id, or a list of either."""
        if name not in self._known:
            entry = self.column(name)
            entries = [entry] if isinstance(entry, str | Integral) else entry
            if not isinstance(entries, Sequence) or not entries:
                raise InputError(f'{self.where}: "{name}" holds {brief(entry)}. Give an answer, or a list of them.')
            self._known[name] = [self._answer(answer, name) for answer in entries]
        return self._known[name]

    def _answer(self, answer: Any, name: str) -> Tokens:
        if isinstance(answer, Integral):
            return (int(answer),)
        if not answer or not isinstance(answer, Sequence):
            raise InputError(f'{self.where}: "{name}" holds {brief(answer)}. Give the text that should come next.')
        if not isinstance(answer, str):
            return tuple(int(token) for token in answer)
        if self.text is None:
            return self.encoder.bare(answer, self.where)[0]
        ending, before = self._ending
        together, _ = self.encoder.bare(ending + answer, self.where)
        apart = len(together) > len(before) and together[: len(before)] == before
        if not apart or (_is_letter(self.text[-1:]) and _is_letter(answer[:1])):
            warn(
                f"{self.where}: the answer {brief(answer)} would fuse with the prompt's last word "
                f"({self.text[-12:]!r}). It is scored as typed. A space belongs at the start of the answer."
            )
        return together[len(before) :] if apart else self.encoder.bare(answer, self.where)[0]

    @cached_property
    def _ending(self) -> tuple[str, Tokens]:
        """Enough of the text for an answer to be tokenised with, and its tokens. A long prompt has many answers."""
        text = self.text or ""
        ending = text[-ENDING:]
        tokens = self.encoder.bare(ending, self.where)[0]
        if tokens[-16:] == self.tokens[-16:]:
            return ending, tokens
        return text, self.encoder.bare(text, self.where)[0]


def _is_letter(character: str) -> bool:
    # Scripts from U+0E00 on are mostly written without spaces between words.
    return character.isalpha() and character < "\u0e00"


def covering(offsets: Offsets, start: int, stop: int) -> tuple[int, ...]:
    """The tokens that overlap these characters."""
    return tuple(i for i, (begin, end) in enumerate(offsets) if begin < stop and end > start)
