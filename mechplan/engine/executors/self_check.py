"""Checks that reusing computation gives what whole passes give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mechplan.core.edits import patch
from mechplan.core.metrics import Readable
from mechplan.core.prompts import Prompts
from mechplan.core.sites import FINAL, head, logits, resid
from mechplan.engine.models.adapter import Adapter
from mechplan.engine.session import Overflow

if TYPE_CHECKING:
    from mechplan.engine.run import Run

TOLERANCE = {torch.float16: 0.03, torch.bfloat16: 0.15}  # of the logits' spread; else 1e-3
_EDITING_HOOK = "a PyTorch hook on the model changes activations"


class UnsafeReuse(Exception):
    """The fast executor can't be trusted here, for the reason given."""


def self_check(run: Run, answer: Callable[[Sequence[Run], Sequence[Readable], bool], Tensor]) -> str | None:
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
        quick, whole = answer(runs, [logits()], True), answer(runs, [logits()], False)
    except (UnsafeReuse, torch.OutOfMemoryError):
        raise
    except Overflow:
        raise UnsafeReuse("the model overflowed in the fast executor's self-check") from None
    except Exception as error:  # an unknown architecture may fail in any way
        return f"the fast executor failed its self-check on this model ({type(error).__name__}: {error})"
    difference = float((quick - whole).square().mean().sqrt() / whole.std().clamp(min=1e-6))
    if difference > run.session.survey.tolerance:
        return (
            f"the fast executor failed its self-check on this model (logits differ by {difference:.2g} of their spread)"
        )
    return None


@contextmanager
def watching_torch_hooks(adapter: Adapter) -> Iterator[None]:
    """Let PyTorch hooks that only look stay on. One that edits would see the wrong rows and positions."""
    with ExitStack() as stack:
        for module in adapter.modules:
            for hooks in (module._forward_hooks, module._forward_pre_hooks):
                for key, hook in list(hooks.items()):
                    hooks[key] = partial(_watched, hook)
                    stack.callback(_restore, hooks, key, hook)
        yield


def _restore(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:
        hooks[key] = hook


def _watched(hook: Callable[..., Any], module: Any, *seen: Any) -> None:
    tensors = [x for x in torch.utils._pytree.tree_leaves(seen) if isinstance(x, Tensor)]
    if any(tensor.is_inference() for tensor in tensors):
        raise UnsafeReuse("PyTorch hooks can't be watched in inference mode")
    versions = [tensor._version for tensor in tensors]
    try:
        returned = hook(module, *seen)
    except (IndexError, RuntimeError) as error:
        if "memory" in str(error):
            raise
        raise UnsafeReuse(_EDITING_HOOK) from error
    if (returned is not None and returned is not seen[-1]) or versions != [tensor._version for tensor in tensors]:
        raise UnsafeReuse(_EDITING_HOOK)
