"""How little of each job must be computed.

An edited row equals its unedited twin before its corner: its first changed position and hook point. So it starts
there, and stops at the last position that anything reads. Readers come first, so that a source knows all that is
read from it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from mechplan.core.sites import LOGITS
from mechplan.core.tokens import Tokens
from mechplan.engine.models.points import Point
from mechplan.engine.models.survey import Survey
from mechplan.engine.planning.chunks import Chunk
from mechplan.engine.planning.jobs import NEVER, Change, Generation, Job, Lines, Read, Terms, read_of
from mechplan.engine.planning.ragged import Numbers, Ragged, distinct, joined, largest, owners, ranges
from mechplan.engine.planning.slots import ROW, Rows, Shelf, Slots, slots_between


class Hits(NamedTuple):
    """The slots that a change applies to, in order, and those that its sources supply."""

    change: Change
    prompts: Lines
    stage: int  # how many of its job's changes come before it at its hook point
    slots: Slots
    examples: Int[np.ndarray, "entry"]
    offsets: Int[np.ndarray, "entry"]  # among the example's positions
    feeds: Sequence[Slots]


class Found(NamedTuple):
    """Where the values of one read lie, for each cell of a chunk."""

    shelf: Shelf
    slots: Ragged
    keys: Int[np.ndarray, "cell"]
    terms: Terms | None


@dataclass(frozen=True)
class Needs:
    """All that a chunk has to compute, but for the unedited rows, which follow from it."""

    sequences: Sequence[Tokens]
    continued: Rows  # rows that more tokens will follow; one for each cell, where a chunk samples
    edited: Rows = field(default_factory=lambda: Rows.joined([]))
    depths: Int[np.ndarray, "row"] = field(default_factory=lambda: joined([]))
    readers: Int[np.ndarray, "row"] = field(default_factory=lambda: joined([]))  # the first run that needs each
    units: dict[Shelf, list[Numbers]] = field(default_factory=dict)  # to keep
    keys: dict[Shelf, int] = field(default_factory=dict)  # the most that a pattern there has
    hits: Sequence[Hits] = ()
    found: Sequence[Found | None] = ()  # for each thing that the chunk wants


@dataclass(eq=False)
class _Part:
    """One job on some lines, while its readers say what they want."""

    job: Job
    lines: Lines
    first_row: int
    reader: int  # the first of the chunk's runs that needs it
    wanted: list[Int[np.ndarray, "3 entry"]] = field(default_factory=list)  # lines, stops, and hook points' orders
    more: int = 0  # tokens to sample


class _Corners(NamedTuple):
    rows: Rows  # from their first changed layers
    orders: Int[np.ndarray, "row"]
    depths: Int[np.ndarray, "row"]
    readers: Int[np.ndarray, "row"]


def narrow(chunk: Chunk, survey: Survey) -> Needs:
    return _Narrowing(chunk, survey).needs()


def shelf_of(read: Read, survey: Survey) -> Shelf:
    """Logits are made from the final state, and only once they are handed over."""
    return Shelf(survey.final if read.point.name == LOGITS else read.point, read.heads is not None)


class _Narrowing:
    def __init__(self, chunk: Chunk, survey: Survey):
        self.chunk = chunk
        self.survey = survey
        self.twins = len(chunk.request.sequences)
        self.next_row = self.twins
        self.parts: dict[int, dict[tuple[Job, Lines], _Part]] = defaultdict(dict)  # by depth
        self.units: dict[Shelf, list[Numbers]] = defaultdict(list)
        self.keys: dict[Shelf, int] = defaultdict(int)
        self.hits: list[Hits] = []

    def needs(self) -> Needs:
        found = [self._found(number) for number in range(len(self.chunk.kinds))]
        continued = self._continued()
        corners = []
        for depth in range(max(self.parts, default=0), 0, -1):
            corners += [self._corners(part) for part in self.parts[depth].values() if part.wanted]
        edited = Rows.joined([one.rows for one in corners])
        edited = self._entering(edited, joined([one.orders for one in corners]), continued)
        depths = joined([one.depths for one in corners])
        readers = joined([one.readers for one in corners])
        continued = _with_layers(continued, edited)
        sequences = self.chunk.request.sequences
        return Needs(sequences, continued, edited, depths, readers, self.units, self.keys, self.hits, found)

    def _found(self, number: int) -> Found | None:
        pieces = []
        for run, examples in self.chunk.by_run():
            read = read_of(self.chunk.request.wanted[run][number])
            if read is None:
                return None
            entries = read.positions.entries(examples)
            terms = [column[entries] for column in read.terms or ()]
            located = self._locate(read, entries, run)
            pieces.append((located, read.positions.counts[examples], read.keys[examples], *terms))
        assert read is not None
        slots, counts, keys, *terms = map(np.concatenate, zip(*pieces, strict=True))
        return Found(shelf_of(read, self.survey), Ragged(slots, counts), keys, Terms(*terms) if terms else None)

    def _part(self, job: Job, lines: Lines, reader: int) -> _Part:
        parts = self.parts[job.depth]
        if (job, lines) not in parts:
            parts[job, lines] = _Part(job, lines, self.next_row, reader)
            self.next_row += len(lines.owners)
        part = parts[job, lines]
        part.reader = min(part.reader, reader)
        return part

    def _locate(self, read: Read, entries: Numbers, reader: int) -> Slots:
        """The slots that hold these entries of a read, which will be computed and kept."""
        shelf = shelf_of(read, self.survey)
        lines = read.line_of[entries]
        positions = read.positions.values[entries]
        rows = read.lines.twins[lines]
        if read.job.depth:
            corner = read.job.corner
            examples = read.lines.owners[lines]
            own = (positions >= corner.position[examples]) & (shelf.point.order >= corner.order[examples])
            if own.any():
                part = self._part(read.job, read.lines, reader)
                part.wanted.append(_wanted(lines[own], positions[own] + 1, shelf.point))
                rows = np.where(own, part.first_row + lines, rows)
        slots = rows * ROW + positions
        self.units[shelf].append(shelf.of(slots, read.heads).ravel())
        if shelf.point.keyed:
            self.keys[shelf] = max(self.keys[shelf], int(read.keys.max()))
        return slots

    def _continued(self) -> Rows:
        steps = [wanted.sampling.max_tokens for wanted in self.chunk.kinds if isinstance(wanted, Generation)]
        rows = []
        for run, examples in self.chunk.by_run() if steps else ():
            job = self.chunk.request.jobs[run]
            numbers = twins = job.prompts.twins[examples]
            lengths = job.prompts.lengths[examples]
            edited = job.corner.position[examples] < NEVER
            if edited.any():
                part = self._part(job, job.prompts, run)
                part.wanted.append(_wanted(examples[edited], lengths[edited], self.survey.final))
                part.more = max(steps)
                numbers = np.where(edited, part.first_row + examples, twins)
            rows.append(Rows.whole(numbers, twins, np.minimum(job.corner.position[examples], lengths), lengths))
        return Rows.joined(rows)

    def _corners(self, part: _Part) -> _Corners:
        """The part's rows, and the changes, or parts of changes, that can reach something that is read."""
        wanted, stops, orders = np.concatenate(part.wanted, axis=1)
        lines = distinct(wanted)
        which: Numbers = np.searchsorted(lines, np.asarray(wanted))
        examples = part.lines.owners[lines]
        start, first, layer = (column[examples] for column in part.job.corner)
        last = largest(which, orders, len(lines))
        lowest, highest = int(first.min()), int(last.max())
        changes = [change for change in part.job.changes if lowest <= change.point.order <= highest]
        stop, divisible = _covering(changes, examples, largest(which, stops, len(lines)), part.lines.lengths[lines])
        rows = Rows.whole(part.first_row + lines, part.lines.twins[lines], start, stop)
        rows = replace(rows, layer=layer, divisible=divisible)
        stages: Counter[Point] = Counter()
        for change in changes:
            reaches = (first <= change.point.order) & (change.point.order <= last)
            self._hit(part, change, stages[change.point], rows, examples, np.where(reaches, stop, -part.more))
            stages[change.point] += 1
        runs = start < stop  # the others are changed only in the tokens that will be sampled
        return _Corners(rows[runs], first[runs], np.full(runs.sum(), part.job.depth), np.full(runs.sum(), part.reader))

    def _hit(self, part: _Part, change: Change, stage: int, rows: Rows, examples: Numbers, stop: Numbers) -> None:
        entries = change.positions.entries(examples)
        row = owners(change.positions.counts[examples])
        positions = change.positions.values[entries]
        if change.stepwise:
            counts = np.maximum(stop[row] + part.more - positions, 0)
            entries, row, positions = entries.repeat(counts), row.repeat(counts), ranges(positions, counts)
        else:
            inside = (positions >= rows.start[row]) & (positions < stop[row])
            entries, row, positions = entries[inside], row[inside], positions[inside]
        if len(entries):
            feeds = [self._locate(feed, entries, part.reader) for feed in change.feeds]
            offsets = entries - change.positions.starts[examples[row]]
            slots = rows.number[row] * ROW + positions
            self.hits.append(Hits(change, part.job.prompts, stage, slots, examples[row], offsets, feeds))

    def _entering(self, rows: Rows, orders: Numbers, continued: Rows) -> Rows:
        """Choose the layer at which each row joins its pass, and keep what it takes from its twin there."""
        sampled = np.isin(rows.number, continued.number)
        # A lone variant would need its twin run for it, which saves nothing.
        skips = (np.bincount(rows.twin, minlength=self.twins) + self._twins_read() > 1)[rows.twin]
        if self.survey.recurrent:  # its states would be partly its own and partly its twin's
            skips &= ~sampled
        layers = np.where(skips, rows.layer.clip(0, self.survey.layers - 1), 0)
        known = np.zeros(len(rows), dtype=bool)
        for layer in distinct(layers[layers > 0]).tolist():
            joining = layers == layer
            self._keep_twins(self.survey.entrance(layer), rows[joining])
            # Where the first change comes after the heads, they need not be computed again.
            if (heads := self.survey.heads(layer)) is not None:
                joining &= (orders >= heads.order) & ~sampled
                self._keep_twins(heads, rows[joining])
                known |= joining
        return replace(rows, layer=layers, known_heads=known)

    def _twins_read(self) -> Int[np.ndarray, "twin"]:
        read = np.zeros(self.twins + 1, dtype=int)
        for shelf, units in self.units.items():
            read[np.minimum(joined(units) // (ROW * shelf.units), self.twins)] = 1
        return read[:-1]

    def _keep_twins(self, point: Point, rows: Rows) -> None:
        if len(rows):
            twins = distinct(rows.twin)
            which = np.searchsorted(twins, rows.twin)
            starts = -largest(which, -rows.start, len(twins), -NEVER)
            self.units[Shelf(point)].append(slots_between(twins, starts, largest(which, rows.stop, len(twins))))


def _wanted(lines: Numbers, stops: Numbers, point: Point) -> Int[np.ndarray, "3 entry"]:
    return np.array([lines, stops, np.full(len(lines), point.order)])


def _covering(
    changes: Sequence[Change], examples: Numbers, stop: Numbers, lengths: Numbers
) -> tuple[Numbers, Bool[np.ndarray, "row"]]:
    """Stops that cut no indivisible change short, and whether each row is free of such changes."""
    divisible = np.ones(len(examples), dtype=bool)
    spans = []
    for change in (change for change in changes if not change.divisible):
        end = change.positions.last(0)[examples] + 1
        if change.point.keyed:
            end = np.maximum(end, np.minimum(change.keys[examples], lengths))
        spans.append((change.positions.first(NEVER)[examples], end))
    for _ in spans:  # one may reach into another
        for begin, end in spans:
            divisible &= begin >= stop
            stop = np.where(begin < stop, np.maximum(stop, end), stop)
    return stop, divisible


def _with_layers(continued: Rows, edited: Rows) -> Rows:
    if not len(continued):
        return continued
    layer_of = dict(zip(edited.number.tolist(), edited.layer.tolist(), strict=True))
    return replace(continued, layer=np.array([layer_of.get(number, 0) for number in continued.number.tolist()]))
