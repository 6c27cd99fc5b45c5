"""Batches of pairs that run under watchers, and whose scores can be differentiated.

A base and its donor are alike up to their first difference. That part runs once, and no watcher sees it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.errors import InputError, brief
from mechplan.core.faults import DROP_UNALIGNED, each_row
from mechplan.core.metrics import Answers, Column, Metric
from mechplan.core.sites import FINAL, LOGITS, Site, Source, final, logits
from mechplan.core.tokens import Example, Tokens
from mechplan.engine.executors.prefixed import Prefixed, can_reuse
from mechplan.engine.gradients.scoring import Finals, Line, Scorer, lines_of
from mechplan.engine.models.wiring import Spot, Watchers, Wiring
from mechplan.engine.session import Session

if TYPE_CHECKING:
    from mechplan.engine.run import Run

Found = tuple[Sequence[int], Float[np.ndarray, "pair ..."]]  # some pairs' numbers, and their figures
NEIGHBOURS = 16  # pairs change places only among these, or within a batch, so that saved pieces fill in turn


def check_metric(metric: Metric) -> None:
    if not isinstance(metric, Metric):
        raise InputError(f"Found {brief(metric)} as the metric. Give a Metric, such as logit_diff().")
    for read in metric.reads:
        if not isinstance(read, Answers | Column | Source) and getattr(read, "hook", None) != LOGITS:
            raise InputError(
                f'Edges and gradients need a metric of the logits, and "{metric.name}" reads {brief(read)}. '
                "Use one such as logit_diff(), log_prob() or kl(), or patch exactly with patch_paths."
            )


def check_pairs(base: Run, donor: Run, metric: Metric) -> None:
    """Refuse, before any long work, what a batch can't run."""
    check_metric(metric)
    check_equal_lengths(base, donor)
    base.check(final(), *metric.reads)


def check_equal_lengths(base: Run, donor: Run, why: str = "edges and gradients compare them", fix: str = "") -> None:
    def check(pair: tuple[Example, Example]) -> None:
        ours, theirs = pair
        if len(ours.tokens) != len(theirs.tokens):
            raise InputError(
                f"{ours.where}: the base has {len(ours.tokens)} tokens and the donor {len(theirs.tokens)}, and "
                f"{why} position by position. Use words of equal length{fix}."
            )

    each_row(check, zip(base.examples, donor.examples, strict=True), DROP_UNALIGNED)


def in_batches(
    base: Run, donor: Run | None, metric: Metric, work: Callable[[Batch], Float[Tensor, "pair ..."]]
) -> Iterator[Found]:
    """`work` on as many pairs at a time as fit in memory. With no donor, no start is shared, and every token runs.

    Between batches, the model is as the caller left it.
    """
    session = base.session
    session.refresh()
    wiring = Wiring(session)
    reuse = can_reuse(base)
    partners = enumerate(zip(base.examples, (base if donor is None else donor).examples, strict=True))
    lines = [lines_of(pair, *both, metric, reuse and donor is not None) for pair, both in partners]

    def run(pairs: Sequence[int]) -> Tensor:
        return work(Batch(wiring, base, metric, [line for pair in pairs for line in lines[pair]], reuse))

    # Whole passes take one pair each, and so have no padding to go wrong.
    for batch in _batches(session, metric, lines) if reuse else [[pair] for pair in range(len(base))]:
        for pairs, figures in fitted(session, run, batch):
            check_finite(base, pairs, figures)
            yield pairs, figures


def fitted(session: Session, work: Callable[[Sequence[int]], Tensor], pairs: Sequence[int]) -> list[Found]:
    """`work` on these pairs, or on halves of them where memory runs out."""
    found: list[Found] = []
    with torch.inference_mode(False), session.adapter.evaluating():
        session.budget.halving(lambda some: found.append((some, work(some).detach().cpu().numpy())), pairs)
    return found


