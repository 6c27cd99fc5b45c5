"""Mean activations, for ablation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.errors import InputError, warn
from mechplan.core.portable import ByPosition
from mechplan.core.sites import Site
from mechplan.engine.execute import in_order, read_blocks

if TYPE_CHECKING:
    from mechplan.engine.run import Run

OUTSIZED = 3  # the first token's norm over the others'
SWAMPED = 0.5  # how far it moves the mean, over the others' norm


def overall(run: Run, site: Site) -> Float[Tensor, "..."]:
    """The mean over all examples and positions."""
    _check_keys(run, site)
    total = torch.zeros(())
    count = 0
    first = _FirstTokens()
    for example, (own, own_first, norms) in zip(run.examples, _each(run, site, _sums), strict=True):
        total = total + own
        count += len(norms)
        first.add(example.positions(site.pos)[0] == 0, own_first, norms)
    first.warn_if_they_swamp(total, count, site)
    return (total / count).to(run.session.adapter.device)


def by_position(run: Run, site: Site) -> Float[Tensor, "pos ..."]:
    """Row k is the mean of the site's k-th position, over the examples that have one."""
    _check_keys(run, site)
    lengths = [len(example.positions(site.pos)) for example in run.examples]
    total = torch.zeros(())
    for (own,) in _each(run, site, lambda slices: [slices.cpu()]):
        if not total.ndim:
            total = own.new_zeros(max(lengths), *own.shape[1:])
        total[: len(own)] += own
    _warn_if_alone(run, lengths)
    counts = (torch.arange(len(total))[:, None] < torch.tensor(lengths)).sum(1)
    means = (total / counts.view(-1, *[1] * (total.ndim - 1))).as_subclass(ByPosition)
    means.span = site.pos
    return means


def _each(run: Run, site: Site, digest: Any) -> Iterator[list[Any]]:
    """In the examples' order, so that a sum's last bit, which a saved run's identity holds, follows no blocks."""
    blocks = read_blocks([run], [site])
    return in_order((block._replace(values=digest(*block.values)) for block in blocks), len(run))


def _sums(slices: Float[Tensor, "example pos ..."]) -> list[Tensor]:
    norms = slices.reshape(*slices.shape[:2], -1).norm(dim=-1)
    return [slices.sum(1).cpu(), slices[:, 0].cpu(), norms.cpu()]


def _check_keys(run: Run, site: Site) -> None:
    run.check(site)
    lengths = sorted({len(example.tokens) for example in run.examples})
    if run.session.point(site).keyed and len(lengths) > 1:
        raise InputError(
            f'"{site.hook}" has a weight for each token, and the prompts have {lengths[0]} to {lengths[-1]}, so it has '
            "no mean. Use prompts of one length."
        )


def _warn_if_alone(run: Run, lengths: list[int]) -> None:
    if len(lengths) > 1 and Counter(lengths)[max(lengths)] == 1:
        longest = run.examples[lengths.index(max(lengths))]
        warn(
            f"{longest.where} is the only prompt that reaches the last {max(lengths) - sorted(lengths)[-2]} of these "
            "positions. The mean there is its own value, and ablates nothing in it. Add prompts of its length."
        )


class _FirstTokens:
    """What the prompts' first tokens add to a mean. In most models they are far larger than the rest."""

    def __init__(self) -> None:
        self.total = torch.zeros(())
        self.count = 0
        self.norms = 0.0
        self.other_norms = 0.0

    def add(self, is_first: bool, start: Float[Tensor, "..."], norms: Float[Tensor, "pos"]) -> None:
        self.other_norms += float(norms[int(is_first) :].sum())
        if is_first:
            self.total = self.total + start
            self.count += 1
            self.norms += float(norms[0])

    def warn_if_they_swamp(self, total: Float[Tensor, "..."], count: int, site: Site) -> None:
        others = count - self.count
        if not self.count or not others or not self.other_norms:
            return
        usual = self.other_norms / others
        size = self.norms / self.count / usual
        shift = float((total / count - (total - self.total) / others).norm()) / usual
        if size > OUTSIZED and shift > SWAMPED:
            warn(
                f'The first token swamps the mean at "{site.hook}": it is {size:.0f} times as large as the other '
                'tokens, so the mean is unlike any of them. For mean ablation, use run.mean(site, by="position").'
            )
