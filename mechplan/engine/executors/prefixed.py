"""Passes that go on from prefixes which ran once, for those who watch the whole of each pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.sites import final, mlp_out
from mechplan.core.tokens import Tokens
from mechplan.engine.executors import fast
from mechplan.engine.executors.caches import Past
from mechplan.engine.executors.forward import forward
from mechplan.engine.executors.hooks import Row
from mechplan.engine.planning.jobs import Job, Read, Tap
from mechplan.engine.session import Session

if TYPE_CHECKING:
    from mechplan.engine.run import Run


class Prefixed:
    """A row for each prefix. A prefix may be empty."""

    def __init__(self, session: Session, prefixes: Sequence[Tokens]):
        self.session, self.starts = session, [len(tokens) for tokens in prefixes]
        jobs: dict[Tokens, Any] = {x: Job(x, "", stop=len(x), keep=True) for x in prefixes if x}
        for batch in session.budget.pack(list(jobs.values())):
            fast.run_batch(session, session.adapter.layers - 1, batch)
        self.states = [jobs[tokens].state if tokens else None for tokens in prefixes]

    def run(self, tokens: Sequence[Tokens]) -> Float[Tensor, "row pos width"]:
        """The states after the final norm, for each row's new tokens, padded on the right."""
        adapter, survey = self.session.adapter, self.session.survey
        past = Past(list(zip(self.states, self.starts, strict=True)), keep=False)
        spans = [range(start, start + len(row)) for start, row in zip(self.starts, tokens, strict=True)]
        reads = [Read(survey.final, None, span, 0) for span in spans]
        mlps = [survey.points[name] for name in [mlp_out(adapter.layers - 1).hook] if name in survey.points]
        rows = []
        for read, span, pad in zip(reads, spans, past.pads, strict=True):
            taps = [Tap(one, one.point, span) for one in [read, *(Read(x, None, span, 0) for x in mlps)]]
            rows.append(Row((), taps, span.start, span.stop, pad))
        forward(adapter, survey, tokens, rows, [(0, None)] * len(rows), past, adapter.layers)
        return torch.nn.utils.rnn.pad_sequence([read.value for read in reads], batch_first=True)


def can_reuse(run: Run) -> bool:
    """Whether the engine trusts this model with cached keys and values, as shown by the executor that it picks."""
    session = run.session
    earlier, session.executors = session.executors, set()
    run.on([run.examples[0].tokens[:1]]).read(final())
    reuse = session.executors == {"fast"} and not session.adapter.recurrent_layers
    session.executors = earlier | {"fast" if reuse else "plain"}
    return reuse
