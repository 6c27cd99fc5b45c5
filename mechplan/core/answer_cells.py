"""What a cell of answers means: text, token ids, or a set of either."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from mechplan.core.errors import InputError, brief

ID_ENDING = re.compile(r"(?:_token)?_(?:idx|id)s?$")

QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# As Python and numpy print a list's entries. An array's have no commas between them.
_ENTRY = re.compile(rf"\s*+(?:np\.\w+\()?({QUOTED}|(?:0|[1-9][0-9]{{0,17}})\b)\)?\s*+,?\s*+")
_ID = re.compile(r"\s*([0-9]{1,18})(?:\.0*)?\s*")


class Written(str):
    """A table's cell that is text to `column(name)`, and a set or token ids to `answers(name)`."""


def holds_ids(column: str) -> bool:
    return ID_ENDING.search(column) is not None


def written_list(text: str) -> list[Any] | None:
    """The entries of a list of texts or whole numbers that was written into a cell, or None for other text."""
    inner = text.strip()
    if inner[:1] + inner[-1:] not in ("[]", "()", "{}"):
        return None
    try:
        found = json.loads(inner)
    except (ValueError, RecursionError):
        found = _printed_entries(inner[1:-1])
    return found if isinstance(found, list) and found and all(map(_is_answer, found)) else None


def _printed_entries(text: str) -> list[Any] | None:
    entries = []
    position = 0
    while found := _ENTRY.match(text, position):
        try:
            entries.append(ast.literal_eval(found[1]))
        except (ValueError, SyntaxError):
            return None
        position = found.end()
    return entries if position == len(text) else None


def written_set(text: str) -> list[Any] | None:
    """The entries, if a program may have printed this cell from a list, a tuple or a set. None prints a first space."""
    found = written_list(text) if text[:1] in "[({" else None
    is_bracketed = found and len(found) == 1 and text[0] == "(" and not re.search(r",\s*\)\s*$", text)
    return None if is_bracketed else found


def is_surely_set(text: str) -> bool:
    """Alone, [1], (1, 2) and {"a"} prove nothing, since citations, points and code look so."""
    found = written_set(text)
    if found is None:
        return False
    if all(map(_is_id, found)):
        return text[0] == "[" and len(found) > 1
    return text[0] == "[" or len(found) > 1


def is_written_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def doubt_about(entry: Any, column: str) -> str:
    """A warning for an answer that was given in Python or JSON, where it is taken as it is. It may be empty."""
    entry = _plain(entry)
    if isinstance(entry, str) and is_surely_set(entry):
        return (
            f'"{column}" is text that looks like a list, and is scored as one answer. '
            "For a set, give a real list. For text with no warning, give a list that holds the text alone."
        )
    if isinstance(entry, list) and len(set(map(repr, entry))) < len(entry):
        return f'"{column}" lists an answer twice, so its probability is added twice. List it once.'
    return ""


def token_ids(entry: Any, column: str, where: str) -> Any:
    """A cell that holds a token id, or a list of them."""
    if isinstance(entry, str):
        entry = written_list(entry) or entry
    if isinstance(entry, list | tuple):
        return [token_ids(one, column, where) for one in entry]
    if re.fullmatch(r"\s*[0-9]{1,3}\.000\s*", str(entry)):
        raise InputError(f'{where}: "{column}" holds {brief(entry)}, which may mean thousands. Write digits alone.')
    if found := _ID.fullmatch(str(entry)):
        return int(found[1])
    raise InputError(
        f'{where}: "{column}" holds {brief(entry)}, and is read as token ids. Give whole numbers, '
        "or for text, a column whose name doesn't end in _id or _idx."
    )


def answers_in(entry: Any, column: str, where: str) -> Sequence[Any]:
    """An example's answers, each as text, a token id or a list of ids."""
    entry = _plain(entry)
    if isinstance(entry, Written):
        entry = token_ids(entry, column, where) if holds_ids(column) else written_list(entry)
    entries = entry if isinstance(entry, list) else [entry]
    if not entries or not all(map(_is_answer, entries)):
        raise InputError(
            f'{where}: "{column}" holds {brief(entry)}. '
            "Give the text that should come next, a token id, or a list of either."
        )
    return entries


def _plain(entry: Any) -> Any:
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    if isinstance(entry, set | frozenset):
        entry = sorted(entry, key=repr)
    return [_plain(one) for one in entry] if isinstance(entry, Sequence) and not isinstance(entry, str) else entry


def _is_answer(answer: Any) -> bool:
    if isinstance(answer, list):
        return bool(answer) and all(map(_is_id, answer))
    return _is_id(answer) or (isinstance(answer, str) and answer != "")


def _is_id(answer: Any) -> bool:
    return isinstance(answer, Integral) and not isinstance(answer, bool)
