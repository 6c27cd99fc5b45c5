"""Whether a model can do a task, and how it sees the first pair."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mechplan import views
from mechplan.core.metrics import Metric
from mechplan.core.stats import Estimate
from mechplan.engine.readings import answer_columns, best_ranked, next_logits, shown
from mechplan.engine.run import Run

SHOWN_TOKENS = 40
MAY_BE_NOISE = "The model fails the task's check, so these figures may be noise."


def is_clear(gap: Estimate, either_sign: bool) -> bool:
    """Whether the interval on donor minus base lies above 0, or with `either_sign`, on either side of it."""
    return bool(gap.low > 0 or (either_sign and gap.high < 0))


def unclear_words(gap: Estimate, either_sign: bool) -> str:
    side = "other than" if either_sign else "above"
    return f"the donor's score minus the base's is {gap}, which is not clearly {side} 0"


def first_pair_table(base: Run, donor: Run, metric: Metric) -> Any:
    return views.table([f"Pair {base.examples[0].id}", "as the model sees it"], first_pair(base, donor, metric))


def first_pair(base: Run, donor: Run, metric: Metric) -> Iterator[tuple[str, str]]:
    """The prompts as tokens, and where each answer's first token ranks among all that could come next."""
    examples = {"base": base.examples[0], "donor": donor.examples[0]}
    for role, example in examples.items():
        yield role, "...|" * (len(example.tokens) > SHOWN_TOKENS) + shown(example.words[-SHOWN_TOKENS:])
    columns = answer_columns(metric.reads)
    scores = next_logits(base, list(examples.values())) if columns else []
    for name in columns:
        answers = base.examples[0].answers(name)
        base.session.check_tokens([token for answer in answers for token in answer], base.examples[0].where)
        ranks = [best_ranked(own, answers) for own in scores]
        best = ranks[name.startswith("donor")][1]
        words = f'"{shown(base.examples[0].answer_words(best))}"'
        which = f"{words}: rank" if len(answers) == 1 else f"{words} and {len(answers) - 1} more: best rank"
        yield name, f"{which} {ranks[0][0]:,} after the base, {ranks[1][0]:,} after the donor"
