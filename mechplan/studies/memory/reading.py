"""A conversation as the tokens that a feature model reads."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from mechplan.core.chat import render_as_released, render_chat
from mechplan.core.encoder import Encoder, Tokens
from mechplan.core.messages import Message
from mechplan.core.rerendered import has_changed
from mechplan.core.templates import Options, checked_options, options_used, template_text
from mechplan.studies.memory.conversation import text_of
from mechplan.studies.memory.formats import with_arguments_as_given


class Reading:
    """`used` holds the template's options with its date, which is all that it takes to read the same way again."""

    def __init__(self, encoder: Encoder, options: Options | None, as_released: bool):
        self.encoder = encoder
        self.options = checked_options(options)
        self.used = {} if as_released else options_used(encoder.tokenizer, self.options)
        self.as_released = as_released
        self._has_template = bool(template_text(encoder.tokenizer, self.options))

    def tokens(self, messages: Sequence[Message], where: str) -> Tokens:
        """The messages, with the model about to answer. A model with no chat template gets plain text."""
        text = self._text(messages, where)
        return self.encoder.encode(type(text)(text.encode(errors="replace").decode()), where)[0]

    def changed(self, prompts: Iterable[tuple[Sequence[Message], str]]) -> Iterator[bool]:
        """For each prompt and its name, whether version 0.1.0 gave it other tokens."""
        for messages, where in prompts if self._has_template and not self.as_released else ():
            before = partial(render_as_released, self.encoder.tokenizer, messages, where)
            yield has_changed(self.encoder, self._text(messages, where), before)

    def _text(self, messages: Sequence[Message], where: str) -> str:
        if not self._has_template:
            return f"{text_of(messages)}\nassistant:"
        if self.as_released:
            return render_as_released(self.encoder.tokenizer, messages, where, datetime.date.today().isoformat())
        return render_chat(self.encoder.tokenizer, list(map(with_arguments_as_given, messages)), where, self.options)
