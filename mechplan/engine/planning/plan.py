"""A chunk's plan, made without running the model: its passes in order, and what they keep and write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Int

from mechplan.engine.models.survey import Survey
from mechplan.engine.planning.budget import Budget
from mechplan.engine.planning.narrowing import Needs
from mechplan.engine.planning.ragged import Numbers, Ragged, distinct, joined, largest
from mechplan.engine.planning.slots import ROW, Rows, Shelf, Slots, slots_between
from mechplan.engine.planning.trunks import Trunks, share
from mechplan.engine.planning.writes import Call, Write, writes

WAVE = 4  # times the unsaved tokens: a row runs about half of the layers, and the first stage is half of the rows


@dataclass(frozen=True, eq=False)
class Layout:
    """What is kept, in order: units on each shelf, and the slots whose keys and values, or recurrent states, are."""

    trunks: Trunks
    shelves: Mapping[Shelf, Numbers]
    attended: Slots
    ends: Slots

    def pick(self, shelf: Shelf, units: Numbers) -> Numbers:
        """Where these units lie on their shelf."""
        return np.searchsorted(self.shelves[shelf], _held(self.trunks, shelf, units))


@dataclass(frozen=True, eq=False)
class Plan:
    needs: Needs
    layout: Layout
    writes: Sequence[Write | Call]
    passes: Sequence[Rows]
    tokens: Ragged  # by twin
    top: int  # a row that others go on from has to run as far up as any of them

    def last_passes(self, slots: Ragged) -> Int[np.ndarray, "row"]:
        """The pass after which each row's slots are all computed."""
        numbers, passes = self._finishing
        rows = self.layout.trunks.held(slots.values) // ROW
        return largest(slots.rows, passes[np.searchsorted(numbers, rows, "right") - 1], len(slots.counts))

    @cached_property
    def _finishing(self) -> tuple[Numbers, Numbers]:
        numbers = joined([rows.number for rows in self.passes])
        passes = np.arange(len(self.passes)).repeat([len(rows) for rows in self.passes])
        order = np.argsort(numbers, kind="stable")
        return numbers[order], passes[order]


def make_plan(needs: Needs, survey: Survey, budget: Budget) -> Plan:
    layout = _layout(needs, survey, budget)
    trunks = layout.trunks
    passes = [*budget.pack(trunks.rows, trunks.depths), *budget.pack(needs.edited, _stages(needs, budget))]
    top = max((shelf.point.layer for shelf in layout.shelves), default=survey.layers - 1)
    return Plan(needs, layout, writes(needs.hits, layout.pick), passes, _tokens(needs, trunks), top)


def _stages(needs: Needs, budget: Budget) -> Int[np.ndarray, "row"]:
    """Rows run after their sources. Runs with several stages go a few at a time, so that some finish and are saved."""
    deepest = needs.depths.max(initial=0)
    if deepest < 2:
        return needs.depths
    work = np.bincount(needs.readers, needs.edited.widths)
    waves = (work.cumsum() - work) // (WAVE * budget.unsaved_tokens)
    return waves.astype(int)[needs.readers] * deepest + needs.depths


def _layout(needs: Needs, survey: Survey, budget: Budget) -> Layout:
    edited, continued = needs.edited, needs.continued
    count = len(needs.sequences)
    # A row that is continued has keys and values of its own only from its first layer up.
    inherited = np.where(continued.layer > 0, continued.stop, continued.start)
    prefixes = largest(joined([edited.twin, continued.twin]), joined([edited.start, inherited]), count)
    units = {shelf: distinct(joined(parts)) for shelf, parts in needs.units.items()}
    trunks = share(needs.sequences, np.maximum(prefixes, _lengths_read(units, count)), budget.smallest_saving)
    prefixes = np.maximum(prefixes, largest(trunks.rows.twin, trunks.rows.start, count))
    ends = joined([])
    if survey.recurrent:
        starting = Rows.joined([trunks.rows, edited])
        ends = distinct(trunks.held(joined([last_before(starting), last_of(continued)])))
        trunks = trunks.cut_after(ends)
        prefixes = np.maximum(prefixes, largest(trunks.rows.twin, trunks.rows.start, count))
    attended = [
        trunks.held(slots_between(np.arange(count), np.zeros(count, dtype=int), prefixes)),
        slots_between(continued.number, continued.start, continued.stop),
    ]
    shelves = {shelf: distinct(_held(trunks, shelf, own)) for shelf, own in units.items()}
    return Layout(trunks, shelves, distinct(joined(attended)), ends)


def last_before(rows: Rows) -> Slots:
    """The twin's slot just before each row that has a prefix."""
    return (rows.twin * ROW + rows.start - 1)[rows.start > 0]


def last_of(rows: Rows) -> Slots:
    """The last slot of each row that has any: its own, or else its twin's."""
    return (np.where(rows.start < rows.stop, rows.number, rows.twin) * ROW + rows.stop - 1)[rows.stop > 0]


def _lengths_read(units: Mapping[Shelf, Numbers], count: int) -> Int[np.ndarray, "twin"]:
    slots = joined([own[own < count * ROW * shelf.units] // shelf.units for shelf, own in units.items()])
    return largest(slots // ROW, slots % ROW + 1, count)


def _held(trunks: Trunks, shelf: Shelf, units: Numbers) -> Numbers:
    if not shelf.by_head:
        return trunks.held(units)
    slots, heads = np.divmod(units, shelf.units)
    return trunks.held(slots) * shelf.units + heads


def _tokens(needs: Needs, trunks: Trunks) -> Ragged:
    used = distinct(joined([needs.edited.twin, trunks.rows.twin]))
    tokens = Ragged.of([needs.sequences[twin] for twin in used.tolist()])
    return Ragged(tokens.values, largest(used, tokens.counts, len(needs.sequences)))
