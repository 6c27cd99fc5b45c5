"""The logit lens as a picture: the likeliest next token, by layer and position."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechplan import views
from mechplan.core.positions import Position, as_span
from mechplan.core.selection import checked_layers
from mechplan.core.sites import logits
from mechplan.core.units import lens
from mechplan.results.report import Report

if TYPE_CHECKING:
    from mechplan.engine.run import Run

MOST_POSITIONS = 16
TOKENS = 5


def report(run: Run, pos: Position, layers: Iterable[int] | None) -> Report:
    """For a run of one example."""
    (example,) = run.examples
    chosen = checked_layers(layers, run.session.adapter.layers)
    positions = list(example.positions(as_span(slice(-MOST_POSITIONS, None) if pos is None else pos)))
    sites = [*(lens(layer, positions) for layer in chosen), logits(positions)]
    ((chances, ids),) = run.download(*sites, reduce=_likeliest)
    words = np.vectorize(lambda token: example.encoder.decode_after(example.tokens[-1:], [int(token)]), "O")(ids)
    rows = [*map(str, chosen), "output"]
    columns = [f"{position} {example.words[position]}" for position in positions]
    figure = views.token_map(words, chances, rows, columns, title="The likeliest next token, through the logit lens")
    summary = {"layers": [*chosen, "output"], "positions": positions, "tokens": words, "probabilities": chances}
    finding = f"After {example.words[positions[-1]]!r}, the model's likeliest token is {words[-1, -1, 0]!r}."
    shown = [
        (row, repr(word), chance)
        for row, word, chance in zip(rows, words[:, -1, 0], chances[:, -1, 0].tolist(), strict=True)
    ]
    last = views.table(["Entering layer", "token", "probability"], shown, console=True, fold="At the last position")
    return Report("The logit lens", [figure, last], finding=finding, summary=summary)


def _likeliest(*scores: Float[Tensor, "pos vocab"]) -> list[Tensor]:
    best = [one.softmax(-1).topk(min(TOKENS, one.shape[-1])) for one in scores]
    return [torch.stack([one.values for one in best]), torch.stack([one.indices for one in best]).float()]
