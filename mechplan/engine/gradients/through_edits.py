"""Gradients for the tensors in a run's edits.

A read runs as always, with no graph. Only if `backward` is called does it run again, a few examples at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.function import once_differentiable

from mechplan.core.errors import InputError, brief
from mechplan.core.metrics import Answers, Metric, Readable, Sampling
from mechplan.core.sites import Site, Source
from mechplan.engine import subset
from mechplan.engine.execute import read_blocks, reuse_problem, uncopied
from mechplan.engine.executors.blocks import own_copy

if TYPE_CHECKING:
    from mechplan.engine.run import Run


class Tracked(Tensor):
    """A value with a gradient, which converts to numpy as one without does. A dictionary's rows require one too."""

    def numpy(self, *, force: bool = False) -> Any:
        return self.as_subclass(Tensor).detach().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.as_subclass(Tensor).detach().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def learned_in(run: Run, read: Readable) -> list[Tensor]:
    """The tensors that require gradients, in the edits that a read depends on, but for rows of the weights."""
    if not torch.is_grad_enabled() or not isinstance(read, Site | Source | Answers):
        return []
    found: dict[int, Tensor] = {}
    owner = read.run if isinstance(read, Source) else run
    subset.with_tensors(owner, lambda x: found.setdefault(id(x), x) if x.requires_grad else x)
    modules = run.session.adapter.modules if found else []
    weights = {id(weight) for module in modules for weight in module._parameters.values()}
    return [tensor for tensor in found.values() if not _leaves(tensor) <= weights]


def _leaves(tensor: Tensor) -> set[int]:
    """The ids of the tensors that its gradient would reach."""
    waiting: list[Any] = [tensor.grad_fn]
    nodes = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in nodes if hasattr(node, "variable")} if nodes else {id(tensor)}


def tracked(run: Run, read: Readable, values: Sequence[Tensor], learned: Sequence[Tensor]) -> list[Tensor]:
    """Each example's `values`, joined to the graph of the `learned` tensors."""
    if isinstance(read, Source):
        run, read = read.run.subset([i % len(read.run) for i in range(len(run))]), read.site
    joined = _Again.apply(run, read, values, *learned)
    return [value.as_subclass(Tracked) if type(value) is Tensor else value for value in joined]


class _Again(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Run, read: Readable, values: Sequence[Tensor], *learned: Tensor) -> Any:
        context.run, context.read = run, read
        context.names = [id(tensor) for tensor in learned]
        context.save_for_backward(*learned)
        return tuple(map(own_copy, values))

    @staticmethod
    @once_differentiable
    def backward(context: Any, *slopes: Tensor) -> Any:
        with torch._C._EnableTorchFunction():  # which `Tracked` turns off, and our other kinds of tensor need
            # Copies, or a tensor that was made from another would pass its gradient on twice.
            leaves = [tensor.detach().requires_grad_() for tensor in context.saved_tensors]
            copies = dict(zip(context.names, leaves, strict=True))
            run = subset.with_tensors(context.run, lambda x: copies.get(id(x), x))
            return None, None, None, *gradients(run, partial(_weighted, run, context.read, slopes), leaves)


def _weighted(run: Run, read: Readable, slopes: Sequence[Tensor], some: Sequence[int]) -> Float[Tensor, "example"]:
    if run.hooks and len(some) < len(run):
        raise InputError("Under a raw hook, which may index the batch, these gradients don't fit. Use fewer examples.")
    values = (value for (value,) in uncopied(run.subset(some), read))
    return torch.stack([(value * slopes[i].to(value)).sum() for i, value in zip(some, values, strict=True)])


def gradients(run: Run, terms: Callable[[Sequence[int]], Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
    """Of the sum of some `terms`, which are given for a few of a run's examples at a time."""
    totals = [torch.zeros_like(leaf) for leaf in leaves]

    def add(some: Sequence[int]) -> None:
        for total, slope in zip(totals, slopes_of(terms(some), leaves), strict=True):
            total += slope

    for batch in batches(run):
        with run.session.adapter.tracking():
            run.session.budget.halving(add, batch)
    return totals


def slopes_of(terms: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
    """Zero for what the terms can't depend on."""
    if not terms.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(terms.sum(), leaves, materialize_grads=True)


def batches(run: Run) -> Iterator[Sequence[int]]:
    """A backward pass keeps every layer's activations. A raw hook may index the batch, and so sees it whole."""
    session = run.session
    reuse_problem(run)  # its passes are made first, without gradients
    length = max(len(example.tokens) for example in run.examples)
    size = session.adapter.layers * session.budget.row_bytes(length, length, keep=True)
    count = len(run) if run.hooks else session.budget.rows(size + 8 * length * session.adapter.vocab)
    return (range(len(run))[first : first + count] for first in range(0, len(run), count))


def check_differentiable(metric: Metric) -> None:
    if not isinstance(metric, Metric):
        raise InputError(f"Found {brief(metric)} as the metric. Give a Metric, such as logit_diff().")
    if any(isinstance(read, Sampling) for read in metric.reads):
        raise InputError(f'The metric "{metric.name}" reads sampled text, which has no gradient. Use logit_diff().')


def scores(runs: Sequence[Run], metric: Metric) -> Float[Tensor, "run example"]:
    """A metric's values on the CPU. While the model is `tracking`, they can be differentiated."""
    found = []
    cells: list[int] = []
    for block in read_blocks(runs, metric.reads):
        examples = [runs[run].examples[i] for run, i in zip(block.runs, block.examples, strict=True)]
        pairs = zip(metric.reads, block.values, strict=True)
        values = [read.totals(value, examples) if isinstance(read, Answers) else value for read, value in pairs]
        if (fn := metric.on_blocks) is not None:
            found.append(_checked(metric, fn(*values), values, len(examples)))
        else:
            each = (_checked(metric, metric.fn(*map(own_copy, own)), own, 1) for own in zip(*values, strict=True))
            found.append(torch.cat(list(each)))
        cells += (block.runs * len(runs[0]) + block.examples).tolist()
    return torch.cat([some.cpu() for some in found])[torch.tensor(cells).argsort()].unflatten(0, (len(runs), -1))


def _checked(metric: Metric, found: Any, given: Sequence[Any], count: int) -> Float[Tensor, "example"]:
    has_graph = any(isinstance(value, Tensor) and value.requires_grad for value in given)
    if not isinstance(found, Tensor) or found.numel() != count or (has_graph and not found.requires_grad):
        raise InputError(
            f'The metric "{metric.name}" returned {brief(found)}. Gradients need a tensor with one number for each '
            "example that can be differentiated: compute it with torch, without .item()."
        )
    return found.reshape(count).float()
