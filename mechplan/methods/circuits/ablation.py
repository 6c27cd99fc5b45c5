"""Running a given circuit and its controls, with all else carrying the donor's value or a mean."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechplan.core import circuit_parts
from mechplan.core.circuit_parts import Kept
from mechplan.core.edges import EdgeGraph, Edges
from mechplan.core.edits import Edit, blend
from mechplan.core.errors import InputError, warn
from mechplan.core.positions import Span
from mechplan.core.sites import Site, head, mlp_out, resid
from mechplan.core.tokens import Example
from mechplan.engine.gradients.circuits import checked_graph, placed_scores
from mechplan.engine.gradients.estimates import sender_spots
from mechplan.engine.gradients.passes import Found, check_equal_lengths, check_metric, in_batches
from mechplan.engine.models.wiring import Wiring
from mechplan.engine.run import Run
from mechplan.methods.circuits import edges
from mechplan.methods.circuits.paired import Figures, Paired
from mechplan.results.circuit import Circuit

PROMPT = slice(None)  # closed, so that a mean ends where a donor's values do
TEMPLATE = "template"

Placed = Mapping[Span | None, Edges]


@dataclass(frozen=True)
class Reference:
    """Prompts to take means over. A template is a length in tokens, and the column "template" where they have one."""

    run: Run

    def template(self, example: Example) -> Hashable:
        return _template(TEMPLATE in self.run.examples[0].columns, example)

    def check(self, base: Run) -> None:
        counts = Counter(map(self.template, self.run.examples))
        for example in base.examples:
            if not counts[self.template(example)]:
                named = f' and its "{TEMPLATE}"' if TEMPLATE in self.run.examples[0].columns else ""
                raise InputError(
                    f"{example.where}: no reference prompt has its {len(example.tokens)} tokens{named}, so there is "
                    "no mean by position. Fill each of the pairs' templates with other words of the same lengths."
                )
        if alone := [example for example in base.examples if counts[self.template(example)] == 1]:
            warn(f"{alone[0].where}: only one reference prompt has its template, so its mean is that prompt's value.")

    def means(self, sites: Sequence[Site]) -> dict[Hashable, list[Tensor]]:
        """For each template, each site's mean by position."""
        templates = list(map(self.template, self.run.examples))
        totals: dict[Hashable, list[Any]] = defaultdict(lambda: [0] * len(sites))
        for template, slices in zip(templates, self.run.download(*sites), strict=True):
            totals[template] = [total + own for total, own in zip(totals[template], slices, strict=True)]
        counts = Counter(templates)
        return {name: [torch.tensor(total / counts[name]) for total in own] for name, own in totals.items()}


def _template(is_named: bool, example: Example) -> Hashable:
    return len(example.tokens), str(example.columns.get(TEMPLATE)) if is_named else ""


class OfParts:
    """A circuit of heads and MLPs. A kind that it doesn't name runs freely."""

    def __init__(self, paired: Paired, circuit: Circuit, reference: Reference | None):
        self.paired = paired
        self.reference = reference
        survey = paired.base.session.survey
        listed = [*(circuit.heads or ()), *(circuit.mlps or ())]
        self.own: Kept = {part: circuit.positions.get(part) for part in listed}
        self.tested = list(circuit.mlps or ()) if circuit.heads is None else list(circuit.heads)
        self.counts = {
            layer: survey.head_count(layer) for layer in survey.attention_layers if circuit.heads is not None
        }
        self.mlps = [i for i in range(survey.layers) if circuit.mlps is not None and mlp_out(i).hook in survey.points]
        self.sites = [*(head(i, pos=PROMPT) for i in self.counts), *(mlp_out(i, PROMPT) for i in self.mlps)]
        self.size = None
        if not self.tested:
            raise InputError("This circuit has no heads, so it is the empty one. Name some, or leave heads out.")
        paired.base.check(*(_site(part, span) for part, span in self.own.items()), *paired.metric.reads)
        if reference is None:
            check_equal_lengths(paired.base, paired.donor, "a circuit's ablation compares them")

    @property
    def full(self) -> None:
        return None

    @property
    def empty(self) -> Kept:
        return {part: span for part, span in self.own.items() if part not in self.tested}

    def without(self) -> dict[str, Kept]:
        return {circuit_parts.name(one): {p: s for p, s in self.own.items() if p != one} for one in self.own}

    def shuffled(self, seed: Sequence[int]) -> Kept:
        """Each layer's heads in a random order. MLPs alone have no such order, and are drawn from any layer."""
        if not self.counts:
            return self.random(seed)
        random = np.random.default_rng(seed)
        orders = {layer: random.permutation(count).tolist() for layer, count in self.counts.items()}
        return self._moved([(layer, orders[layer][one]) for layer, one in self.tested])  # type: ignore[misc]

    def random(self, seed: Sequence[int]) -> Kept:
        pool = [(layer, one) for layer, count in self.counts.items() for one in range(count)] or self.mlps
        return self._moved([pool[i] for i in np.random.default_rng(seed).permutation(len(pool))[: len(self.tested)]])

    def _moved(self, parts: Sequence[Any]) -> Kept:
        return self.empty | {new: self.own[old] for old, new in zip(self.tested, parts, strict=True)}

    def scores(self, circuits: Sequence[Kept | None], paired: Paired) -> Figures:
        sources = self._sources()
        shares = cache(_shares)

        @cache
        def ablation(number: int, spans: tuple[Any, ...]) -> Edit:
            """`spans` has False for each of a site's parts that is left out."""
            has_heads = number < len(self.counts)
            if not any(spans):
                return blend(self.sites[number], sources[number], shares(1, _kept(spans, None), has_heads)[0])
            each = [shares(len(one.tokens), _kept(spans, one), has_heads) for one in paired.base.examples]
            return blend(self.sites[number], sources[number], each)

        def variant(number: int) -> list[Edit]:
            if (kept := circuits[number]) is None:
                return []
            rows = [tuple(kept.get((i, one), False) for one in range(count)) for i, count in self.counts.items()]
            rows += [(kept.get(layer, False),) for layer in self.mlps]
            return [ablation(site, spans) for site, spans in enumerate(rows) if spans.count(None) < len(spans)]

        over = {"circuit": range(len(circuits))}
        return paired.base.sweep(variant, over, paired.metric, title="Circuits", out=paired.folder).values.values

    def _sources(self) -> list[Any]:
        if self.reference is None:
            return [self.paired.donor] * len(self.sites)
        means = self.reference.means(self.sites)
        each = [means[self.reference.template(example)] for example in self.paired.base.examples]
        return [list(values) for values in zip(*each, strict=True)]


