"""PaMER and PaMER+: the messages that an agent is about to send go in, and those to send come out.

1. Match the history with the store: blocks that were compressed before are out already.
2. Recall the most similar summaries that earlier requests wrote. PaMER+ restores raw steps under them.
3. With enough candidates, take a vote. To compress, write and validate first, and only then take out.
4. If anything fails, log it and return the request as it came.
"""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from numbers import Integral
from os import PathLike
from typing import Any, TypeAlias

from mechplan import InputError
from mechplan.studies.memory.controller.extractive import extract, lexical, ranked
from mechplan.studies.memory.controller.history import History, checked
from mechplan.studies.memory.controller.note import Mark, note
from mechplan.studies.memory.controller.store import Memory, Store
from mechplan.studies.memory.logs.conversation import Count, Message, counter, joined, text_of, tokens_in
from mechplan.studies.memory.logs.formats import normalise
from mechplan.studies.memory.similarity import Similarity
from mechplan.toolkit import brief, message_text

log = logging.getLogger("mechplan.memory")

SPAN = 4096  # tokens under one summary, unless one block is longer
LONGEST_SUMMARY = 1024  # tokens
OUTLINE = 100  # characters of each step that a selector is shown
SHORTLIST = 8  # steps that it is shown; outlines of many short steps would cost as much as the steps
QUERY = 300  # characters of the latest block

Vote: TypeAlias = Callable[[list[Message]], bool]
Summariser: TypeAlias = Callable[[Sequence[Message]], str]
Selector: TypeAlias = Callable[[str, Mapping[int, str]], Iterable[int]]


@dataclass(frozen=True)
class Policy:
    """When to compress and how much to bring back. Sizes are in tokens.

    A vote needs `min_tokens` of candidates; past `max_tokens` of active context none is taken.
    A request gets up to `summaries` summaries and `restore_tokens` of raw steps.
    A vote, a summary or a selection may take `timeout` seconds.
    """

    min_tokens: int = 1024
    max_tokens: int | None = 8192
    summaries: int = 3
    restore_tokens: int = 512
    timeout: float = 120

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (value is None and name == "max_tokens") and not 0 <= value < threading.TIMEOUT_MAX:
                raise InputError(f"{name} is a number, 0 or more: found {brief(value)}.")


@dataclass
class Turn:
    """One request: what to send, what was done and what it cost. Steps count from 1.

    `active` is the size of `messages`, `calls` the summariser's and selector's tokens, and `local`
    the tokens that the vote read.
    """

    messages: list[Any]
    active: int = 0
    calls: int = 0
    local: int = 0
    compressed: list[int] = field(default_factory=list)
    recalled: list[Memory] = field(default_factory=list)
    restored: list[int] = field(default_factory=list)
    failure: str | None = None


@dataclass
class Account:
    """A conversation's tokens in this process. `active` is the latest request's; the rest are running totals."""

    active: int = 0
    sent: int = 0
    calls: int = 0
    local: int = 0
    failures: int = 0

    @property
    def total(self) -> int:
        return self.sent + self.calls


