"""From the last state to the logits: a product, then perhaps a scale and a soft cap. Those two are measured."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.sites import FINAL
from mechplan.engine.models.adapter import UNEMBEDDED, Adapter, Hook
from mechplan.engine.models.precision import Precision
from mechplan.engine.models.trial import Trial, mismatch

SMALL = 2.0**-12  # that no cap bends
HUGE = 2.0**20  # that any cap flattens


class Unembedding(NamedTuple):
    """`problem` says why our own product can't stand in for the model's, where it can't."""

    scale: float
    cap: float  # 0 for none
    problem: str | None = None

    def finish(self, product: Float[Tensor, "*row token"]) -> Float[Tensor, "*row token"]:
        scaled = product if self.scale == 1 else product * self.scale
        return self.cap * torch.tanh(scaled / self.cap) if self.cap else scaled


def probe(adapter: Adapter) -> list[Hook]:
    """An edit that puts known numbers in place of the product."""
    return [(UNEMBEDDED, _known_numbers)] if UNEMBEDDED in adapter.points else []


def _known_numbers(product: Tensor, hook: Any) -> Tensor:
    known = torch.full_like(product, SMALL, dtype=torch.float32)
    known[..., 0] = HUGE
    return known


def measured(adapter: Adapter, precision: Precision, plain: Trial, probed: Trial, final: Tensor | None) -> Unembedding:
    """`probed` ran under `probe`. `final` is the plain trial's last state."""
    found = _scale_and_cap(adapter, probed)
    if final is None:
        return found._replace(problem=f'it has no hook point "{FINAL}"')
    if problem := adapter.unembedding_problem():
        return found._replace(problem=problem)
    with torch.no_grad():
        error = mismatch(found.finish(adapter.unembed(final)), plain.logits)
    if error > precision.step_tolerance:  # an overflow is reported where it happens
        return found._replace(problem=f"its logits differ from its unembedding's by {error:.2g} of their size")
    return found


def _scale_and_cap(adapter: Adapter, probed: Trial) -> Unembedding:
    if not probe(adapter):
        return Unembedding(1.0, max(0.0, getattr(adapter.cfg, "output_logits_soft_cap", None) or 0.0))
    huge, small = probed.logits[0, 0, [0, -1]].tolist()
    scale = 1.0 if abs(small / SMALL - 1) < 1e-5 else small / SMALL
    return Unembedding(scale, huge if huge < scale * HUGE / 2 else 0.0)
