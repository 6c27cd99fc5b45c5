"""One prompt and its answers, as tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

from mechplan.core.answer_cells import answers_in
from mechplan.core.encoder import Encoder, Offsets, Tokens
from mechplan.core.errors import InputError, brief, warn
from mechplan.core.faults import Origin
from mechplan.core.positions import Span
from mechplan.core.templates import recorded

ENDING = 200  # characters


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences share at their start."""
    shortest = min(len(first), len(second))
    if first[:shortest] == second[:shortest]:
        return shortest
    return next((i for i in range(shortest) if first[i] != second[i]), shortest)


def how_encoded(examples: Sequence[Example]) -> dict[str, Any]:
    """For a result's provenance or an analysis's settings."""
    used = next((example.template_options for example in examples if example.template_options), {})
    return {"prepend_bos": examples[0].encoder.prepend_bos, **recorded(used)}


@dataclass(frozen=True, eq=False)
class Example:
    """One prompt, tokenised: `spans` holds token indices, and `offsets` each token's characters.

    Chat messages also have the template's options, and a way to get the example that version 0.1.0 made on a date.
    """

    id: str
    where: str
    tokens: Tokens
    spans: Mapping[str, Sequence[int]]
    columns: Mapping[str, Any]
    encoder: Encoder
    text: str | None = None
    offsets: Offsets = ()
    origin: Origin | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    as_released: Callable[[str], Example] | None = field(default=None, repr=False)
    pair: frozenset[Tokens] | None = field(default=None, repr=False)  # its tokens and its partner's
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
            raise InputError(
                f'{self.where}: there is no column "{name}". Its columns are {sorted(self.columns)}. '
                "Add or rename one, or use a metric that needs none, such as kl."
            )
        return self.columns[name]

    def given(self, name: str) -> Sequence[Any]:
        """A column's answers, each as text, a token id or a list of ids."""
        return answers_in(self.column(name), name, self.where)

    def answers(self, name: str) -> list[Tokens]:
        """The tokens of a column's answers."""
        if name not in self._known:
            self._known[name] = [self.tokenised(answer) for answer in self.given(name)]
            if self.origin is None and (fusing := self.fusing(name)):
                warn(self.fusing_words(fusing))  # a table's rows get one warning between them
        return self._known[name]

    def tokenised(self, answer: Any) -> Tokens:
        if isinstance(answer, Integral):
            return (int(answer),)
        if not isinstance(answer, str):
            return tuple(int(token) for token in answer)
        return self._after_prompt(answer) or self.encoder.bare(answer, self.where)[0]

    def answer_words(self, answer: Tokens) -> list[str]:
        """Each of an answer's tokens as text."""
        return [self.encoder.decode_after(self.tokens[-4:] + answer[:i], [token]) for i, token in enumerate(answer)]

    def fusing(self, name: str) -> str | None:
        """The first of a column's answers that would run into the prompt's last word."""
        texts = [answer for answer in self.given(name) if isinstance(answer, str) and self.text]
        last = (self.text or "")[-1:]
        if len(texts) > 1 and last.isdigit():  # a set of digits, such as years after their century, is meant to
            texts = [text for text in texts if not text.isdigit()]
        return next((x for x in texts if (_is_letter(last) and _is_letter(x[0])) or not self._after_prompt(x)), None)

    def fusing_words(self, answer: str) -> str:
        return (
            f"{self.where}: the answer {brief(answer)} would fuse with the prompt's last word "
            f"({(self.text or '')[-12:]!r}). It is scored as typed. A space belongs at the start of the answer."
        )

    def _after_prompt(self, answer: str) -> Tokens:
        """The answer's tokens as they follow the prompt's, or none if it would change those."""
        if self.text is None:
            return ()
        if ("after", answer) not in self._known:
            ending, before = self._ending
            together, _ = self.encoder.bare(ending + answer, self.where)
            self._known["after", answer] = together[len(before) :] if together[: len(before)] == before else ()
        return self._known["after", answer]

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
