"""Batches of pairs that run under watchers, and whose scores can be differentiated.

A base and its donor are alike up to their first difference. That part runs once, and no watcher sees it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.errors import InputError, brief
from mechplan.core.metrics import Answers, Column, Metric, Readable
from mechplan.core.sites import FINAL, LOGITS, Site, Source, final
from mechplan.core.tokens import Example, Tokens, common_prefix
from mechplan.engine.executors.prefixed import Prefixed, can_reuse
from mechplan.engine.models.wiring import Spot, Watchers, Wiring
from mechplan.engine.session import Session

if TYPE_CHECKING:
    from mechplan.engine.run import Run

Finals = list[Float[Tensor, "pos width"]]  # for each line, the states that its logits are made from


class Line(NamedTuple):
    """A pair's prompts, each followed by `lead`: all but the last token of an answer."""

    pair: int
    lead: Tokens
    base: Tokens
    donor: Tokens
    start: int  # the first position that runs
    scored: int  # the first position whose logits are read


def check_pairs(base: Run, donor: Run, metric: Metric) -> None:
    """Refuse, before any long work, what a batch can't run."""
    if not isinstance(metric, Metric):
        raise InputError(f"Found {brief(metric)} as the metric. Give a Metric, such as logit_diff().")
    for read in metric.reads:
        if not isinstance(read, Answers | Column | Source) and getattr(read, "hook", None) != LOGITS:
            raise InputError(
                f'Edges and gradients need a metric of the logits, and "{metric.name}" reads {brief(read)}. '
                "Use one such as logit_diff(), log_prob() or kl(), or patch exactly with patch_paths."
            )
    for ours, theirs in zip(base.examples, donor.examples, strict=True):
        if len(ours.tokens) != len(theirs.tokens):
            raise InputError(
                f"{ours.where}: the base has {len(ours.tokens)} tokens and the donor {len(theirs.tokens)}, and "
                "edges and gradients compare them position by position. Use words of equal length."
            )
    base.check(final(), *metric.reads)


def in_batches(
    base: Run, donor: Run, metric: Metric, work: Callable[[Batch], Float[Tensor, "pair ..."]]
) -> Float[np.ndarray, "pair ..."]:
    """`work` on as many pairs at a time as fit in memory."""
    session = base.session
    found: dict[int, np.ndarray] = {}
    session.refresh()
    wiring, reuse = Wiring(session), can_reuse(base)
    lines = [_lines(pair, base.examples[pair], donor.examples[pair], metric, reuse) for pair in range(len(base))]

    def run(pairs: Sequence[int]) -> None:
        batch = Batch(wiring, base, metric, [line for pair in pairs for line in lines[pair]], reuse)
        found.update(zip(pairs, work(batch).detach().cpu().numpy(), strict=True))

    order, count = sorted(range(len(base)), key=lambda pair: _width(lines[pair])), _room(session, lines, reuse)
    with torch.inference_mode(False), session.adapter.evaluating():
        for first in range(0, len(order), count):
            session.budget.halving(run, order[first : first + count])
    for pair, example in enumerate(base.examples):
        if not np.isfinite(found[pair]).all():
            dtype = session.adapter.describe()["dtype"]
            raise InputError(
                f"{example.where}: a score or a gradient is not finite, in {dtype}. "
                'Check the metric, or load the model with dtype="float32".'
            )
    return np.stack([found[pair] for pair in range(len(base))])


