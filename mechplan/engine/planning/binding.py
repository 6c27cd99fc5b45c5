"""Runs and reads made into a request: spans resolved and shapes checked, before any forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mechplan.core.edits import Edit
from mechplan.core.errors import InputError, brief
from mechplan.core.gaussian import Gaussian
from mechplan.core.metrics import Answers, Column, Readable, Sampling
from mechplan.core.sites import Site, Source, logits
from mechplan.core.tokens import Example
from mechplan.core.units import units_of
from mechplan.engine.models.points import Point
from mechplan.engine.models.readouts import Readout, as_seen, axes_of, readout
from mechplan.engine.planning import constants
from mechplan.engine.planning.checks import check_feed, check_source
from mechplan.engine.planning.jobs import (
    NEVER,
    ByExample,
    Change,
    Constant,
    Corner,
    Generation,
    Input,
    Job,
    Lines,
    Mask,
    Read,
    Request,
    Wanted,
    read_of,
)
from mechplan.engine.planning.lines import Resolver
from mechplan.engine.planning.on_units import on_slices
from mechplan.engine.planning.ragged import Ragged, ranges
from mechplan.engine.readings import look_at_answers

if TYPE_CHECKING:
    from mechplan.engine.run import Run

_Source = Read | constants.Given | Gaussian


@dataclass(frozen=True)
class Placed:
    """An edit, and the examples on which its spans are resolved. After a branch, those are the earlier ones."""

    edit: Edit
    examples: tuple[Example, ...]


class _Bound(NamedTuple):
    changes: list[Change]
    absent: Mask


def bind(runs: Sequence[Run], reads: Sequence[Readable]) -> Request:
    """The runs have as many examples each. Whatever is wrong with the input is raised here."""
    if wrong := [read for read in reads if not isinstance(read, Readable)]:
        raise InputError(f"A run can read sites, answers, columns and samples: found {brief(wrong[0])}.")
    runs[0].session.refresh()
    binder = _Binder(runs[0])
    jobs = [binder.job(run) for run in runs]
    wanted = [[binder.wanted(run, read) for read in reads] for run in runs]
    absent = np.stack([job.absent for job in jobs])
    for lacking, own in zip(absent, wanted, strict=True):
        for read in filter(None, map(read_of, own)):
            lacking |= read.absent
    look_at_answers(runs[0], reads)
    return Request(jobs, wanted, list(binder.jobs.values()), list(binder.resolver.twins), absent)


class _Binder:
    """Binds each run once, and each edit once, however many runs share it."""

    def __init__(self, first: Run):
        self.session = first.session
        self.resolver = Resolver(first.session)
        self.causal = first.session.is_causal()
        self.jobs: dict[Run, Job] = {}
        self._edits: dict[tuple[Edit, int, int], _Bound] = {}
        self._constants: dict[tuple[int, int, int], constants.Given] = {}
        self._readouts: dict[Any, Readout | None] = {}
        self._checked: set[tuple[Lines, Column | Sampling]] = set()

    def wanted(self, run: Run, what: Readable) -> Wanted:
        job = self.job(run)
        if isinstance(what, Site):
            return self._read(job, what, len(run))
        if isinstance(what, Source):
            return self._source(run, what)
        if isinstance(what, Answers):
            lines, positions, line_of, terms = self.resolver.scoring(job.prompts, what)
            point = self.session.point(logits())
            return Read(job, point, None, positions, lines, line_of, job.prompts.lengths, job.absent, terms)
        self._check_examples(job.prompts, what)
        return what if isinstance(what, Column) else Generation(self._read(job, logits(), len(run)), what)

    def _check_examples(self, prompts: Lines, what: Column | Sampling) -> None:
        if (prompts, what) in self._checked:
            return
        self._checked.add((prompts, what))
        for example in prompts.examples:
            if isinstance(what, Column):
                example.column(what.name)
            else:
                self.session.check_length(example, what.max_tokens - 1)

    def _source(self, run: Run, source: Source) -> Read:
        check_source(source.run, run)
        return self._read(self.job(source.run), source.site, len(run))

    def _read(self, job: Job, site: Site, count: int) -> Read:
        """A site of a job, for `count` examples. A job with one example serves all."""
        point = self.session.point(site)
        positions = self.resolver.positions(job.prompts, site.pos)
        partners = np.arange(count) % len(job.absent)
        if count != len(job.absent):
            positions = positions.take(partners)
        line_of = positions.rows if count == len(job.absent) else np.zeros_like(positions.rows)
        absent = job.absent[partners] | (positions.counts == 0)
        keys = job.prompts.lengths[partners]
        return Read(job, point, site.heads, positions, job.prompts, line_of, keys, absent, None, self._readout(site))

    def _readout(self, site: Site) -> Readout | None:
        """A dictionary is tried once, however many of its features are named."""
        units = units_of(site)
        if units is None:
            return None
        key = site.hook, site.heads, replace(units, which=None)
        known = self._readouts.get(key)
        if known is None or max(units.which or [0]) >= known.width:
            known = self._readouts[key] = readout(self.session, site)
        return known and replace(known, which=units.which)

    def job(self, run: Run) -> Job:
        if run not in self.jobs:
            self.jobs[run] = self._job(run)
        return self.jobs[run]

    def _job(self, run: Run) -> Job:
        changes: list[Change] = []
        absent = np.zeros(len(run), dtype=bool)
        for placed in run.placed:
            key = placed.edit, id(placed.examples), id(run.examples)
            if key not in self._edits:
                self._edits[key] = self._bound(run, placed)
            changes += self._edits[key].changes
            absent |= self._edits[key].absent
        below = max((feed.job.depth for change in changes for feed in change.feeds), default=0)
        depth = below + 1 if changes or run.hooks else 0
        corner = _corner(changes, len(run), bool(run.hooks))
        return Job(self.resolver.prompts(run.examples), tuple(changes), run.hooks, corner, absent, depth)

    def _bound(self, run: Run, placed: Placed) -> _Bound:
        edit = placed.edit
        point = self.session.editable(edit.site)
        prompts = self.resolver.prompts(placed.examples)
        given = [self._input(run, edit, source) for source in edit.sources]
        feeds = [one for one in given if isinstance(one, Read)]
        if edit.site.pos.open and not feeds:
            return self._open(run, edit, point, prompts, given)
        positions = self.resolver.positions(prompts, edit.site.pos)
        absent = np.any([positions.counts == 0, *(feed.absent for feed in feeds)], axis=0)
        for feed in feeds:
            check_feed(edit, as_seen(point, self._readout(edit.site)), prompts, positions, feed, absent)
        counts = np.min([positions.counts, *(feed.positions.counts for feed in feeds)], axis=0) * ~absent
        inputs = [self._fitted(one, edit, point, prompts, counts) for one in given]
        current = self.resolver.prompts(run.examples)
        return _with_positions([self._change(edit, point, prompts, current, _last(positions, counts), inputs)], absent)

    def _open(self, run: Run, edit: Edit, point: Point, prompts: Lines, given: list[_Source]) -> _Bound:
        """An edit that goes on past the prompt, and may begin there."""
        starts = self.resolver.starts(prompts, edit.site.pos)
        absent = starts == NEVER
        counts = np.maximum(prompts.lengths - starts, 0)
        # Past the prompt, a slice is one token.
        inputs = [self._fitted(one, edit, point, prompts, np.maximum(counts, ~absent)) for one in given]
        current = self.resolver.prompts(run.examples)
        within = self._change(edit, point, prompts, current, Ragged(ranges(starts, counts), counts), inputs)
        remaining = self.resolver.shared(prompts, current)  # a branch cuts the rest off
        return _with_positions([within, _stepwise(within, np.maximum(remaining, starts), absent)], absent)

    def _change(
        self, edit: Edit, point: Point, prompts: Lines, current: Lines, positions: Ragged, inputs: list[Input]
    ) -> Change:
        if current is not prompts:
            keep = positions.values < self.resolver.shared(prompts, current)[positions.rows]
            positions = positions.where(keep)
            inputs = [one.where(keep) if isinstance(one, Read) else one for one in inputs]
        feed = inputs[0] if edit.copies and isinstance(inputs[0], Read) else None
        altered = positions
        looks_ahead = point.keyed
        units = self._readout(edit.site)
        if feed is not None and (feed.point, feed.heads, feed.readout) == (point, edit.site.heads, units):
            moved = np.bincount(positions.rows, feed.positions.values != positions.values, len(positions.counts)) > 0
            equal_until = np.where(moved, 0, self._equal_until(current, feed))
            altered = positions.where(positions.values >= equal_until[positions.rows])
            looks_ahead = point.keyed and (bool(moved.any()) or any(change.looks_ahead for change in feed.job.changes))
        first = altered.first(NEVER) if len(altered.values) else None
        edit = on_slices(edit, units, inputs)
        return Change(edit, point, positions, tuple(inputs), prompts.lengths, first, looks_ahead=looks_ahead)

    def _fitted(self, given: _Source, edit: Edit, point: Point, prompts: Lines, counts: ByExample) -> Input:
        """An input for each example's last `counts` positions."""
        if isinstance(given, Read):
            return given if (given.positions.counts == counts).all() else given.where(_is_last(given.positions, counts))
        units = self._readout(edit.site)
        if isinstance(given, Gaussian):
            return constants.drawn(given, edit, as_seen(point, units and replace(units, which=None)), prompts)
        return constants.fitted(given, edit, as_seen(point, units), prompts, counts)

    def _equal_until(self, prompts: Lines, feed: Read) -> ByExample:
        """The position up to which a source has what these prompts have there when unedited."""
        shared = self.resolver.shared(prompts, feed.job.prompts)
        corner = feed.job.corner
        until = np.where(corner.order <= feed.point.order, np.minimum(shared, corner.position), shared)
        return until if self.causal else until * (until >= np.maximum(prompts.lengths, feed.keys))

    def _input(self, run: Run, edit: Edit, given: Any) -> _Source:
        if isinstance(given, type(run)):
            given = Source(given, edit.site)
        if isinstance(given, Source):
            return self._source(run, given)
        if isinstance(given, Gaussian):
            return given
        key = id(given), len(run), axes_of(self.session, edit.site)
        if key not in self._constants:
            self._constants[key] = constants.as_given(given, run, edit.site)
        return self._constants[key]