class Batch:
    """Activations here have the axes (line, position from the line's start, ...), padded on the right."""

    def __init__(self, wiring: Wiring, base: Run, metric: Metric, lines: Sequence[Line], reuse: bool):
        self.wiring = wiring
        self.lines = lines
        self.examples = [base.examples[line.pair] for line in lines]
        self.scores = Scorer(base, metric, lines)
        self._prefixes = Prefixed(base.session, [line.base[: line.start] for line in lines]) if reuse else None

    def run(self, watchers: Watchers, donor: bool = False) -> Finals:
        tokens = [(line.donor if donor else line.base)[line.start :] for line in self.lines]
        with self.wiring.watching(watchers):
            return self._whole(tokens) if self._prefixes is None else self._prefixes.run(tokens)

    def record(self, spots: Iterable[Spot], donor: bool = False) -> tuple[dict[Spot, Tensor], Finals]:
        seen: dict[Spot, Tensor] = {}
        return seen, self.run({spot: partial(seen.__setitem__, spot) for spot in spots}, donor)

    def _whole(self, tokens: Sequence[Tokens]) -> Finals:
        seen: list[Tensor] = []
        padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in tokens], batch_first=True)
        with self.wiring.adapter.hooked([(FINAL, lambda state, hook: seen.append(state))]):
            self.wiring.adapter.logits(padded)
        return seen[0]

    def by_pair(self, values: Float[Tensor, "line ..."]) -> Float[Tensor, "pair ..."]:
        numbers: dict[int, int] = {}
        owners = [numbers.setdefault(line.pair, len(numbers)) for line in self.lines]
        totals = values.new_zeros(len(numbers), *values.shape[1:])
        return totals.index_add_(0, torch.tensor(owners, device=values.device), values)


def check_finite(base: Run, pairs: Sequence[int], figures: Float[np.ndarray, "pair ..."]) -> None:
    for pair, own in zip(pairs, figures, strict=True):
        if not np.isfinite(own).all():
            dtype = base.session.adapter.describe()["dtype"]
            raise InputError(
                f"{base.examples[pair].where}: a score or a gradient is not finite, in {dtype}. "
                'Check the metric, or load the model with dtype="float32".'
            )


def _batches(session: Session, metric: Metric, lines: Sequence[Sequence[Line]]) -> Iterator[list[int]]:
    """Pairs of about one width. Each batch is sized in its turn, since running out of memory cuts the budget."""
    first = 0
    while first < len(lines):
        stop = first + NEIGHBOURS
        while stop < len(lines) and _room(session, metric, more := lines[first : stop + NEIGHBOURS]) >= len(more):
            stop += NEIGHBOURS
        waiting = sorted(range(len(lines))[first:stop], key=lambda pair: _width(lines[pair]))
        while waiting:
            count = _room(session, metric, lines[first:stop])
            yield waiting[:count]
            del waiting[:count]
        first = stop


def _width(lines: Iterable[Line]) -> int:
    return max(len(line.base) - line.start for line in lines)


def _room(session: Session, metric: Metric, lines: Sequence[Sequence[Line]]) -> int:
    """How many such pairs a batch holds. A backward pass keeps every layer's activations."""
    adapter = session.adapter
    budget = session.budget
    width = max(map(_width, lines))
    total = max(len(line.base) for own in lines for line in own)
    each_layer = budget.row_bytes(width, total, keep=False) + 4 * width * adapter.cfg.d_model * (adapter.heads + 8)
    scores = 4 * adapter.layers**2 * (adapter.heads + 1) * (adapter.heads + 2 * adapter.kv_heads + 1)
    unembedded = 4 * adapter.vocab * _unembedded(metric, lines)
    size = adapter.layers * each_layer + total * budget.token_bytes + 3 * scores + 4 * unembedded
    rows = min(budget.rows(size), budget.tokens // width)
    return max(1, rows // max(map(len, lines)))


def _unembedded(metric: Metric, lines: Sequence[Sequence[Line]]) -> int:
    """At most how many of a line's positions need every token's logit."""
    if any(isinstance(read, Site) and read != logits() for read in metric.reads):
        return max(map(_width, lines))
    return 1 + max(len(line.lead) for own in lines for line in own)
