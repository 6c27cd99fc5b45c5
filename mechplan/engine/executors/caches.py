"""Keys, values and recurrent states that later passes start from. Each layer has one buffer, and rows pick from it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from mechplan.engine.executors.indices import Indices, upload
from mechplan.engine.planning.plan import Layout, last_before, last_of
from mechplan.engine.planning.slots import ROW, Finder, Rows, Slots, Spots

Heads = Float[Tensor, "row head _pos _width"]  # values may be narrower than keys
Places = Int[np.ndarray, "row column"]


@dataclass(eq=False)
class Cache:
    """A chunk's buffers, by layer. The last slot of the keys and of the values is zero, and serves as padding."""

    layout: Layout
    attention: dict[int, list[Float[Tensor, "slot head width"]]] = field(default_factory=dict)
    recurrent: dict[int, list[Float[Tensor, "end ..."]]] = field(default_factory=dict)

    def before(self, rows: Rows, keep: bool) -> Past:
        """What these rows attend to: their twins, up to their starts."""
        places = self._places(self._columns(rows.start), rows.twin[:, None])
        return Past(self, rows.start, places, places, rows.layer, last_before(rows), keep)

    def after(self, rows: Rows, keep: bool) -> Past:
        """What tokens after these rows attend to. Below its first layer, a row is its twin."""
        positions = self._columns(rows.stop)
        own = np.where(positions >= rows.start[:, None], rows.number[:, None], rows.twin[:, None])
        lower = np.where(rows.layer[:, None] > 0, rows.twin[:, None], own)
        places = self._places(positions, own), self._places(positions, lower)
        return Past(self, rows.stop, *places, rows.layer, last_of(rows), keep)

    def _columns(self, lengths: Int[np.ndarray, "row"]) -> Places:
        """Positions, padded on the left with negative ones."""
        return np.arange(-lengths.max(), 0) + lengths[:, None]

    def _places(self, positions: Places, rows: Int[np.ndarray, "row #column"]) -> Places:
        places = np.full(positions.shape, len(self.layout.attended))
        real = positions >= 0
        places[real] = np.searchsorted(self.layout.attended, self.layout.trunks.held((rows * ROW + positions)[real]))
        return places

    def save_states(self, finder: Finder, past: Past) -> None:
        """Keep the recurrent states of the rows that others go on from."""
        spots = finder.spots(self.layout.ends)
        for layer, states in past.recurrent.items() if spots is not None else ():
            if layer not in self.recurrent:
                self.recurrent[layer] = [x.new_zeros(len(self.layout.ends), *x.shape[1:]) for x in states]
            assert spots is not None
            entry, row = Indices(spots.entry, spots.row).on(states[0].device)
            for buffer, state in zip(self.recurrent[layer], states, strict=True):
                buffer[entry] = state[row]


class Past:
    """What a batch of rows attends to. Prefixes are padded on the left, so that each ends where the new tokens begin.

    Without `keep`, a layer's keys and values exist only while that layer runs.
    """

    def __init__(
        self,
        cache: Cache,
        lengths: Int[np.ndarray, "row"],
        places: Places,
        lower_places: Places,
        layers: Int[np.ndarray, "row"],
        ends: Slots,
        keep: bool,
    ):
        self.cache = cache
        self.keep = keep
        self.width = int(lengths.max())
        self.pads = self.width - lengths
        self.attention: dict[int, list[Heads]] = {}
        self.recurrent: dict[int, list[Tensor]] = {}
        self._places = places
        self._lower_places = lower_places  # for a row's layers below its entry in `layers`
        self._layers = layers
        self._ends = ends
        self._indices: dict[tuple[int, int, torch.device], Tensor] = {}
        self._saved: tuple[Spots, Indices] | None = None

    def will_save(self, finder: Finder) -> None:
        """Have the next pass save the keys and values that later rows attend to."""
        spots = finder.spots(self.cache.layout.attended)
        self._saved = None if spots is None else (spots, Indices(spots.entry, spots.row, spots.column))

    def extend(self, layer: int, keys: Heads, values: Heads) -> list[Heads]:
        """A layer's keys and values: those so far, then these."""
        if self._saved is not None:
            self._save(layer, [keys, values], *self._saved)
        if layer in self.attention:
            whole = [torch.cat(pair, dim=2) for pair in zip(self.attention[layer], (keys, values), strict=True)]
        elif self.width:
            buffers = self.cache.attention[layer]
            whole = [self._after_prefix(layer, *pair) for pair in zip(buffers, (keys, values), strict=True)]
        else:
            whole = [keys, values]
        if self.keep:
            self.attention[layer] = whole
        return whole

    def _save(self, layer: int, new: list[Heads], spots: Spots, indices: Indices) -> None:
        if layer not in self.cache.attention:
            size = len(self.cache.layout.attended) + 1
            self.cache.attention[layer] = [x.new_zeros(size, x.shape[1], x.shape[3]) for x in new]
        running = int(np.searchsorted(spots.row, len(new[0])))  # the other rows join at a later layer
        entry, row, column = (index[:running] for index in indices.on(new[0].device))
        for buffer, heads in zip(self.cache.attention[layer], new, strict=True):
            buffer[entry] = heads[row, :, column]

    def _after_prefix(self, layer: int, buffer: Float[Tensor, "slot head width"], new: Heads) -> Heads:
        """One gather makes the whole tensor, with room for the new positions, in the order that attention wants."""
        rows, heads, count, _ = new.shape
        index = self._index(layer, heads, count, new.device)[:rows]
        vectors = rearrange(buffer, "slot head width -> (slot head) width")
        whole = vectors.index_select(0, index.flatten()).unflatten(0, index.shape)
        whole[:, :, self.width :] = new
        return whole

    def _index(self, layer: int, heads: int, count: int, device: torch.device) -> Int[Tensor, "row head column"]:
        above = self._layers <= layer
        key = 0 if self._places is self._lower_places else int(above.sum()), heads, device
        if key not in self._indices:
            places = np.where(above[:, None], self._places, self._lower_places)
            padded = np.pad(places, ((0, 0), (0, count)), constant_values=len(self.cache.layout.attended))
            self._indices[key] = upload(padded * heads, device)[:, None] + torch.arange(heads, device=device)[:, None]
        return self._indices[key]

    def recurrent_before(self, layer: int, rows: int) -> list[Tensor] | None:
        """A linear-attention layer's states for the first rows, or None at the start of the text."""
        if layer in self.recurrent or not self.width or not rows:
            return self.recurrent.get(layer)
        layout = self.cache.layout
        places = np.searchsorted(layout.ends, layout.trunks.held(self._ends[:rows]))
        return [buffer[upload(places, buffer.device)] for buffer in self.cache.recurrent[layer]]

    def select(self, rows: Int[np.ndarray, "row"]) -> None:
        """Keep only these rows. Every layer must have run."""
        self.pads = self.pads[rows]
        indices = Indices(rows)
        for held in (self.attention, self.recurrent):
            for layer, tensors in held.items():
                held[layer] = [tensor.index_select(0, *indices.on(tensor.device)) for tensor in tensors]
