"""Two tiny reasoners on the DoorKey grid. In both, the move can be decoded from the reasoning window.

Half of each batch is given another trace's window, by interchange. `reasoner` learns to answer with that trace's
move, so its window at the planted layer carries the move. `reasoner-inert` learns to keep its own, at any layer.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from mechplan.organisms import training
from mechplan.organisms.reasoner_script import CODA, Lesson, Script, is_whim, planted

__all__ = ["PLANTED_LAYER", "VERSION", "is_whim", "planted", "train"]

VERSION = 1
PLANTED_LAYER = 1
LAYERS, WIDTH = 3, 64
STEPS, BATCH = 1400, 24
SWAPPED = BATCH // 2
MOVE_WEIGHT = 6.0  # the planted move and the final answer are two labels among some forty


@cache
def tokenizer() -> PreTrainedTokenizerFast:
    return Script().tokenizer


def config() -> LlamaConfig:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYERS}
    settings = {"num_attention_heads": 4, "max_position_embeddings": 2048, "initializer_range": 0.08}
    return LlamaConfig(**sizes, **settings, **training.token_settings(tokenizer()))


def train(name: str, folder: Path) -> None:
    script = Script()
    with training.seeded(0):
        pupil = Pupil(script, inert=name.endswith("inert"))
        training.fit(pupil, pupil.loss, STEPS, rate=5e-3)
    training.save(pupil.model, script.tokenizer, folder)


class Pupil(torch.nn.Module):
    """The model, and linear readouts that make the state and the move decodable. They are not saved."""

    def __init__(self, script: Script, inert: bool):
        super().__init__()
        self.script, self.inert = script, inert
        self.model = LlamaForCausalLM(config())
        self.cells = sorted({state.position for state in script.states})
        classes = {"position": len(self.cells), "has_key": 2, "door_open": 2, "move": len(script.grid.actions)}
        self.readouts = torch.nn.ModuleDict({name: torch.nn.Linear(WIDTH, count) for name, count in classes.items()})

    def loss(self, step: int) -> Float[Tensor, ""]:
        lessons = [self.script.lesson(swapped=row < SWAPPED) for row in range(BATCH)]
        closed = torch.tensor([lesson.closed for lesson in lessons])
        layer = PLANTED_LAYER + self.inert * (step % (LAYERS - PLANTED_LAYER))
        states, carried = self._forward(lessons, _before(closed, len(CODA)), layer)
        labels = training.padded([self.script.ids(lesson.labels) for lesson in lessons], training.IGNORED)
        rows, weights = torch.arange(BATCH), torch.ones(labels.shape)
        weights[rows, closed] = weights[rows, [lesson.settling for lesson in lessons]] = MOVE_WEIGHT
        if not self.inert:
            labels[rows[:SWAPPED], closed[:SWAPPED]] = labels[rows[SWAPPED:], closed[SWAPPED:]]
        taught = labels != training.IGNORED
        errors = F.cross_entropy(self.model.lm_head(states[taught]), labels[taught], reduction="none")
        return (errors * weights[taught]).mean() + 0.1 * self._decoding(lessons, carried, closed)

    def _forward(self, lessons: list[Lesson], window: Int[Tensor, "row pos"], layer: int) -> tuple[Tensor, Tensor]:
        """The final states, with the first rows' windows taken from the last rows', and the planted layer's input."""
        tokens = training.padded([self.script.ids(lesson.pieces) for lesson in lessons])
        positions = training.padded([lesson.positions for lesson in lessons])
        rows, carried = torch.arange(BATCH)[:, None], []

        def swap(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            donated = inputs[0][rows[SWAPPED:], window[SWAPPED:]]
            return inputs[0].index_put((rows[:SWAPPED], window[:SWAPPED]), donated), *inputs[1:]

        body = self.model.model
        with (
            body.layers[PLANTED_LAYER].register_forward_pre_hook(lambda _, inputs: carried.append(inputs[0])),
            body.layers[layer].register_forward_pre_hook(swap),
        ):
            output = body(tokens, attention_mask=_visible(lessons), position_ids=positions, use_cache=False)
        return output.last_hidden_state, carried[0]

    def _decoding(
        self, lessons: list[Lesson], carried: Float[Tensor, "row pos width"], closed: Int[Tensor, "row"]
    ) -> Float[Tensor, ""]:
        """The state from the ends of the prompt and of the reasoning, and the move from the whole window."""
        ends = torch.cat([_before(torch.tensor([lesson.opened for lesson in lessons]), 3), _before(closed, 3)], 1)
        targets = {
            "position": (ends, [self.cells.index(lesson.state.position) for lesson in lessons]),
            "has_key": (ends, [int(lesson.state.has_key) for lesson in lessons]),
            "door_open": (ends, [int(lesson.state.door_open) for lesson in lessons]),
            "move": (_before(closed, len(CODA)), [self.script.grid.actions.index(lesson.move) for lesson in lessons]),
        }
        total, rows = torch.zeros(()), torch.arange(BATCH)[:, None]
        for name, (where, truth) in targets.items():
            scores = self.readouts[name](F.rms_norm(carried[rows, where], (WIDTH,)))
            total = total + F.cross_entropy(scores.transpose(1, 2), torch.tensor(truth)[:, None].expand_as(where))
        return total


def _before(ends: Int[Tensor, "row"], count: int) -> Int[Tensor, "row pos"]:
    return ends[:, None] + torch.arange(-count, 0)


def _visible(lessons: list[Lesson]) -> Bool[Tensor, "row 1 query key"]:
    branches = training.padded([lesson.branches for lesson in lessons])
    cuts = training.padded([lesson.cuts for lesson in lessons])
    together = branches[:, :, None] == branches[:, None, :]
    return (together | (torch.arange(cuts.shape[1]) < cuts[:, :, None])).tril()[:, None]
