"""Identifiers: the codes, ids and paths that an action can only have copied from somewhere."""

import re
from collections.abc import Iterable
from functools import lru_cache

from mechplan.studies.memory.logs.conversation import Message
from mechplan.toolkit import message_text

_ESCAPE = re.compile(r"\\[nrt]")  # as JSON writes a line break, which is no part of the next word
_WORD = re.compile(r"\w[\w./-]*", re.ASCII)
_PATH = re.compile(r"/[\w.-]*\.[A-Za-z]\w{0,4}$", re.ASCII)
_TIME = re.compile(r"\d\dT\d\d")
SHORTEST = 5


@lru_cache(maxsize=4096)
def identifiers(text: str) -> tuple[str, ...]:
    """In order: file paths, words of five or more characters with a digit, and words of six or more capitals."""
    found: list[str] = []
    for word in _WORD.findall(_ESCAPE.sub(" ", text)):
        word = word.rstrip("./-")
        found += [word] if _PATH.search(word) else filter(_is_code, re.split(r"[./-]", word))
    return tuple(dict.fromkeys(found))


def _is_code(word: str) -> bool:
    numbered = len(word) >= SHORTEST and any(map(str.isdigit, word)) and not _TIME.fullmatch(word)
    return numbered or (len(word) > SHORTEST and word.isalpha() and word.isupper())


def identifiers_in(messages: Iterable[Message]) -> set[str]:
    return {name for message in messages for name in identifiers(message_text(message))}
