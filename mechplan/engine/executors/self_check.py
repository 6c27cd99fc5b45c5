"""A check that reusing computation gives what whole passes give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mechplan.core.edits import patch
from mechplan.core.prompts import Prompts
from mechplan.core.sites import FINAL, head, resid
from mechplan.engine.executors.blocks import Overflow
from mechplan.engine.executors.torch_hooks import UnsafeReuse
from mechplan.engine.planning.budget import DoesNotFit

if TYPE_CHECKING:
    from mechplan.engine.run import Run


def self_check(run: Run, last_logits: Callable[[Sequence[Run], bool], Tensor]) -> str | None:
    """Compare the executors on ragged prompts and edits at two layers. Returns what is wrong, if anything."""
    adapter = run.session.adapter
    if adapter.depends_on_length:
        return "this model's position embeddings depend on the length of the text"
    if FINAL not in run.session.survey.points:
        return "this model has no hook point before its unembedding"
    random = torch.Generator().manual_seed(0)
    rows = [torch.randint(adapter.vocab, (min(n, adapter.context),), generator=random).tolist() for n in (8, 11)]
    changed = [[*row[: i - 4], (row[i - 4] + 1) % adapter.vocab, *row[i - 3 :]] for i, row in enumerate(rows)]
    base, donor = run.on(Prompts(rows)), run.on(Prompts(changed))
    runs = [donor, *(base.edit(patch(resid(layer, pos=[-4, -3]), donor)) for layer in (0, adapter.layers // 2))]
    runs += [base.edit(patch(head(layer, 0), donor)) for layer in run.session.survey.attention_layers[1:2]]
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
