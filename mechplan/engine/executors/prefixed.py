"""Passes that go on from prefixes which ran once, for those who watch the whole of each pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mechplan.core.sites import final
from mechplan.core.tokens import Tokens
from mechplan.engine.executors.fast import Runner
from mechplan.engine.executors.forward import final_states
from mechplan.engine.planning.narrowing import Needs
from mechplan.engine.planning.plan import make_plan
from mechplan.engine.planning.ragged import Ragged
from mechplan.engine.planning.slots import Rows
from mechplan.engine.session import Session

if TYPE_CHECKING:
    from mechplan.engine.run import Run


class Prefixed:
    """A row for each prefix. A prefix may be empty."""

    def __init__(self, session: Session, prefixes: Sequence[Tokens]):
        self.session = session
        numbers = np.arange(len(prefixes))
        lengths = np.array([len(tokens) for tokens in prefixes])
        self.rows = Rows.whole(numbers, numbers, lengths, lengths)
        plan = make_plan(Needs(prefixes, self.rows), session.survey, session.budget)
        runner = Runner(session, plan)
        for rows in plan.passes:
            runner.run(rows)
        self.cache = runner.cache

    def run(self, tokens: Sequence[Tokens]) -> Float[Tensor, "row pos width"]:
        """The states after the final norm, for each row's new tokens, padded on the right."""
        new = Ragged.of(tokens)
        padded = np.zeros((len(tokens), new.counts.max()), dtype=int)
        padded[new.rows, new.offsets] = new.values
        states = final_states(self.session, padded, new.counts, self.cache.after(self.rows, keep=False))
        assert states is not None
        return states


def can_reuse(run: Run) -> bool:
    """Whether the engine trusts this model with cached keys and values, as shown by the executor that it picks."""
    session = run.session
    earlier, session.executors = session.executors, set()
    run.on([run.examples[0].tokens[:1]]).read(final())
    reuse = session.executors == {"fast"} and not session.adapter.recurrent_layers
    session.executors = earlier | {"fast" if reuse else "plain"}
    return reuse