def _with_positions(changes: list[Change], absent: Mask) -> _Bound:
    return _Bound([change for change in changes if len(change.positions.values)], absent)


def _is_last(positions: Ragged, counts: ByExample) -> Any:
    return positions.offsets >= (positions.counts - counts)[positions.rows]


def _last(positions: Ragged, counts: ByExample) -> Ragged:
    return positions if (positions.counts == counts).all() else positions.where(_is_last(positions, counts))


def _stepwise(change: Change, first: ByExample, absent: Mask) -> Change:
    """The rest of an open span. A value that is given by position ends with the prompt."""
    ended = np.any([absent, *(one.by_position for one in change.inputs if isinstance(one, Constant))], axis=0)
    positions = Ragged(first[~ended], (~ended).astype(int))
    return Change(change.edit, change.point, positions, change.inputs, change.keys, positions.first(NEVER), True)


def _corner(changes: Sequence[Change], count: int, hooked: bool) -> Corner:
    position, order, layer = np.full((3, count), -1 if hooked else NEVER)
    for change in changes:
        if change.first is not None:
            acts = change.first < NEVER
            np.minimum(position, change.first, out=position)
            np.minimum(order, change.point.order, out=order, where=acts)
            np.minimum(layer, change.point.layer, out=layer, where=acts)
    return Corner(position, order, layer)
