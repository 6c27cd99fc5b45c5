"""A check that reusing computation gives what whole passes give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mechplan.core.edits import patch
from mechplan.core.prompts import Prompts
from mechplan.core.sites import head, resid
from mechplan.engine.executors.blocks import Overflow
from mechplan.engine.executors.torch_hooks import UnsafeReuse
from mechplan.engine.models.memory import DoesNotFit
from mechplan.engine.session import Session

if TYPE_CHECKING:
    from mechplan.engine.run import Run


def self_check(run: Run, last_logits: Callable[[Sequence[Run], bool], Tensor]) -> str | None:
    """Compare the executors on ragged prompts and edits at two layers. Returns what is wrong, if anything."""
    if problem := _known_problem(run.session):
        return problem
    runs = _runs(run)
    try:
        quick, whole = last_logits(runs, True), last_logits(runs, False)
    except (UnsafeReuse, DoesNotFit):
        raise
    except Overflow:
        raise UnsafeReuse("the model overflowed in the fast executor's self-check") from None
    except Exception as error:  # an unknown architecture may fail in any way
        return f"the fast executor failed its self-check on this model ({type(error).__name__}: {error})"
    difference = float((quick - whole).square().mean().sqrt() / whole.std().clamp(min=1e-6))
    if difference > run.session.survey.precision.tolerance:
        return (
            f"the fast executor failed its self-check on this model (logits differ by {difference:.2g} of their spread)"
        )
    return None


def _known_problem(session: Session) -> str | None:
    survey = session.survey
    if not survey.causal:
        return "this model's positions attend to later ones"
    if survey.has_replaced_forward:
        return "a module's forward has been replaced"
    if not survey.attention_layers:
        return "this model has no attention heads that can be hooked"
    return session.adapter.reuse_problem or survey.unembedding.problem


def _runs(run: Run) -> list[Run]:
    adapter = run.session.adapter
    longest = min(11, adapter.context)
    lengths = (longest - 3 if longest > 4 else longest, longest)
    first = -max(1, min(4, lengths[0] - 1))
    random = torch.Generator().manual_seed(0)
    rows = [torch.randint(adapter.vocab, (length,), generator=random).tolist() for length in lengths]
    places = [first, min(first + 1, -1)]
    changed = [list(row) for row in rows]
    for row, place in zip(changed, places, strict=True):
        row[place] = (row[place] + 1) % adapter.vocab
    base = run.on(Prompts(rows))
    donor = run.on(Prompts(changed))
    sites = [resid(layer, pos=sorted(set(places))) for layer in (0, adapter.layers // 2)]
    sites += [head(layer, 0) for layer in run.session.survey.attention_layers[1:2]]
    return [donor, *(base.edit(patch(site, donor)) for site in sites)]
