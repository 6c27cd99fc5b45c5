"""The parts of a report that show its prompts: as a table, and under some heads' attention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mechplan import views
from mechplan.core.errors import brief
from mechplan.core.sites import pattern
from mechplan.core.tokens import Example
from mechplan.engine.run import Run
from mechplan.methods.patching import Head, head_names

LISTED_PAIRS = 40
DRAWN_TOKENS = 128


def attention_parts(run: Run, heads: Sequence[Head], index: int = 0) -> Iterator[Any]:
    """Some heads' attention on one prompt, in circuitsvis. A long prompt shows its last tokens."""
    example = run.examples[index]
    shown = slice(-DRAWN_TOKENS, None)
    (weights,) = run.on([example.tokens]).stream(*(pattern(layer, one, shown) for layer, one in heads))
    cut = f", its last {DRAWN_TOKENS} tokens" if len(example.tokens) > DRAWN_TOKENS else ""
    yield views.heading("What the heads attend to")
    yield f"The base prompt of pair {example.id}{cut}"
    stacked = torch.stack([one[:, 0, shown].cpu() for one in weights]).numpy()
    yield views.attention(example.words[shown], stacked, head_names(heads))


def pairs_table(base: Run, donor: Run) -> Any:
    """The pairs that were used, or the first of them, with the tokens that each span covers."""
    rows = list(map(_row, base.examples[:LISTED_PAIRS], donor.examples))
    header = ["pair", "base", "donor", "source", "target", "answers"]
    return views.table(header, rows, fold=f"{len(rows)} of {len(base)} pairs")


def _row(base: Example, donor: Example) -> tuple[str, ...]:
    texts = [one.text or "".join(one.words) for one in (base, donor)]
    sources = f"{_covered(base, 'source')} / {_covered(donor, 'source')}"
    entries = [base.columns[name] for name in ("base_answer", "donor_answer") if name in base.columns]
    answers = " / ".join(entry if isinstance(entry, str) else brief(entry) for entry in entries)
    return base.id, *texts, sources, _covered(base, "target"), answers


def _covered(example: Example, span: str) -> str:
    return repr("".join(example.words[position] for position in example.spans[span]))
