"""The unedited rows. Sequences that start alike share that start: longest first, each goes on from its best match."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mechplan.core.tokens import Tokens, common_prefix
from mechplan.engine.planning.ragged import Numbers, Ragged, distinct, joined
from mechplan.engine.planning.slots import ROW, Rows, Slots

AMPLE_SAVING = 64  # tokens; always worth a pass


class _Trunk(NamedTuple):
    twin: int
    tokens: Tokens
    start: int
    parent: _Trunk | None
    depth: int


@dataclass(frozen=True, eq=False)
class Trunks:
    rows: Rows
    depths: Int[np.ndarray, "row"]  # a row runs after those of less depth
    holders: Ragged  # for each twin and position, the row that computes it

    def held(self, slots: Slots) -> Slots:
        """Slots of twins as those of the rows that compute them. Others stay as they are."""
        rows, positions = np.divmod(slots, ROW)
        twins = rows < len(self.holders.counts)
        rows[twins] = self.holders.values[self.holders.starts[rows[twins]] + positions[twins]]
        return rows * ROW + positions

    def cut_after(self, ends: Slots) -> Trunks:
        """With a row ending at each of these slots, since a recurrent state can't be cut back."""
        stops = distinct(np.concatenate([self.rows.number * ROW + self.rows.stop, ends + 1]))
        numbers, stops = np.divmod(stops[stops < len(self.holders.counts) * ROW], ROW)
        order = np.argsort(self.rows.number)
        starts = self.rows.start[order[np.searchsorted(self.rows.number[order], numbers)]]
        follows = np.diff(numbers, prepend=-1) == 0
        starts[follows] = np.roll(stops, 1)[follows]
        return Trunks(Rows.whole(numbers, numbers, starts, stops), starts, self.holders)


def share(sequences: Sequence[Tokens], lengths: Int[np.ndarray, "twin"], smallest_saving: int) -> Trunks:
    """Rows that compute the first `lengths` tokens of each sequence."""
    branches: dict[tuple[int | None, int, int], _Trunk] = {}
    holders: dict[int, Numbers] = {}
    trunks = []
    for twin in sorted(np.flatnonzero(lengths).tolist(), key=lambda twin: -lengths[twin]):
        tokens = sequences[twin][: lengths[twin]]
        host, shared = _longest_match(branches, tokens)
        if host is None or shared < len(tokens):
            trunks.append(_trunk(twin, tokens, host, shared, smallest_saving))
            branches[host.twin if host else None, shared, tokens[shared]] = trunks[-1]
            host, shared = trunks[-1].parent, trunks[-1].start
        holders[twin] = np.full(len(tokens), twin)
        if host is not None:
            holders[twin][:shared] = holders[host.twin][:shared]
    table = np.array([(one.twin, one.start, len(one.tokens), one.depth) for one in trunks], dtype=int).reshape(-1, 4)
    twins, starts, stops, depths = table.T
    held = Ragged(joined([holders[twin] for twin in sorted(holders)]), lengths)
    return Trunks(Rows.whole(twins, twins, starts, stops), depths, held)


def _longest_match(branches: dict[tuple[int | None, int, int], _Trunk], tokens: Tokens) -> tuple[_Trunk | None, int]:
    host: _Trunk | None = None
    shared = 0
    while shared < len(tokens) and (branch := branches.get((host.twin if host else None, shared, tokens[shared]))):
        host = branch
        shared = common_prefix(branch.tokens, tokens)
    return host, shared


def _trunk(twin: int, tokens: Tokens, host: _Trunk | None, shared: int, smallest_saving: int) -> _Trunk:
    """Going on from a host takes a pass after the host's, which a few tokens don't pay for."""
    while host is not None and host.parent is not None and shared - host.start < smallest_saving:
        shared = min(shared, host.start)
        host = host.parent
    if host is None or shared < min(AMPLE_SAVING, max(smallest_saving, len(tokens) // 4)):
        return _Trunk(twin, tokens, 0, None, 0)
    return _Trunk(twin, tokens, shared, host, host.depth + 1)
