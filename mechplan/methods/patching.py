"""Activation patching, one layer and position, or one head, at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from mechplan.core.edits import Edit, patch
from mechplan.core.errors import InputError
from mechplan.core.groups import split
from mechplan.core.metrics import Metric, logit_diff
from mechplan.core.pairs import Pairs
from mechplan.core.positions import Position, Span, as_span
from mechplan.core.runtime import Runtime
from mechplan.core.selection import checked_layers
from mechplan.core.sites import Site, head, resid
from mechplan.core.store.folder import Out
from mechplan.engine.run import Run
from mechplan.results.result import Result

Head = tuple[int, int]
Align = Literal["last"] | None


def patch_residual(
    model: Any,
    pairs: Pairs,
    *,
    positions: Sequence[Position] | str | None = None,
    layers: Iterable[int] | None = None,
    site: Callable[..., Site] = resid,
    metric: Metric | None = None,
    align: Align = None,
    out: Out = None,
    seed: int = 0,
    runtime: Runtime | None = None,
) -> Result:
    """The effect of the donor's residual at each (layer, position).

    By default every position is swept; prompts of different lengths are aligned at their ends and
    counted from -1. `site=attn_out` or `site=mlp_out` patches those instead.
    """
    base, donor = Run.paired(model, pairs, runtime=runtime)
    if positions is None:
        base.edit(patch(resid(0), donor)).check()
        spans = _every_position(base)
    else:
        given = [positions] if isinstance(positions, str | int | slice | Span) else list(positions)
        spans = {p if isinstance(p, int) else str(as_span(p)): as_span(p) for p in given}
    return base.sweep(
        lambda layer, position: patch(site(layer, pos=spans[position]), donor, align=align),
        {"layer": chosen_layers(base, layers), "position": list(spans)},
        metric or logit_diff(),
        donor=donor,
        title=f"Patching {site(0).hook.removeprefix('blocks.0.')}",
        out=out,
        seed=seed,
    )


def patch_heads(
    model: Any,
    pairs: Pairs,
    *,
    position: Position = None,
    layers: Iterable[int] | None = None,
    site: Callable[..., Site] = head,
    metric: Metric | None = None,
    align: Align = None,
    out: Out = None,
    seed: int = 0,
    runtime: Runtime | None = None,
) -> Result:
    """The effect of the donor's output for each (layer, head), at all positions or at `position`.

    `site=query`, `key`, `value` or `pattern` patches those instead. Where several heads share keys
    and values, that axis is called "group". A head that a layer lacks is NaN.
    """
    base, donor = Run.paired(model, pairs, runtime=runtime)
    axis, counts = head_axis(base, site, layers_with_heads(base))
    return base.sweep(
        lambda layer, one: (
            patch(site(layer, one, pos=position), donor, align=align) if one < counts.get(layer, 0) else None
        ),
        {"layer": chosen_layers(base, layers), axis: range(max(counts.values()))},
        metric or logit_diff(),
        donor=donor,
        title=f"Patching {site(0).hook.removeprefix('blocks.0.attn.')} at position: {as_span(position)}",
        out=out,
        seed=seed,
    )


def layers_with_heads(run: Run) -> list[int]:
    if not run.session.survey.attention_layers:
        raise InputError("This model has no attention heads that can be hooked. Use patch_residual.")
    return run.session.survey.attention_layers


def head_axis(run: Run, site: Callable[..., Site], layers: Sequence[int]) -> tuple[str, dict[int, int]]:
    """Whether a kind of site counts heads or groups, and how many it has in each of these layers that has it."""
    survey = run.session.survey
    present = [layer for layer in layers if site(layer).hook in survey.points] or layers[:1]
    counts = {layer: run.session.point(site(layer, 0)).shape[0] for layer in present}
    return "head" if all(count >= survey.head_count(layer) for layer, count in counts.items()) else "group", counts


def split_pairs(base: Run, seed: int) -> list[np.ndarray] | None:
    """Two halves that keep groups whole, or None with one group."""
    groups = base.groups
    return split(groups, (1, 1), seed) if max(groups) else None


def chosen_layers(run: Run, layers: Iterable[int] | None, name: str = "layers") -> list[int]:
    return checked_layers(layers, run.session.adapter.layers, name)


def by_layer(heads: Iterable[Head]) -> dict[int, list[int]]:
    grouped = defaultdict(list)
    for layer, one in sorted(heads):
        grouped[layer].append(one)
    return dict(grouped)


def patch_all(heads: Iterable[Head], source: Any, pos: Position, align: Align = None) -> list[Edit]:
    """Edits that put a source's outputs into a set of heads."""
    return [patch(head(layer, some, pos), source, align=align) for layer, some in by_layer(heads).items()]


def head_names(heads: Iterable[Head]) -> list[str]:
    return [f"{layer}.{one}" for layer, one in heads]


def _every_position(base: Run) -> dict[Any, Span]:
    lengths = {len(example.tokens) for example in base.examples}
    numbers = range(-max(lengths), 0) if len(lengths) > 1 else range(max(lengths))
    return {number: as_span(number).if_present() for number in numbers}
