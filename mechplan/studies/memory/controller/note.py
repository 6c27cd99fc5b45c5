"""The block that stands where older blocks were taken out, and carries the summaries.

In a run that uses tools it is a tool's result, the least trusted role, since summaries quote tools'
output. In a plain chat it is the user's message. It is never a system message.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mechplan.studies.memory.logs.conversation import Block, joined
from mechplan.toolkit import message_text

TOOL = "recall_memory"
KEY_LENGTH = 8
_MARK = re.compile(rf'(?:Tool call: )?{TOOL}\(\{{"id": "([0-9a-f]+)", "shown": (\d{{1,9}})\}}\)')


class Mark(NamedTuple):
    """The start of the last memory's key, and how many of the memories' blocks follow the note."""

    key: str
    shown: int


def note(mark: Mark, summaries: Iterable[str], removed: Sequence[Block]) -> Block:
    arguments = json.dumps({"id": mark.key[:KEY_LENGTH], "shown": mark.shown})
    text = "\n".join([f"Steps 1-{len(removed)} were put in memory.", *summaries])
    if not any(message["role"] == "tool" for message in joined(removed)):
        return [{"role": "assistant", "content": f"{TOOL}({arguments})"}, {"role": "user", "content": text}]
    name = f"m{mark.key[:KEY_LENGTH]}"
    call = {"id": name, "type": "function", "function": {"name": TOOL, "arguments": arguments}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": name, "content": text},
    ]


def read_mark(block: Block) -> Mark | None:
    found = _MARK.fullmatch(message_text(block[0]))
    return Mark(found[1], int(found[2])) if found else None