class Batch:
    """Activations here have the axes (line, position from the line's start, ...), padded on the right."""

    def __init__(self, wiring: Wiring, base: Run, metric: Metric, lines: Sequence[Line], reuse: bool):
        self.wiring, self.session, self.base, self.metric, self.lines = wiring, base.session, base, metric, lines
        self.pairs = list(dict.fromkeys(line.pair for line in lines))
        self._prefixes = Prefixed(self.session, [line.base[: line.start] for line in lines]) if reuse else None
        fixed = [read for read in metric.reads if isinstance(read, Column | Source)]
        own = base.subset(self.pairs), metric.subset(self.pairs)
        values = own[0].stream(*(x for x in own[1].reads if isinstance(x, Column | Source))) if fixed else ()
        self._fixed = dict(zip(self.pairs, values, strict=False))

    def run(self, watchers: Watchers, donor: bool = False) -> Finals:
        tokens = [(line.donor if donor else line.base)[line.start :] for line in self.lines]
        with self.wiring.watching(watchers):
            return self._whole(tokens) if self._prefixes is None else self._after(self._prefixes, tokens)

    def record(self, spots: Iterable[Spot], donor: bool = False) -> tuple[dict[Spot, Tensor], Finals]:
        seen: dict[Spot, Tensor] = {}
        return seen, self.run({spot: partial(seen.__setitem__, spot) for spot in spots}, donor)

    def _whole(self, tokens: Sequence[Tokens]) -> Finals:
        seen: list[Tensor] = []
        padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in tokens], batch_first=True)
        with self.session.adapter.hooked([(FINAL, lambda state, hook: seen.append(state))]):
            self.session.adapter.logits(padded)
        return [seen[0][number, line.scored : len(line.base)] for number, line in enumerate(self.lines)]

    def _after(self, prefixes: Prefixed, tokens: Sequence[Tokens]) -> Finals:
        states = prefixes.run(tokens)
        return [states[n, line.scored - line.start : len(line.base) - line.start] for n, line in enumerate(self.lines)]

    def by_pair(self, values: Float[Tensor, "line ..."]) -> Float[Tensor, "pair ..."]:
        owners = torch.tensor([self.pairs.index(line.pair) for line in self.lines], device=values.device)
        return values.new_zeros(len(self.pairs), *values.shape[1:]).index_add_(0, owners, values)

    def scores(self, finals: Finals) -> Float[Tensor, "pair"]:
        states: dict[int, dict[Tokens, Tensor]] = {pair: {} for pair in self.pairs}
        for line, state in zip(self.lines, finals, strict=True):
            states[line.pair][line.lead] = state
        return torch.stack([self._score(pair, states[pair]) for pair in self.pairs])

    def _score(self, pair: int, states: dict[Tokens, Tensor]) -> Tensor:
        example, fixed = self.base.examples[pair], iter(self._fixed.get(pair, ()))
        values = [
            next(fixed) if isinstance(read, Column | Source) else self._read(example, read, states)
            for read in self.metric.reads
        ]
        found = self.metric.fn(*values)
        if not isinstance(found, Tensor) or found.numel() != 1 or torch.is_grad_enabled() > found.requires_grad:
            raise InputError(
                f'{example.where}: the metric "{self.metric.name}" returned {brief(found)}. Edges and gradients need '
                "a tensor of one number that can be differentiated: compute it with torch, without .item()."
            )
        return found.reshape(()).float().cpu()

    def _read(self, example: Example, read: Readable, states: dict[Tokens, Tensor]) -> Tensor:
        unembed = self.session.adapter.unembed
        if isinstance(read, Site):
            lead, state = next(iter(states.items()))
            return unembed(state[[p - len(example.tokens) - len(lead) for p in example.positions(read.pos)]], None)
        options = _options(example, [read])
        leads = dict.fromkeys(option[:-1] for option in options)
        if isinstance(read, Answers) and read.relative and len(leads) == 1:
            return unembed(states[options[0][:-1]][-1:], [option[-1] for option in options])[0].cpu()
        logs = {lead: unembed(states[lead][-1 - len(lead) :], None).log_softmax(-1) for lead in leads}
        return torch.stack(
            [logs[option[:-1]][list(range(len(option))), list(option)].sum() for option in options]
        ).cpu()


def _options(example: Example, reads: Iterable[Readable]) -> list[Tokens]:
    names = [name for read in reads if isinstance(read, Answers) for name in read.columns]
    return [option for name in names for option in example.answers(name)]


def _lines(pair: int, base: Example, donor: Example, metric: Metric, reuse: bool) -> list[Line]:
    scored = min([len(base.tokens) - 1, *(base.positions(x.pos)[0] for x in metric.reads if isinstance(x, Site))])
    start = min(scored, common_prefix(base.tokens, donor.tokens)) * reuse
    leads = dict.fromkeys(option[:-1] for option in _options(base, metric.reads)) or [()]
    return [Line(pair, lead, base.tokens + lead, donor.tokens + lead, start, scored) for lead in leads]


def _width(lines: Iterable[Line]) -> int:
    return max(len(line.base) - line.start for line in lines)


def _room(session: Session, lines: Sequence[Sequence[Line]], reuse: bool) -> int:
    """How many pairs a batch holds. A backward pass keeps every layer's activations."""
    adapter, budget = session.adapter, session.budget
    if not reuse:  # whole passes have no padding to go wrong
        return 1
    width, total = max(map(_width, lines)), max(len(line.base) for own in lines for line in own)
    each_layer = budget.row_bytes(width, total, keep=False) + 4 * width * adapter.cfg.d_model * (adapter.heads + 8)
    rows = min(budget.rows(adapter.layers * each_layer + total * session.state_bytes), budget.tokens // width)
    return max(1, rows // max(map(len, lines)))
