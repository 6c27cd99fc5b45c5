"""From what the fast executor's passes have kept, to blocks of values. Only the logits that are wanted are computed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.sites import LOGITS
from mechplan.engine.executors.blocks import Block, Cells, block_of
from mechplan.engine.executors.indices import Indices
from mechplan.engine.executors.sampling import Texts
from mechplan.engine.executors.visits import Shelves
from mechplan.engine.planning.chunks import Chunk
from mechplan.engine.planning.jobs import Generation, Read
from mechplan.engine.planning.narrowing import Found
from mechplan.engine.planning.ragged import Numbers, Ragged, alike, distinct, largest, owners
from mechplan.engine.session import Session

COPIES = 4  # of a value, that checking it and a metric may make
CPU_ROWS = 512  # of logits at a time; more would only fall out of the caches


def harvest(session: Session, chunk: Chunk, shelves: Shelves, cells: Cells, texts: Texts) -> Iterator[Block]:
    if not len(cells):
        return
    found = zip(chunk.kinds, shelves.plan.needs.found, strict=True)
    reads = {number: (kind, one) for number, (kind, one) in enumerate(found) if isinstance(kind, Read) and one}
    answers = {n: _Answers(session, shelves, one, cells) for n, (_, one) in reads.items() if one.terms is not None}
    sites = {number: read for number, read in reads.items() if number not in answers}
    shapes = [np.zeros_like(cells), *(one.places.counts for one in answers.values())]
    for _, one in sites.values():
        shapes += [one.slots.counts[cells], one.keys[cells] * one.shelf.point.keyed]
    for group in alike(*shapes):
        size = sum(_size(kind, one, cells[group[0]]) for kind, one in sites.values())
        count = session.budget.rows(4 * COPIES * max(1, size))
        for some in (group[first : first + count] for first in range(0, len(group), count)):
            values: list[Any] = [None] * len(chunk.kinds)
            for number, kind in enumerate(chunk.kinds):
                if number in sites:
                    values[number] = _slices(session, shelves, *sites[number], cells[some])
                elif number in answers:
                    values[number] = answers[number].of(some)
                elif isinstance(kind, Generation):
                    values[number] = [texts.pop((cell, number)) for cell in cells[some].tolist()]
            yield block_of(session, chunk, cells[some], values)


def _size(read: Read, found: Found, cell: int) -> int:
    return int(found.slots.counts[cell]) * read.size(int(found.keys[cell]))


def _slices(session: Session, shelves: Shelves, read: Read, found: Found, cells: Cells) -> Tensor:
    slots = found.slots.take(cells).values.reshape(len(cells), -1)
    picks = shelves.plan.layout.pick(found.shelf, found.shelf.of(slots, read.heads))
    if read.point.name != LOGITS:
        values = shelves.at(found.shelf, picks)
        return values[..., : found.keys[cells[0]]] if read.point.keyed else values
    states = distinct(picks)  # cells often share a reference run's
    if len(states) == picks.size:
        return session.unembed(shelves.at(found.shelf, picks))
    scores = session.unembed(shelves.at(found.shelf, states))
    return scores[Indices(np.searchsorted(states, picks)).on(scores.device)]


class _Answers:
    """Some cells' scores for their answers, which come down from the device together."""

    def __init__(self, session: Session, shelves: Shelves, found: Found, cells: Cells):
        assert found.terms is not None
        entries = found.slots.entries(cells)
        tokens, answers, normalised = (column[entries] for column in found.terms)
        picks = shelves.plan.layout.pick(found.shelf, found.slots.values[entries])
        scores = torch.zeros(len(entries), dtype=torch.float64)
        for normalise in np.unique(normalised).tolist():
            some = normalised == normalise
            scores[torch.from_numpy(some)] = _scores(session, shelves, found, picks[some], tokens[some], normalise)
        cell = owners(found.slots.counts[cells])
        counts = largest(cell, answers + 1, len(cells))
        self.places = Ragged(np.arange(counts.sum()), counts)
        owner = torch.from_numpy(self.places.starts[cell] + answers)
        self.totals = scores.new_zeros(counts.sum()).index_add(0, owner, scores).float()

    def of(self, some: Numbers) -> Float[Tensor, "cell answer"]:
        return self.totals[torch.from_numpy(self.places.entries(some))].reshape(len(some), -1)


def _scores(
    session: Session, shelves: Shelves, found: Found, picks: Numbers, tokens: Numbers, normalise: bool
) -> Float[Tensor, "term"]:
    """Each state's logit for its token, or its log-probability."""
    order = np.argsort(picks, kind="stable")
    states = distinct(picks)
    rows = np.searchsorted(states, picks[order])
    count = session.budget.rows(4 * COPIES * (session.adapter.vocab if normalise else len(distinct(tokens))))
    if session.adapter.device.type == "cpu":
        count = min(count, CPU_ROWS)
    parts = []
    for first in range(0, len(states), count):
        some = slice(*np.searchsorted(rows, [first, first + count]))
        own = tokens[order[some]]
        wanted = None if normalise else distinct(own)
        logits = session.unembed(shelves.at(found.shelf, states[first : first + count]), wanted)
        index = Indices(rows[some] - first, own if wanted is None else np.searchsorted(wanted, own))
        parts.append((logits.log_softmax(-1) if normalise else logits)[index.on(logits.device)])
    return torch.cat(parts).cpu().double()[torch.from_numpy(order.argsort())]
