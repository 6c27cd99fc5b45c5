"""The executor that reuses computation: it runs a chunk's plan, and hands each cell over once its passes are done."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mechplan.engine.executors.blocks import Advance, Block, Cells
from mechplan.engine.executors.caches import Cache, Past
from mechplan.engine.executors.forward import final_states, forward, visiting
from mechplan.engine.executors.harvest import harvest
from mechplan.engine.executors.sampling import Draft, extend_all, written
from mechplan.engine.executors.torch_hooks import watching_torch_hooks
from mechplan.engine.executors.visits import Shelves, Visits
from mechplan.engine.planning.budget import release_freed
from mechplan.engine.planning.chunks import Chunk
from mechplan.engine.planning.narrowing import narrow
from mechplan.engine.planning.plan import Plan, make_plan
from mechplan.engine.planning.slots import Finder, Rows
from mechplan.engine.session import Session


def blocks(session: Session, chunk: Chunk, advance: Advance) -> Iterator[Block]:
    """Between blocks, the model is as the caller left it."""
    plan = make_plan(narrow(chunk, session.survey), session.survey, session.budget)
    runner = Runner(session, plan)
    sampled = len(plan.needs.continued) > 0
    shares = _shares(plan, session.adapter.layers) * (0.2 if sampled else 1)
    ready = np.max([np.zeros(len(chunk)), *(plan.last_passes(x.slots) for x in plan.needs.found if x)], axis=0)
    for number, rows in enumerate(plan.passes):
        runner.run(rows)
        advance(shares[number])
        if not sampled:
            yield from harvest(session, chunk, runner.shelves, np.flatnonzero(ready == number), {})
    if sampled:
        for cells, texts in written(session, chunk, runner.write, True, lambda share: advance(0.8 * share)):
            yield from harvest(session, chunk, runner.shelves, cells, texts)
    elif not plan.passes:
        yield from harvest(session, chunk, runner.shelves, np.arange(len(chunk)), {})


def _shares(plan: Plan, layers: int) -> Float[np.ndarray, "pass"]:
    work = np.array([(rows.widths * (layers - rows.layer)).sum() for rows in plan.passes], dtype=float)
    return work / max(1, work.sum())


class Runner:
    """Runs a plan's passes, and holds what they keep."""

    def __init__(self, session: Session, plan: Plan):
        self.session = session
        self.plan = plan
        self.cache = Cache(plan.layout)
        self.shelves = Shelves(plan)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self.session.adapter.evaluating(), watching_torch_hooks(self.session.adapter):
            yield

    def _visits(self, rows: Rows, past: Past) -> Visits:
        return Visits(self.shelves, rows, past.pads, self.session.survey.heads)

    def run(self, rows: Rows) -> None:
        """One pass, or for a lone long row, one for each piece of it."""
        width = int(rows.widths.max())
        piece = self.session.budget.piece(int(rows.stop[0])) if len(rows) == 1 and rows.divisible[0] else width
        past = self.cache.before(rows, keep=piece < width)
        finder = Finder(rows)
        last_layer = self._last_layer(finder)
        with self._running():
            for offset in range(0, width, piece):
                starts = rows.start + offset
                self._forward(replace(rows, start=starts, stop=np.minimum(rows.stop, starts + piece)), past, last_layer)
                if piece < width:
                    release_freed()
            self.cache.save_states(finder, past)

    def _last_layer(self, finder: Finder) -> int:
        layout = self.plan.layout
        if finder.spots(layout.attended) is not None or finder.spots(layout.ends) is not None:
            return self.plan.top
        shelves = sorted(layout.shelves, key=lambda shelf: -shelf.point.layer)
        return next(x.point.layer for x in shelves if finder.spots(layout.shelves[x], x.units) is not None)

    def _forward(self, rows: Rows, past: Past, last_layer: int) -> None:
        visits = self._visits(rows, past)
        past.will_save(visits.finder)
        sequences = self.plan.tokens
        tokens = sequences.values[sequences.starts[rows.twin, None] + rows.positions(int(rows.widths.max()))]
        forward(self.session, tokens, visits, past, last_layer)

    def write(self, drafts: list[Draft]) -> None:
        """Sample token by token. Samples share a row for as long as their text is the same, and leave when finished."""
        live = _sharing_rows(drafts, self.plan.needs.continued)
        past = None
        with self._running():
            states = self._first_states(_cells(live), drafts[0].read)
            while True:
                self._extend(live, states)
                parents, live = _forks(live)
                if not live:
                    return
                rows = self.plan.needs.continued[_cells(live)]
                if past is None:
                    past = self.cache.after(rows, keep=True)
                elif parents != list(range(len(states))):
                    past.select(np.array(parents))
                states = self._next_states(live, rows, past)

    def _first_states(self, cells: Cells, read: int) -> Float[Tensor, "row width"]:
        found = self.plan.needs.found[read]
        assert found is not None
        return self.shelves.at(found.shelf, self.plan.layout.pick(found.shelf, found.slots.values[cells]))

    def _extend(self, live: Sequence[Sequence[Draft]], states: Float[Tensor, "row width"]) -> None:
        extend_all(self.session, live, lambda some: self.session.unembed(states[some]))

    def _next_states(self, live: Sequence[Sequence[Draft]], rows: Rows, past: Past) -> Float[Tensor, "row width"]:
        stops = rows.stop + len(live[0][0].tokens)
        step = Rows.whole(rows.number, rows.twin, stops - 1, stops)
        tokens = np.array([group[0].tokens[-1:] for group in live])
        with visiting(self.session.adapter, self._visits(step, past)):
            states = final_states(self.session, tokens, step.widths, past)
        assert states is not None
        return states[:, 0]


def _cells(live: Sequence[Sequence[Draft]]) -> Cells:
    return np.array([group[0].cell for group in live])


def _sharing_rows(drafts: Sequence[Draft], continued: Rows) -> list[list[Draft]]:
    groups = defaultdict(list)
    for draft in drafts:
        groups[continued.number[draft.cell]].append(draft)
    return list(groups.values())


def _forks(live: Sequence[Sequence[Draft]]) -> tuple[list[int], list[list[Draft]]]:
    """The drafts that go on, in groups with one text, and the row that each group comes from."""
    groups = defaultdict(list)
    for row, drafts in enumerate(live):
        for draft in drafts:
            if draft.goes_on:
                groups[row, draft.tokens[-1]].append(draft)
    return [row for row, _ in groups], list(groups.values())
