"""Text as one model's tokens, and back."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mechplan.core.errors import InputError
from mechplan.core.offsets import derived_offsets

Tokens = tuple[int, ...]
Offsets = tuple[tuple[int, int], ...]

NO_TOKENIZER = (
    "this model has no tokenizer. Its folder needs tokenizer.json, tokenizer.model, or vocab.json and merges.txt, "
    "which tokenizer.save_pretrained(folder) writes; or pass one, as in mp.load(model, tokenizer=tokenizer)"
)
_FEW_TOKENS = 128  # an empty tokenizer has its family's special tokens, and no more
_NO_WORD = re.compile(r"▁?|<.+>|\[.+\]")


def reads_text(tokenizer: Any) -> bool:
    """From a folder without tokenizer files, transformers builds a tokenizer that knows no word."""
    if tokenizer is None:
        return False
    if tokenizer.vocab_size > _FEW_TOKENS:
        return True
    added = tokenizer.get_added_vocab()
    ordinary = tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
    return any(not _NO_WORD.fullmatch(token) or (token.strip("▁") and token not in added) for token in ordinary)


class Rendered(str):
    """Text that begins as a chat template wrote it. The template has said whether there is a first token."""

    def __add__(self, more: str) -> Rendered:
        return Rendered(str(self) + more)


@dataclass(frozen=True)
class Encoder:
    """A model's tokenizer, and whether text gets its first token."""

    tokenizer: Any
    prepend_bos: bool

    def encode(self, text: str, where: str = "The prompt") -> tuple[Tokens, Offsets]:
        """The tokens, and the characters that each covers."""
        tokens, offsets = self.bare(text, where)
        first = self.tokenizer.bos_token_id
        if self.prepend_bos and first is not None and tokens[:1] != (first,) and not isinstance(text, Rendered):
            return (first, *tokens), ((0, 0), *offsets)
        return tokens, offsets

    def giving(self, tokens: Tokens) -> Encoder:
        """The encoder that gives these tokens from their text, even where that is no longer `Rendered`."""
        first = self.tokenizer.bos_token_id
        return self if first is None or tokens[:1] == (first,) else Encoder(self.tokenizer, False)

    def bare(self, text: str, where: str) -> tuple[Tokens, Offsets]:
        if not reads_text(self.tokenizer):
            raise InputError(f"{where} is text, and {NO_TOKENIZER}. Lists of token ids need none.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{where} holds half of a character at {error.start}. Save it as UTF-8.") from None
        if not getattr(self.tokenizer, "is_fast", False):
            tokens = tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
            return tokens, derived_offsets(self.tokenizer, text, tokens)
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return tuple(found["input_ids"]), tuple(found["offset_mapping"])

    def decode(self, tokens: Sequence[int]) -> str:
        if not reads_text(self.tokenizer):
            return "".join(f" {token}" for token in tokens)
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def decode_after(self, context: Sequence[int], tokens: Sequence[int]) -> str:
        """Tokens as they read after others. Alone, some tokenizers drop the leading space."""
        before, whole = self.decode(context[-4:]), self.decode([*context[-4:], *tokens])
        return whole[len(before) :] if whole.startswith(before) else self.decode(tokens)