def _site(part: Any, span: Span | None) -> Site:
    if span is not None and span.optional:
        raise InputError("Only a sweep can leave out a span marked if_present. Name one that every pair has.")
    return mlp_out(part, span) if isinstance(part, int) else head(part[0], part[1], span)


def _kept(spans: Sequence[Any], example: Example | None) -> tuple[Any, ...]:
    """For each part its positions, or None for all."""
    return tuple(example.positions(span) if span and example else None if span is None else () for span in spans)


def _shares(length: int, kept: tuple[Any, ...], has_heads: bool) -> Tensor:
    """1 where a part is ablated, and 0 where it is kept."""
    shares = torch.ones(length, len(kept))
    for part, positions in enumerate(kept):
        shares[slice(None) if positions is None else list(positions), part] = 0
    return shares[..., None] if has_heads else shares


class OfEdges:
    """A circuit of edges, in groups by their positions."""

    def __init__(self, paired: Paired, circuit: Circuit, reference: Reference | None):
        check_metric(paired.metric)
        if any(run.placed or run.hooks for run in (paired.base, paired.donor, *([reference.run] if reference else []))):
            raise InputError("Edges can't be cut in an edited run. Give pairs, or a circuit of heads.")
        if reference is None:
            check_equal_lengths(paired.base, paired.donor, "a circuit's ablation compares them")
        paired.base.check(*(_site(0, span) for span in set(circuit.positions.values())), *paired.metric.reads)
        self.reference = reference
        self.graph = checked_graph(paired.base)
        self.size = len(self.graph)
        self.senders = list(map(circuit_parts.name, [*(circuit.heads or ()), *(circuit.mlps or ())]))
        groups = defaultdict(list)
        for edge in circuit.edges or ():
            groups[circuit.positions.get(edge)].append(edge)
        self.own: Placed = {span: self.graph.numbered(named) for span, named in groups.items()}
        if not self.own:
            raise InputError("This circuit has no edges, so it is the empty one. Name some.")

    @property
    def full(self) -> Placed:
        return {None: np.arange(len(self.graph))}

    @property
    def empty(self) -> Placed:
        return {None: np.arange(0)}

    def without(self) -> dict[str, Placed]:
        def cut(sender: int) -> Placed:
            return {span: some[self.graph.ends[0][some] != sender] for span, some in self.own.items()}

        return {name: cut(self.graph.senders.index(name)) for name in self.senders}

    def shuffled(self, seed: Sequence[int]) -> Placed:
        return {span: self.graph.shuffled(some, np.random.default_rng(seed)) for span, some in self.own.items()}

    def random(self, seed: Sequence[int]) -> Placed:
        stops = np.cumsum([len(some) for some in self.own.values()])
        return dict(zip(self.own, np.split(np.random.default_rng(seed).permutation(self.size), stops), strict=False))

    def scores(self, circuits: Sequence[Placed], paired: Paired) -> Figures:
        if self.reference is None and list(self.own) == [None]:
            return edges.run_circuits(paired, self.graph, [circuit[None] for circuit in circuits])
        means = None if self.reference is None else self._means(self.reference)
        firsts = range(0, len(circuits), edges.PIECE_CIRCUITS)
        groups = [circuits[first : first + edges.PIECE_CIRCUITS] for first in firsts]
        return paired.figures("Circuits", *(partial(_placed, self.graph, some, means) for some in groups)).astype(float)

    def _means(self, reference: Reference) -> Any:
        kinds = {"resid": resid, "z": head, "mlp_out": mlp_out}
        spots = sender_spots(Wiring(reference.run.session))
        means = reference.means([kinds[kind](layer, pos=PROMPT) for kind, layer in spots])  # type: ignore[operator]
        by_template = {name: dict(zip(spots, values, strict=True)) for name, values in means.items()}
        return partial(_own_means, by_template, TEMPLATE in reference.run.examples[0].columns)


def _own_means(means: Mapping[Hashable, Any], is_named: bool, example: Example) -> Any:
    return means[_template(is_named, example)]


def _placed(graph: EdgeGraph, circuits: Sequence[Placed], means: Any, paired: Paired) -> Iterator[Found]:
    work = partial(placed_scores, graph, circuits, means)
    return in_batches(paired.base, paired.donor if means is None else None, paired.metric, work)
