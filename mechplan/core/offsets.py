"""The characters that each token covers, for a tokenizer written in Python, which doesn't say."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

UNFINISHED = "\ufffd"  # what some bytes of a character decode to
_CONTEXT = 4  # tokens; alone, some lose their leading space


class Piece(NamedTuple):
    """Tokens that decode to whole characters, and the part of `text` that each covers."""

    text: str
    parts: list[tuple[int, int]]


def derived_offsets(tokenizer: Any, text: str, tokens: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """Each piece is looked for where the last one ended. Those that are not there, like <unk>, share the gap."""
    offsets: list[tuple[int, int]] = []
    cursor = 0
    lost = 0
    for piece in _pieces(tokenizer, tokens):
        left = len(tokens) - len(offsets) - lost
        found = _after_gap(tokenizer, piece.text, text, cursor, left) if lost else _at(piece.text, text, cursor)
        if found is None:
            lost += len(piece.parts)
            continue
        start, stop = found
        offsets += _shared(text, cursor, start, lost)
        offsets += _placed(piece, start, stop)
        cursor = stop
        lost = 0
    return (*offsets, *_shared(text, cursor, len(text), lost))


def _pieces(tokenizer: Any, tokens: Sequence[int]) -> Iterator[Piece]:
    def decode(first: int, stop: int) -> str:
        return str(tokenizer.decode(list(tokens[max(0, first) : stop]), clean_up_tokenization_spaces=False))

    begin = 0
    while begin < len(tokens):
        before = len(decode(begin - _CONTEXT, begin))
        parts = []
        done = 0
        for end in range(begin + 1, len(tokens) + 1):
            text = decode(begin - _CONTEXT, end)[before:]
            whole = len(text.rstrip(UNFINISHED))
            unfinished = whole < len(text) or whole == done
            parts.append((done, whole + unfinished))
            done = whole
            if not unfinished:
                break
        yield Piece(text, parts)
        begin += len(parts)


def _at(piece: str, text: str, cursor: int) -> tuple[int, int] | None:
    """Decoding may have changed the piece's case, and the spaces round it."""
    if piece and text.startswith(piece, cursor):
        return cursor, cursor + len(piece)
    word = piece.strip().removeprefix("##")
    match = re.compile(rf"\s*({re.escape(word)})", re.IGNORECASE).match(text, cursor)
    return match.span(1) if match and word else None


def _after_gap(tokenizer: Any, piece: str, text: str, cursor: int, left: int) -> tuple[int, int] | None:
    """The piece may also occur inside the unknown word, but the text from there on has too many tokens."""
    for match in re.compile(re.escape(piece.strip() or piece), re.IGNORECASE).finditer(text, cursor):
        gap, rest = text[cursor : match.start()], text[match.start() :]
        if gap and len(tokenizer.encode(rest, add_special_tokens=False, verbose=False)) <= left:
            return match.span()
    return None


def _placed(piece: Piece, start: int, stop: int) -> list[tuple[int, int]]:
    if len(piece.text) != stop - start:
        return [(start, stop)] * len(piece.parts)
    return [(min(start + first, stop - 1), min(start + last, stop)) for first, last in piece.parts]


def _shared(text: str, start: int, stop: int, count: int) -> list[tuple[int, int]]:
    """A word or a character for each token if the numbers agree, and else the whole gap for all of them."""
    for unit in (r"\S+", r"\w+|[^\w\s]", r"\S", r"(?s)."):
        spans = [match.span() for match in re.compile(unit).finditer(text, start, stop)]
        if len(spans) == count:
            return spans
    return [(start, stop)] * count
