"""Choosing tokens. Each sample has its own random numbers, so batch size and device change nothing."""

from __future__ import annotations

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechplan.core.metrics import Sample, Sampling
from mechplan.engine.executors.blocks import Advance, Cells, Overflow
from mechplan.engine.executors.indices import upload
from mechplan.engine.planning.chunks import Chunk
from mechplan.engine.planning.jobs import Generation
from mechplan.engine.session import Session

BROKEN = -1  # in place of a token, where the scores are not finite
FEWEST_DRAFTS = 32  # fewer would take as long
ROW_BYTES = 24  # for each token of the vocabulary, while a row is sorted and truncated

Scores = Float[Tensor, "row vocab"]
Texts = dict[tuple[int, int], list[Sample]]  # by cell, and by the number of the read


class Draft:
    """One sample while it is written."""

    def __init__(self, chunk: Chunk, cell: int, read: int, number: int):
        generation = chunk.kinds[read]
        assert isinstance(generation, Generation)
        self.chunk = chunk
        self.cell = cell
        self.read = read
        self.number = number
        self.sampling = generation.sampling
        self.example = chunk.example(cell)
        self.tokens: list[int] = []
        self.finished = False

    def begin(self) -> None:
        name = int.from_bytes(hashlib.sha256(self.example.id.encode(errors="replace")).digest()[:8])
        self.random = np.random.default_rng([self.sampling.seed, name, self.number])

    def extend(self, token: int, ends: frozenset[int]) -> None:
        if token == BROKEN:
            raise Overflow(self.chunk, self.cell)
        self.finished = token in ends
        if not self.finished:
            self.tokens.append(token)
            self.finished = bool(self.sampling.stop) and self._stop(self._text()) is not None

    @property
    def goes_on(self) -> bool:
        return not self.finished and len(self.tokens) < self.sampling.max_tokens

    def sample(self) -> Sample:
        text = self._text()
        sample = Sample(text[: self._stop(text)])
        sample.tokens, sample.finished = tuple(self.tokens), self.finished
        return sample

    def _text(self) -> str:
        return self.example.encoder.decode_after(self.example.tokens, self.tokens)

    def _stop(self, text: str) -> int | None:
        found = [(text.find(stop), len(stop)) for stop in self.sampling.stop if stop in text]
        return min(found)[0] + self.sampling.keep_stop * min(found)[1] if found else None


def extend_all(session: Session, rows: Sequence[Sequence[Draft]], scores: Callable[[slice], Scores]) -> None:
    """Give each draft its next token, from the scores of its row. Only the ids leave the device."""
    count = session.budget.rows(ROW_BYTES * session.adapter.vocab)
    chosen = []
    for first in range(0, len(rows), count):
        some = rows[first : first + count]
        owners = np.arange(len(some)).repeat([len(row) for row in some])
        randoms = [draft.random for row in some for draft in row]
        chosen.append(choose(scores(slice(first, first + count)), owners, some[0][0].sampling, randoms))
    for draft, token in zip((draft for row in rows for draft in row), torch.cat(chosen).tolist(), strict=True):
        draft.extend(token, session.end_tokens)


def choose(
    scores: Scores, rows: Int[np.ndarray, "draw"], sampling: Sampling, randoms: Sequence[np.random.Generator]
) -> Int[Tensor, "draw"]:
    """A token for each draw, from its row's scores and its own random numbers."""
    index = upload(rows, scores.device)
    if sampling.temperature == 0:
        tokens = scores.argmax(-1)[index]
    else:
        tokens = _drawn(_truncated((scores / sampling.temperature).softmax(-1), sampling), index, randoms)
    return tokens.where(scores.amax(-1).isfinite()[index], BROKEN)


def _drawn(weights: Scores, rows: Int[Tensor, "draw"], randoms: Sequence[np.random.Generator]) -> Int[Tensor, "draw"]:
    """Gumbel-max, which rounding almost never flips, unlike a cumulative sum over the vocabulary.

    Choosing a block and then a token in it takes far fewer random numbers.
    """
    side = math.isqrt(weights.shape[1] - 1) + 1
    blocks = torch.nn.functional.pad(weights, (0, side * side - weights.shape[1])).view(-1, side, side)
    clocks = np.stack([random.exponential(size=(2, side)) for random in randoms], axis=1)
    for_blocks, for_tokens = upload(clocks.astype(np.float32), weights.device)
    block = (blocks.sum(-1)[rows] / for_blocks).argmax(-1)
    return block * side + (blocks[rows, block] / for_tokens).argmax(-1)


def _truncated(weights: Scores, sampling: Sampling) -> Scores:
    if sampling.top_k is not None:
        weights = weights * (weights >= weights.topk(min(sampling.top_k, weights.shape[1])).values[:, -1:])
    if sampling.top_p is not None:
        ordered = _descending(weights)
        kept = ordered.cumsum(-1) - ordered < sampling.top_p * ordered.sum(-1, keepdim=True)
        weights = weights * (weights >= ordered.where(kept, math.inf).amin(-1, keepdim=True))
    return weights


def _descending(weights: Scores) -> Scores:
    if weights.device.type == "cpu":  # numpy, which has no indices to keep, is many times as fast
        return torch.from_numpy(np.sort(weights.numpy())).flip(-1)
    return weights.sort(descending=True).values


def written(
    session: Session, chunk: Chunk, write: Callable[[list[Draft]], None], cached: bool, advance: Advance
) -> Iterator[tuple[Cells, Texts]]:
    """Have `write` finish the chunk's drafts a batch at a time, and give the cells that each batch completes."""
    batches = list(_batches(session, chunk, cached))
    left = Counter(draft.cell for batch in batches for draft in batch)
    total = left.total()
    texts: Texts = defaultdict(list)
    while batches:
        batch = batches.pop(0)
        for draft in batch:
            draft.begin()
        write(batch)
        for draft in batch:
            texts[draft.cell, draft.read] += [draft.sample()] * (draft.sampling.samples // _drafts(draft.sampling))
            left[draft.cell] -= 1
        advance(len(batch) / total)
        yield np.array(sorted({draft.cell for draft in batch if not left[draft.cell]}), dtype=int), texts


def _drafts(sampling: Sampling) -> int:
    return sampling.samples if sampling.temperature else 1


def _batches(session: Session, chunk: Chunk, cached: bool) -> Iterator[list[Draft]]:
    """Drafts of one read, in batches that fit. Without a cache, or with a recurrent one, their lengths are equal."""
    exact = session.survey.recurrent or not cached
    groups: dict[object, list[Draft]] = defaultdict(list)
    for cell in sorted(range(len(chunk)), key=lambda cell: len(chunk.example(cell).tokens)):
        job = chunk.request.jobs[chunk.runs[cell]]
        for read, kind in enumerate(chunk.kinds):
            if isinstance(kind, Generation):
                key = read, exact and len(chunk.example(cell).tokens), job.hooks and job
                groups[key] += [Draft(chunk, cell, read, number) for number in range(_drafts(kind.sampling))]
    for group in groups.values():
        count = _room(session, group[-1], cached)
        yield from (group[first : first + count] for first in range(0, len(group), count))


def _room(session: Session, longest: Draft, cached: bool) -> int:
    budget, steps = session.budget, longest.sampling.max_tokens
    total = len(longest.example.tokens) + steps
    size = budget.row_bytes(1 if cached else total, total, keep=False) + total * budget.token_bytes
    if not cached:
        size += 8 * total * session.adapter.vocab
    return int(min(budget.rows(size), budget.tokens, max(FEWEST_DRAFTS, budget.unsaved_tokens / steps)))
