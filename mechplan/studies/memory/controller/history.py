"""A request, matched with what the store holds of it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from mechplan import InputError
from mechplan.studies.memory.controller.note import Mark, read_mark
from mechplan.studies.memory.controller.store import Memory, Store
from mechplan.studies.memory.logs.conversation import Block, Conversation, Message, digest, is_complete, joined
from mechplan.studies.memory.logs.formats import check, normalise
from mechplan.toolkit import brief


def checked(messages: Sequence[Any]) -> list[Message]:
    """A request's messages as dictionaries. The `openai` client's own message objects are accepted."""
    if not isinstance(messages, list | tuple):
        raise InputError(f"The controller takes a list of chat messages: found {brief(messages)}.")
    try:
        found = json.loads(json.dumps(messages, default=lambda one: one.model_dump(exclude_none=True)))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"The messages hold something that is not JSON ({error}). Give it as text.") from None
    for number, message in enumerate(found, 1):
        check(message, f"Message {number}")
        parts = message["content"] if isinstance(message.get("content"), list) else []
        if any(isinstance(part, Mapping) and part.get("type") in ("tool_use", "tool_result") for part in parts):
            raise InputError(f'Message {number} has Anthropic-style tool blocks. Use "tool_calls" and the role "tool".')
    return found


@dataclass(frozen=True)
class History:
    """The whole conversation: `raw` as it is sent and stored, and `text` as it is read and counted.

    `keys[n]` digests the first n blocks. The prefix is left out, since it may hold the time of day.
    `memories` cover the first blocks, with no gaps.
    """

    raw: Conversation
    text: Conversation
    keys: Sequence[str]
    memories: Sequence[Memory]

    @classmethod
    def of(cls, messages: Sequence[Message], store: Store, conversation: str) -> History:
        raw, held = Conversation.of(messages), store.memories(conversation)
        if raw.blocks and (mark := read_mark(raw.blocks[0])):  # the caller went on from a list that we returned
            removed = [block for memory in _lineage(mark, held) for block in store.blocks(conversation, memory)]
            raw = Conversation(raw.prefix, [*removed, *raw.blocks[1 + mark.shown :]])
        keys = list(accumulate(raw.blocks, lambda key, block: digest([key, block]), initial=""))
        text = Conversation(normalise(raw.prefix, "The prefix"), [normalise(block, "A block") for block in raw.blocks])
        return cls(raw, text, keys, _matching(held, keys[: len(raw.older) + 1]))

    @property
    def size(self) -> int:
        return len(joined(self.raw.blocks))

    @property
    def covered(self) -> int:
        return self.memories[-1].stop if self.memories else 0

    def complete(self, steps: Iterable[int]) -> list[int]:
        """Those that may leave the context. A call without its result stays where it is."""
        return [step for step in steps if is_complete(self.text.blocks[step])]

    def read(self, steps: Iterable[int]) -> Block:
        return joined(self.text.blocks[step] for step in steps)


def _matching(held: Sequence[Memory], keys: Sequence[str]) -> list[Memory]:
    """Where two processes compressed the same blocks, the first to write is followed."""
    found: list[Memory] = []
    for memory in held:
        follows = memory.start == (found[-1].stop if found else 0)
        if follows and memory.stop < len(keys) and keys[memory.stop] == memory.key:
            found.append(memory)
    return found


def _lineage(mark: Mark, held: Sequence[Memory]) -> list[Memory]:
    by_key = {memory.key: memory for memory in held}
    found = [memory for memory in held if memory.key.startswith(mark.key)][:1]
    if not found:
        raise LookupError("the request refers to a memory that this conversation's store does not hold")
    while found[-1].start:
        found.append(by_key[found[-1].parent])
    return found[::-1]
