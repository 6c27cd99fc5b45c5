"""Choosing tokens. Each sample has its own random numbers, so batch size and device change nothing."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.metrics import Sample, Sampling
from mechplan.engine.planning.graph import Generation
from mechplan.engine.session import Overflow, Session


class Draft:
    """One sample while it is written."""

    def __init__(self, generation: Generation, number: int, ends: frozenset[int]):
        self.generation, self.number, self.ends = generation, number, ends
        self.job, self.sampling, self.example = generation.job, generation.sampling, generation.example
        self.tokens: list[int] = []
        self.finished = False

    def begin(self, scores: Float[Tensor, "vocab"]) -> bool:
        name = int.from_bytes(hashlib.sha256(self.example.id.encode(errors="replace")).digest()[:8])
        self.random = np.random.default_rng([self.sampling.seed, name, self.number])
        self.tokens, self.finished = [], False
        return self.extend(scores.cpu())

    def extend(self, scores: Float[Tensor, "vocab"]) -> bool:
        """Choose the next token. Returns whether the sample goes on."""
        if not scores.max().isfinite():
            raise Overflow(self.job)
        token = choose(scores, self.sampling, self.random)
        self.finished = token in self.ends
        if not self.finished:
            self.tokens.append(token)
            self.finished = bool(self.sampling.stop) and self._stop(self._text()) is not None
        return not self.finished and len(self.tokens) < self.sampling.max_tokens

    def sample(self) -> Sample:
        text = self._text()
        sample = Sample(text[: self._stop(text)])
        sample.tokens, sample.finished = tuple(self.tokens), self.finished
        return sample

    def _text(self) -> str:
        return self.example.encoder.decode_after(self.job.tokens, self.tokens)

    def _stop(self, text: str) -> int | None:
        found = [(text.find(stop), len(stop)) for stop in self.sampling.stop if stop in text]
        return min(found)[0] + self.sampling.keep_stop * min(found)[1] if found else None


def choose(scores: Float[Tensor, "vocab"], sampling: Sampling, random: np.random.Generator) -> int:
    if sampling.temperature == 0:
        return int(scores.argmax())
    weights = _truncated((scores / sampling.temperature).softmax(-1), sampling)
    # Gumbel-max, which rounding almost never flips, unlike a cumulative sum over the vocabulary.
    # Choosing a block and then a token in it takes far fewer random numbers.
    side = math.isqrt(len(weights) - 1) + 1
    blocks = torch.nn.functional.pad(weights, (0, side * side - len(weights))).view(side, side).numpy()
    block = int((blocks.sum(1) / random.exponential(size=side)).argmax())
    return block * side + int((blocks[block] / random.exponential(size=side)).argmax())


def _truncated(weights: Float[Tensor, "vocab"], sampling: Sampling) -> Float[Tensor, "vocab"]:
    if sampling.top_k is not None:
        weights = weights * (weights >= weights.topk(min(sampling.top_k, len(weights))).values[-1])
    if sampling.top_p is not None:
        ordered = weights.sort(descending=True).values
        kept = ordered.cumsum(0) - ordered < sampling.top_p * ordered.sum()
        weights = weights * (weights >= ordered[kept][-1])
    return weights


def drafts(generations: Sequence[Generation], session: Session, exact: bool, cached: bool) -> Iterator[list[Draft]]:
    """Samples to write, in batches that fit. With `exact`, a batch's prompts have one length."""
    groups: dict[object, list[Draft]] = defaultdict(list)
    for generation in sorted(generations, key=lambda one: len(one.job.tokens)):
        job, sampling = generation.job, generation.sampling
        count = sampling.samples if sampling.temperature else 1
        groups[exact * len(job.tokens), job.hooks and id(job.batch)] += [
            Draft(generation, number, session.end_tokens) for number in range(count)
        ]
    for group in groups.values():
        longest = max(len(draft.job.tokens) + draft.sampling.max_tokens for draft in group)
        new = 1 if cached else longest
        size = session.budget.row_bytes(new, longest, keep=False) + 8 * new * session.adapter.vocab
        size += longest * session.state_bytes
        count = min(session.budget.rows(size), session.budget.tokens)
        yield from (group[first : first + count] for first in range(0, len(group), count))


def collect(written: Sequence[Draft]) -> None:
    for draft in written:
        copies = 1 if draft.sampling.temperature else draft.sampling.samples
        draft.generation.samples += [draft.sample()] * copies
