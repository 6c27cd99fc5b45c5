"""The edges of a transformer: who writes to the residual stream, and who reads it afterwards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Int

from mechplan.core.errors import InputError

Edges: TypeAlias = Int[np.ndarray, "_kept"]  # edges, by their numbers in a graph


class Stage(NamedTuple):
    """One layer's attention or MLP, or the logits. Its receivers read the first `upstream` senders."""

    kind: str
    layer: int
    upstream: int
    receivers: slice
    senders: slice


@dataclass(frozen=True)
class EdgeGraph:
    """Senders are "input", heads ("9.6") and MLPs ("mlp 3"). Receivers are "9.6 q" (or k, v), MLPs and "logits".

    Keys and values count `groups`. In a `parallel` block the MLP doesn't read its own layer's heads.
    """

    layers: int
    heads: int
    groups: int
    mlps: bool = True
    parallel: bool = False

    @cached_property
    def stages(self) -> list[Stage]:
        sizes = {"attention": (self.heads + 2 * self.groups, self.heads), "mlp": (1, 1), "logits": (1, 0)}
        stages, r, s = [], 0, 1
        for kind, layer in self._order():
            reads, writes = sizes[kind]
            upstream = s - self.heads * (self.parallel and kind == "mlp")
            stages.append(Stage(kind, layer, upstream, slice(r, r + reads), slice(s, s + writes)))
            r, s = r + reads, s + writes
        return stages

    def _order(self) -> Iterator[tuple[str, int]]:
        for layer in range(self.layers):
            yield from ((kind, layer) for kind in ("attention", "mlp")[: 1 + self.mlps])
        yield "logits", self.layers

    @cached_property
    def senders(self) -> list[str]:
        names = ["input"]
        for kind, layer, *_ in self.stages[:-1]:
            names += [f"mlp {layer}"] if kind == "mlp" else [f"{layer}.{one}" for one in range(self.heads)]
        return names

    @cached_property
    def receivers(self) -> list[str]:
        counts, names = {"q": self.heads, "k": self.groups, "v": self.groups}, []
        for kind, layer, *_ in self.stages[:-1]:
            inputs = [f"{layer}.{one} {letter}" for letter, count in counts.items() for one in range(count)]
            names += [f"mlp {layer}"] if kind == "mlp" else inputs
        return [*names, "logits"]

    @cached_property
    def exists(self) -> Bool[np.ndarray, "sender receiver"]:
        found = np.zeros((len(self.senders), len(self.receivers)), dtype=bool)
        for stage in self.stages:
            found[: stage.upstream, stage.receivers] = True
        return found

    @cached_property
    def ends(self) -> tuple[Int[np.ndarray, "edge"], ...]:
        """Each edge's sender, and its receiver."""
        return np.nonzero(self.exists)

    @cached_property
    def cells(self) -> Int[np.ndarray, "edge"]:
        """Each edge's place in a flattened (sender, receiver) matrix."""
        return np.flatnonzero(self.exists)

    @cached_property
    def feeds(self) -> Bool[np.ndarray, "receiver sender"]:
        """Whether a receiver is an input of the head or MLP that a sender is the output of."""
        found = np.zeros(self.exists.shape[::-1], dtype=bool)
        shared = np.repeat(np.eye(self.groups, dtype=bool), self.heads // self.groups, axis=1)
        inputs = np.concatenate([np.eye(self.heads, dtype=bool), shared, shared])
        for stage in self.stages[:-1]:
            found[stage.receivers, stage.senders] = inputs if stage.kind == "attention" else True
        return found

    @cached_property
    def head_senders(self) -> Int[np.ndarray, "layer head"]:
        return np.array([range(s.senders.start, s.senders.stop) for s in self.stages if s.kind == "attention"])

    def __len__(self) -> int:
        return len(self.ends[0])

    def names(self, edge: int) -> tuple[str, str]:
        return self.senders[self.ends[0][edge]], self.receivers[self.ends[1][edge]]

    def numbered(self, names: Sequence[tuple[str, str]]) -> Edges:
        senders, receivers = ({name: i for i, name in enumerate(ends)} for ends in (self.senders, self.receivers))
        for sender, receiver in names:
            if (
                sender not in senders
                or receiver not in receivers
                or not self.exists[senders[sender], receivers[receiver]]
            ):
                raise InputError(
                    f'This model has no edge from "{sender}" to "{receiver}". A sender comes before its receiver, in '
                    f"{self.layers} layers of {self.heads} heads, whose keys and values count {self.groups} groups."
                )
        cells = [senders[sender] * len(receivers) + receivers[receiver] for sender, receiver in names]
        return np.searchsorted(self.cells, cells)

    def matrix(self, circuit: Edges) -> Bool[np.ndarray, "sender receiver"]:
        kept = np.zeros(self.exists.size, dtype=bool)
        kept[self.cells[circuit]] = True
        return kept.reshape(self.exists.shape)

    def pruned(self, circuit: Edges) -> Edges:
        """The edges on some path from the input to the logits, in the order given. The others change nothing."""
        senders, receivers = (ends[circuit] for ends in self.ends)
        stages = list(zip(self.stages, self._by_stage(receivers), strict=True))
        reached = np.arange(len(self.senders)) == 0
        fed = np.zeros(len(self.receivers), dtype=bool)
        for stage, edges in stages:
            fed[receivers[edges[reached[senders[edges]]]]] = True
            reached[stage.senders] = fed[stage.receivers] @ self.feeds[stage.receivers, stage.senders]
        needed = np.zeros_like(reached)
        heard = np.arange(len(fed)) == len(fed) - 1  # the logits
        for stage, edges in reversed(stages):
            heard[stage.receivers] |= self.feeds[stage.receivers, stage.senders] @ needed[stage.senders]
            needed[senders[edges[heard[receivers[edges]]]]] = True
        return circuit[reached[senders] & heard[receivers]]

    def _by_stage(self, receivers: Int[np.ndarray, "kept"]) -> list[Int[np.ndarray, "some"]]:
        """For each stage, where its receivers are in the list."""
        order = np.argsort(receivers.astype(np.min_scalar_type(len(self.receivers))), kind="stable")  # by radix
        return np.split(order, np.searchsorted(receivers[order], [stage.receivers.start for stage in self.stages[1:]]))

    def shuffled(self, circuit: Edges, random: np.random.Generator) -> Edges:
        """The same wiring, with each layer's heads in a random order. Heads that share keys stay together."""
        senders, receivers = np.arange(len(self.senders)), np.arange(len(self.receivers))
        size = self.heads // self.groups
        for stage in self.stages:
            if stage.kind == "attention":
                groups = random.permutation(self.groups)
                heads = np.concatenate([group * size + random.permutation(size) for group in groups])
                inputs = np.concatenate([heads, self.heads + groups, self.heads + self.groups + groups])
                senders[stage.senders] = stage.senders.start + heads
                receivers[stage.receivers] = stage.receivers.start + inputs
        moved = senders.argsort()[self.ends[0][circuit]], receivers.argsort()[self.ends[1][circuit]]
        return np.searchsorted(self.cells, np.sort(np.ravel_multi_index(moved, self.exists.shape)))