class Controller:
    """Call it with the whole history, or with what it last returned and the new messages.

    `vote` reads the Recent2 messages and says whether to compress: see `Bundle.vote`.
    With `select=None` it is PaMER, and otherwise PaMER+. `count` gives a text's tokens;
    by default a token is three bytes.
    """

    def __init__(
        self,
        store: Store | str | PathLike[str],
        vote: Vote,
        *,
        summarise: Summariser = extract,
        select: Selector | None = lexical,
        policy: Policy | None = None,
        similarity: Similarity | None = None,
        count: Count | None = None,
    ):
        if not callable(vote):
            raise InputError(f"The vote is a function of messages, such as bundle.vote: found {brief(vote)}.")
        self.store = store if isinstance(store, Store) else Store(store)
        self.vote, self.summarise, self.select = vote, summarise, select
        self.policy, self.similarity = policy or Policy(), similarity or Similarity()
        self.count = count or counter()
        self.accounts: dict[str, Account] = defaultdict(Account)

    def __call__(self, messages: Sequence[Any], conversation: str = "default") -> list[Any]:
        return self.prepare(messages, conversation).messages

    def prepare(self, messages: Sequence[Any], conversation: str = "default") -> Turn:
        """The same call, with a record of what was done."""
        given, conversation = checked(messages), str(conversation)
        turn = Turn(list(messages))
        try:
            history = History.of(given, self.store, conversation)
            self._recall(history, turn)
            history = self._compress(history, conversation, turn)
            turn.messages = _assembled(history, turn) if history.memories else turn.messages
        except Exception as error:  # a summariser, a selector or a vote may raise anything
            turn = Turn(list(messages), calls=turn.calls, local=turn.local, failure=f"{type(error).__name__}: {error}")
            log.warning("Conversation %r: the request goes out as it came (%s)", conversation, turn.failure)
        turn.active = tokens_in(normalise(checked(turn.messages), "The request"), self.count)
        self._charge(self.accounts[conversation], turn)
        return turn

    def _recall(self, history: History, turn: Turn) -> None:
        earlier = [memory for memory in history.memories if memory.born < history.size]
        if not earlier or not self.policy.summaries:
            return
        query = [message_text(message) for message in history.text.blocks[-1]]
        lines = [list(filter(str.strip, memory.summary.splitlines())) for memory in earlier]
        turn.recalled = [earlier[i] for i in sorted(self.similarity.nearest(query, lines, self.policy.summaries))]
        if self.select is not None:
            turn.restored = sorted(self._selected(self.select, history, turn))

    def _selected(self, select: Selector, history: History, turn: Turn) -> Iterator[int]:
        room, under = self.policy.restore_tokens, [step for m in turn.recalled for step in range(m.start, m.stop)]
        sizes = {step + 1: tokens_in(history.read([step]), self.count) for step in history.complete(under)}
        outlines = {step: extract(history.read([step - 1]), OUTLINE) for step in sizes if sizes[step] <= room}
        if not outlines:
            return
        query = extract(history.text.blocks[-1], QUERY)
        outlines = {step: outlines[step] for step in sorted(ranked(query, outlines)[:SHORTLIST])}
        shown = "\n".join([query, *(f"{step} {outline}" for step, outline in outlines.items())])
        named = self._charged(select, lambda: list(select(query, dict(outlines))), self.count(shown), turn)
        for step in dict.fromkeys(int(step) for step in named if isinstance(step, Integral) and step in outlines):
            if sizes[step] <= room:
                room -= sizes[step]
                yield step

    def _compress(self, history: History, conversation: str, turn: Turn) -> History:
        candidates = history.complete(range(history.covered, len(history.raw.older)))
        if not candidates or not self._due(history, candidates, turn):
            return history
        new, start = [], history.covered
        for steps in self._spans(history, candidates):
            stop, summary = steps[-1] + 1, self._summary(history.read(steps), turn)
            new.append(Memory(history.keys[stop], history.keys[start], start, stop, history.size, summary))
            start = stop
        self.store.write(conversation, [(memory, history.raw.blocks[memory.start : memory.stop]) for memory in new])
        turn.compressed = [step + 1 for step in candidates]
        return replace(history, memories=[*history.memories, *new])

    def _due(self, history: History, candidates: Sequence[int], turn: Turn) -> bool:
        active = normalise(_assembled(history, turn) if history.memories else history.text.messages, "The request")
        if self.policy.max_tokens is not None and tokens_in(active, self.count) > self.policy.max_tokens:
            return True
        if tokens_in(history.read(candidates), self.count) < self.policy.min_tokens:
            return False
        recent = history.text.recent()
        turn.local += tokens_in(recent, self.count)
        return bool(_within(self.policy.timeout, lambda: self.vote(recent)))

    def _spans(self, history: History, steps: Sequence[int]) -> list[list[int]]:
        spans: list[list[int]] = []
        room = 0
        for step in steps:
            size = tokens_in(history.read([step]), self.count)
            if size > room:
                spans.append([])
                room = SPAN
            spans[-1].append(step)
            room -= size
        return spans

    def _summary(self, messages: Sequence[Message], turn: Turn) -> str:
        text = self._charged(self.summarise, lambda: self.summarise(messages), self.count(text_of(messages)), turn)
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"the summariser returned {brief(text)}")
        if (size := self.count(text)) > LONGEST_SUMMARY:
            raise ValueError(f"the summary has {size} tokens, and the limit is {LONGEST_SUMMARY}")
        return text.strip().encode(errors="replace").decode()

    def _charged(self, helper: Any, call: Callable[[], Any], shown: int, turn: Turn) -> Any:
        """A helper with a `tokens` count is charged by it, and any other for what it reads and returns."""
        before, answer = getattr(helper, "tokens", None), ""
        try:
            answer = _within(self.policy.timeout, call)
            return answer
        finally:
            turn.calls += shown + self.count(str(answer)) if before is None else helper.tokens - before

    @staticmethod
    def _charge(account: Account, turn: Turn) -> None:
        account.active = turn.active
        account.sent += turn.active
        account.calls += turn.calls
        account.local += turn.local
        account.failures += turn.failure is not None


def _assembled(history: History, turn: Turn) -> list[Message]:
    removed, blocks = range(history.covered), history.raw.blocks
    shown = sorted({*removed} - {*history.complete(removed)} | {step - 1 for step in turn.restored})
    summaries = [f"Steps {memory.start + 1}-{memory.stop}:\n{memory.summary}" for memory in turn.recalled]
    block = note(Mark(history.memories[-1].key, len(shown)), summaries, history.text.blocks[: history.covered])
    return [*history.raw.prefix, *block, *joined(blocks[step] for step in shown), *joined(blocks[history.covered :])]


def _within(seconds: float, call: Callable[[], Any]) -> Any:
    """A call that hangs is left behind on a daemon thread, which can't keep the process alive."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(seconds)
    if not future.done():
        raise TimeoutError(f"no answer in {seconds:g} seconds")
    return future.result()
