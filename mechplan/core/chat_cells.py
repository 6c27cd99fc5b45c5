"""Chat messages that were written into a table's cell."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from typing import Any

from mechplan.core.answer_cells import QUOTED
from mechplan.core.store.files import parse_json

MOST_PRINTED = 1_000_000  # characters. Python's parser takes hundreds of bytes for each.


def looks_like_messages(text: str) -> bool:
    return bool(re.match(r"\s*[\[(]\s*\{", text) and re.search(r"""['"]role['"]\s*:""", text))


def written_messages(text: str) -> list[Any] | None:
    """From JSON, or as Python or numpy print them. None for other text."""
    if not looks_like_messages(text):
        return None
    for as_json in (str, _printed_as_json):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            (found,) = parse_json(as_json(text), "The cell")
            is_chat = isinstance(found, list) and all(isinstance(part, dict) and "role" in part for part in found)
            return found if is_chat else None
    return None


def _printed_as_json(text: str) -> str:
    if len(text) > MOST_PRINTED:
        return ""
    # An array has no commas between its entries.
    with_commas = re.sub(rf"({QUOTED})|\}}\s+\{{", lambda found: found[1] or "}, {", text.strip())
    return json.dumps(ast.literal_eval(with_commas))
