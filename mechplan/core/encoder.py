"""Text as one model's tokens, and back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mechplan.core.errors import InputError

Tokens = tuple[int, ...]
Offsets = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Encoder:
    """A model's tokenizer, and whether text gets its first token."""

    tokenizer: Any
    prepend_bos: bool

    def encode(self, text: str, where: str = "The prompt") -> tuple[Tokens, Offsets]:
        """The tokens, and the characters that each covers."""
        tokens, offsets = self.bare(text, where)
        first = self.tokenizer.bos_token_id
        if self.prepend_bos and first is not None and tokens[:1] != (first,):
            return (first, *tokens), ((0, 0), *offsets)
        return tokens, offsets

    def bare(self, text: str, where: str) -> tuple[Tokens, Offsets]:
        if self.tokenizer is None:
            raise InputError(f"{where} is text, and this model has no tokenizer. Give lists of token ids.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{where} holds half of a character at {error.start}. Save it as UTF-8.") from None
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return tuple(found["input_ids"]), tuple(found["offset_mapping"])

    def decode(self, tokens: Sequence[int]) -> str:
        if self.tokenizer is None:
            return "".join(f" {token}" for token in tokens)
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def decode_after(self, context: Sequence[int], tokens: Sequence[int]) -> str:
        """Tokens as they read after others. Alone, some tokenizers drop the leading space."""
        before, whole = self.decode(context[-4:]), self.decode([*context[-4:], *tokens])
        return whole[len(before) :] if whole.startswith(before) else self.decode(tokens)
