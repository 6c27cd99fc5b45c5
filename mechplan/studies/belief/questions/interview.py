"""Reported beliefs: questions put to the model, each in its own pass, and scored in three ways."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import entropy

import mechplan as mp
from mechplan.studies.agents.agent import PROMPTS_AT_ONCE, Agent, forced
from mechplan.studies.agents.decisions import Decision
from mechplan.studies.agents.questions import Question
from mechplan.toolkit import Analysis

GREEDY, PROBABILITIES, SAMPLES = SCORINGS = ("greedy", "probabilities", "samples")
SAMPLE_COUNT = 10
COLUMNS = ("decision", "cut", "question", "kind", "truth", "scoring", "said", "correct", "entropy", "invalid")


class Ask(NamedTuple):
    """A question after the first `cut` characters of the reasoning in decision `number`."""

    number: int
    cut: int
    question: Question


class Said(NamedTuple):
    """`label` is "" with no valid answer. `invalid` is the share of texts, or the mass, outside the labels."""

    label: str
    entropy: float
    invalid: float


@dataclass(frozen=True)
class Interview:
    agent: Agent
    decisions: Sequence[Decision]
    seed: int
    work: Analysis

    def ask(self, name: str, asks: Sequence[Ask], scoring: str) -> pd.DataFrame:
        """A row of `COLUMNS` for each. Keep a decision's questions together: neighbours share their prefix."""
        answer = partial(self._piece, scoring)
        exact = scoring == PROBABILITIES  # sampled answers may differ on another device
        found = self.work.map(f"asking-{name}-{scoring}", answer, asks, size=PROMPTS_AT_ONCE, check=exact)
        answers = zip(asks, *(found.get(part, ()) for part in Said._fields), strict=True)
        rows = [
            (number, cut, asked.name, asked.kind, asked.truth, scoring, str(said), float(said == asked.truth), *rest)
            for (number, cut, asked), said, *rest in answers
        ]
        return pd.DataFrame(rows, columns=COLUMNS)

    def _piece(self, scoring: str, asks: Sequence[Ask]) -> dict[str, Any]:
        labels, entropies, invalid = zip(*self._answers(asks, scoring), strict=True)
        return {"label": list(labels), "entropy": np.array(entropies), "invalid": np.array(invalid)}

    def _answers(self, asks: Sequence[Ask], scoring: str) -> Iterator[Said]:
        cuts = [replace(self.decisions[ask.number].cut(ask.cut), options=ask.question.labels) for ask in asks]
        suffixes = [self.agent.format.asking(ask.question.text) for ask in asks]
        run = self.agent.run(cuts, suffixes, [f"{ask.number}/{ask.cut}/{ask.question.name}" for ask in asks])
        if scoring == PROBABILITIES:
            for cut, (probabilities, outside) in zip(cuts, forced(run), strict=True):
                yield Said(cut.options[int(probabilities.argmax())], float(entropy(probabilities)), outside)
        else:
            written = run.generate(self._sampling({label for cut in cuts for label in cut.options}, scoring))
            yield from (tally(texts, cut.options) for cut, texts in zip(cuts, written, strict=True))

    def _sampling(self, labels: set[str], scoring: str) -> mp.Sampling:
        longest = max(len(self.agent.chat.encode(label, "A label", whole=False)[0]) for label in labels)
        greedy = mp.Sampling(max_tokens=longest + 2, stop=('"',), seed=self.seed)
        return greedy if scoring == GREEDY else replace(greedy, samples=SAMPLE_COUNT, temperature=1.0)


def tally(texts: Sequence[Any], labels: Sequence[str]) -> Said:
    """The commonest answer that is exactly a label; in a tie, the earliest. One text has no entropy."""
    counts = Counter(str(text) for text in texts if text.finished and text in labels)
    if not counts:
        return Said("", np.nan, 1.0)
    spread = float(entropy(list(counts.values()))) if len(texts) > 1 else np.nan
    return Said(counts.most_common(1)[0][0], spread, 1 - counts.total() / len(texts))
