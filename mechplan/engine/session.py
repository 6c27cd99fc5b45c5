"""A model made ready to run: its adapter, its survey and its budget."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.errors import InputError
from mechplan.core.runtime import Runtime
from mechplan.core.sites import Site
from mechplan.core.tokens import Example
from mechplan.engine.executors.torch_hooks import only_look
from mechplan.engine.models import alterations
from mechplan.engine.models.adapter import Adapter, adapt
from mechplan.engine.models.assumptions import takes_edits
from mechplan.engine.models.context import ways_to_fit
from mechplan.engine.models.in_memory import check_current
from mechplan.engine.models.memory import DoesNotFit, is_out_of_memory
from mechplan.engine.models.points import Point
from mechplan.engine.models.precision import measured
from mechplan.engine.models.survey import Survey
from mechplan.engine.planning.budget import Budget

T = TypeVar("T")
FLAGS = ("use_attn_result", "use_split_qkv_input", "use_hook_mlp_in", "use_attn_in", "ungroup_grouped_query_attention")
_SURVEYS: WeakKeyDictionary[Any, tuple[Any, Survey]] = WeakKeyDictionary()


class Session:
    """Shared by a run and all that derive from it. `executors` records which have run."""

    def __init__(self, model: Any, runtime: Runtime):
        self.adapter = adapt(model)
        self.runtime = runtime
        self.executors: set[str] = set()
        self.last_executor = ""

    @cached_property
    def survey(self) -> Survey:
        check_current(self.adapter.model)
        with self._checking():
            return _surveyed(self.adapter)

    def once(self, question: Hashable, answer: Callable[[], T]) -> T:
        """A further check of the model, made when a method first relies on it."""
        answers = self.survey.answers
        with self._checking():
            if question not in answers:
                answers[question] = answer()
        return cast(T, answers[question])

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            with self.adapter.turn:
                yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):  # on a few tokens, which leaves nothing to halve
                raise DoesNotFit(self.adapter.device) from None
            raise

    def is_causal(self) -> bool:
        """Whether a position is known to ignore later ones. A hook that edits may mix them in any way."""
        if self.survey.has_replaced_forward:
            return False
        keys = tuple(key for _, key in self.adapter.user_hooks())
        if not keys or not self.survey.causal:
            return self.survey.causal
        return not self.adapter.has_user_hooks() and self.once(keys, partial(only_look, self.adapter))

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
        with torch.set_grad_enabled(self.adapter.is_tracking):
            return self.survey.unembedding.finish(self.adapter.unembed(state, tokens, self.budget.bytes / 8))

    def unembed_with_gradients(self, state: Float[Tensor, "*row width"], tokens: Any = None) -> Tensor:
        return self.survey.unembedding.finish(self.adapter.unembed(state, tokens))

    def point(self, site: Site) -> Point:
        return self.survey.point(site)

    def editable(self, site: Site) -> Point:
        """The site's hook point, once it is seen that an edit there does what it says."""
        point = self.point(site)
        kind = re.sub(r"^blocks\.\d+", "", point.name)
        problem = self.survey.uneditable.get(point.name)
        if problem is None and not self.once(kind, partial(takes_edits, self.adapter, point)):
            problem = "the model goes on without what a hook returns there"
        if problem is not None:
            raise InputError(f'"{site.hook}" can be read but not edited on this model: {problem}. Use another site.')
        return point

    def check_length(self, example: Example, extra: int = 0) -> None:
        if len(example.tokens) + extra > self.adapter.context:
            more = f", with {extra} more to score or generate" if extra else ""
            raise InputError(
                f"{example.where} has {len(example.tokens)} tokens{more}, and the model's context holds "
                f"{self.adapter.context}. {ways_to_fit(self.adapter.model)}"
            )

    def check_answers(self, answers: Sequence[Sequence[int]], where: str) -> None:
        self.check_tokens([token for answer in answers for token in answer], where, self.survey.vocab)
        if not self.survey.causal and max(map(len, answers)) > 1:
            raise InputError(
                f"{where}: an answer has several tokens, and this model's positions attend to later ones, so it "
                "would see what it is scored on. Use answers of one token."
            )

    def check_tokens(self, tokens: Sequence[int], where: str, count: int | None = None) -> None:
        count = count or self.adapter.vocab
        if not 0 <= min(tokens) <= max(tokens) < count:
            found = min(tokens) if min(tokens) < 0 else max(tokens)
            raise InputError(f"{where}: found the token id {found}. This model's run from 0 to {count - 1}.")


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
        len(adapter.modules),
        alterations.state(adapter),
        getattr(adapter.model, "compatibility_mode", None),
    )
