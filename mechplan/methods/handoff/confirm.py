"""A handoff swept with a cheap metric, and confirmed with a costly one where the conclusions rest."""

from __future__ import annotations

from mechplan.methods.handoff.search import Handoff, HandoffSearch
from mechplan.methods.patching import Head

MOST_CONFIRMED_LAYERS = 5


def sweep_and_confirm(
    cheap: HandoffSearch, costly: HandoffSearch, heads: list[Head] | None, head_layers: list[int] | None, force: bool
) -> tuple[Handoff, Handoff]:
    """What each metric finds. The costly one gives the verdict; the cheap one says where it looks.

    Both searches hold the same pairs in the same order. They may be one object, and then so are the findings.
    """
    swept = cheap.try_task()
    confirmed = swept if costly is cheap else costly.try_task()
    if not (force or (swept.gap.low > 0 and confirmed.gap.low > 0)):
        return swept, confirmed
    cheap.find_layer(swept)
    if confirmed is not swept:
        costly.find_layer(confirmed, _telling_layers(swept, chooses=heads is None))
    cheap.find_heads(swept, heads, head_layers, confirmed.layer)
    if swept.heads and confirmed is not swept:
        confirmed.heads, confirmed.ranked, confirmed.ranking = swept.heads, swept.ranked, swept.ranking
        confirmed.reported, confirmed.best_layer = swept.reported, swept.best_layer
        costly.subset(confirmed.reported).test_heads(confirmed, [len(confirmed.heads)])
    return swept, confirmed


def _telling_layers(swept: Handoff, chooses: bool) -> set[int]:
    """The source's peak, the target's (on the pairs that will choose the heads), and both sides of the crossing."""
    halves = swept.search.halves() if chooses else None
    peaks = {swept.peak_layer("source"), swept.peak_layer("target", halves[0] if halves else slice(None))}
    return peaks if swept.layer is None else peaks | {swept.layer - 1, swept.layer, swept.layer + 1}
