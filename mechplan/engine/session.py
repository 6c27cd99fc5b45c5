"""A model made ready to run: its adapter, its survey and its budget."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.errors import InputError
from mechplan.core.runtime import Runtime
from mechplan.core.sites import Site
from mechplan.core.tokens import Example
from mechplan.engine.models.adapter import Adapter, adapt
from mechplan.engine.models.context import ways_to_fit
from mechplan.engine.models.in_memory import check_current
from mechplan.engine.models.precision import measured
from mechplan.engine.models.survey import Point, Survey
from mechplan.engine.planning.budget import Budget, DoesNotFit, is_out_of_memory

FLAGS = ("use_attn_result", "use_split_qkv_input", "use_hook_mlp_in", "use_attn_in", "ungroup_grouped_query_attention")
_SURVEYS: WeakKeyDictionary[Any, tuple[Any, Survey]] = WeakKeyDictionary()


class Session:
    """Shared by a run and all that derive from it. `executors` records which have run."""

    def __init__(self, model: Any, runtime: Runtime):
        self.adapter, self.runtime = adapt(model), runtime
        self.executors: set[str] = set()
        self.last_executor = ""

    @cached_property
    def survey(self) -> Survey:
        check_current(self.adapter.model)
        try:
            return _surveyed(self.adapter)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):  # on a few tokens, which leaves nothing to halve
                raise DoesNotFit(self.adapter.device) from None
            raise

    def note(self, executor: str) -> None:
        self.executors.add(executor)
        self.last_executor = executor

    def refresh(self) -> None:
        """Notice a flag or a dtype that was changed since the last call."""
        vars(self).pop("survey", None)

    @cached_property
    def budget(self) -> Budget:
        return Budget.of(self.adapter, self.runtime.memory_gb)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return self.adapter.end_tokens()

    def unembed(self, state: Float[Tensor, "*row width"], tokens: Any = None) -> Float[Tensor, "*row token"]:
        """Logits in float32, within the budget."""
        with torch.no_grad():
            return self.adapter.unembed(state, tokens, self.budget.bytes / 8)

    def point(self, site: Site) -> Point:
        return self.survey.point(site)

    def check_length(self, example: Example, extra: int = 0) -> None:
        if len(example.tokens) + extra > self.adapter.context:
            more = f", with {extra} more to score or generate" if extra else ""
            raise InputError(
                f"{example.where} has {len(example.tokens)} tokens{more}, and the model's context holds "
                f"{self.adapter.context}. {ways_to_fit(self.adapter.model)}"
            )

    def check_tokens(self, tokens: Sequence[int], where: str) -> None:
        if not 0 <= min(tokens) <= max(tokens) < self.adapter.vocab:
            found = min(tokens) if min(tokens) < 0 else max(tokens)
            raise InputError(
                f"{where}: found the token id {found}. This model's run from 0 to {self.adapter.vocab - 1}."
            )


def _surveyed(adapter: Adapter) -> Survey:
    """Once for each model, and again when a setting of it changes."""
    precision = measured(adapter.dtype, adapter.device)
    signature = (*_signature(adapter), precision)
    if _SURVEYS.get(adapter.model, (None,))[0] != signature:
        _SURVEYS[adapter.model] = signature, Survey(adapter, precision)
    return _SURVEYS[adapter.model][1]


def _signature(adapter: Adapter) -> tuple[Any, ...]:
    flags = [getattr(adapter.cfg, flag, None) for flag in FLAGS]
    return (
        *flags,
        adapter.dtype,
        adapter.device,
        len(adapter.points),
        getattr(adapter.model, "compatibility_mode", None),
    )
