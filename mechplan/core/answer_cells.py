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

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# As Python and numpy print a list's entries. An array's have no commas between them.
_ENTRY = re.compile(rf"\s*+(?:np\.\w+\()?({_QUOTED}|(?:0|[1-9][0-9]{{0,17}})\b)\)?\s*+,?\s*+")
_ID = re.compile(r"\s*([0-9]{1,18})(?:\.0*)?\s*")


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


def written_texts(text: str) -> list[str] | None:
    """A list of quoted answers. Text such as ("a") and [1] is left as it is, since code and citations look so."""
    found = written_list(text)
    is_set = found is not None and (text.strip()[0] == "[" or len(found) > 1)
    return found if found and is_set and all(isinstance(entry, str) for entry in found) else None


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
    if isinstance(entry, str) and holds_ids(column) and (_ID.fullmatch(entry) or written_list(entry)):
        entry = token_ids(entry, column, where)
    elif isinstance(entry, str):
        entry = written_texts(entry) or entry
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
