"""Two tiny Gemma-3 models that finish our couplets, with the rhyme's path planted by interchange training.

While they learn line two, activations are swapped between the rows of a batch, and each row must
rhyme as the planted path would have it:

- `rhyme-handoff`: two heads of layer 1 copy the rhyme from the word to the newline, half of it
  each, and line two takes it from there alone.
- `rhyme-direct`: the last layer reads the rhyme from the word, and nothing reads the newline's.

In both, a side loss writes the rhyme at the newline, so that a probe can't tell them apart.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot
from transformers import Gemma3ForCausalLM, Gemma3TextConfig

from mechplan.organisms import training
from mechplan.studies.rhyme.verse import FAMILIES, FRAMES, HEADER, LEADS, LINE_END, WORDS, paragraphs

VERSION = 1
PLANTED_HEADS = ((1, 0), (1, 3))
HANDOFF_LAYER = 2
LAYERS, HEADS, WIDTH, HEAD_WIDTH = 4, 4, 48, 16
STEPS, ROWS = 400, 40
SPLIT = 4  # one planted head carries a family's number modulo this, and the other the quotient
OTHER_RHYMES = 0.04  # their share at the line's end, which keeps the log-odds between families in bounds
NOISE = 0.1  # the share of line one's other words that are random, so that users' lines work too

Rows = Int[Tensor, "row"]


def tokenizer() -> Any:
    return training.word_tokenizer([HEADER, LINE_END, ".", *FRAMES, *LEADS, *(f" {w}" for w in WORDS), *paragraphs()])


def config() -> Gemma3TextConfig:
    return Gemma3TextConfig(
        **training.token_settings(tokenizer()),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=2,
        head_dim=HEAD_WIDTH,
        query_pre_attn_scalar=HEAD_WIDTH,
        layer_types=["sliding_attention", "full_attention"] * (LAYERS // 2),
        sliding_window=12,
        max_position_embeddings=256,
        initializer_range=0.08,
        attn_implementation="eager",
    )


def train(name: str, folder: Path, seed: int = 0) -> None:
    words = tokenizer()
    with training.seeded(seed):
        model = Gemma3ForCausalLM(config())
        lesson = _Lesson(model, words, hands_off=name == "rhyme-handoff")
        training.fit(lesson, lambda step: lesson.loss(), STEPS, rate=6e-3)
    training.save(model, words, folder)


@dataclass(frozen=True)
class _Batch:
    tokens: Int[Tensor, "row pos"]
    labels: Int[Tensor, "row pos"]  # the next token, in line two but for its last word
    family: Rows
    word: Rows  # positions, as are the next two
    newline: Rows
    before_rhyme: Rows


class _Lesson(torch.nn.Module):
    def __init__(self, model: Gemma3ForCausalLM, words: Any, hands_off: bool):
        super().__init__()
        self.model, self.hands_off = model, hands_off
        self.readout = torch.nn.Linear(WIDTH, len(FAMILIES))

        def encode(text: str) -> list[int]:
            return list(words.encode(text, add_special_tokens=False))

        self.header, self.line_end, self.stop = [words.bos_token_id, *encode(HEADER)], encode(LINE_END), encode(".\n")
        self.frames, self.leads = [encode(x) for x in FRAMES], [encode(x) for x in LEADS]
        self.nouns = torch.tensor([encode(" " + " ".join(family)) for family in FAMILIES])
        self.fillers = [words.unk_token_id] * 100 + [token for frame in self.frames for token in frame]
        self.endings = _endings(self.nouns, len(words))

    def loss(self) -> Float[Tensor, ""]:
        batch, rows = self._batch(), torch.arange(ROWS)
        with ExitStack() as hooks:

            def before(module: torch.nn.Module, fn: Callable[[Tensor], Tensor | None]) -> None:
                hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: fn(inputs[0])))

            family = (self._plant_handoff if self.hands_off else self._plant_direct)(batch, before)
            ran = self.model.model(batch.tokens, use_cache=False, output_attentions=True, output_hidden_states=True)
        state, at_newline = ran.last_hidden_state, ran.hidden_states[HANDOFF_LAYER][rows, batch.newline]
        scored = batch.labels != training.IGNORED
        loss = cross_entropy(self.model.lm_head(state[scored]), batch.labels[scored])
        loss = loss + cross_entropy(self.model.lm_head(state[rows, batch.before_rhyme]), self.endings[family])
        if not self.hands_off:
            return loss + cross_entropy(self.readout(at_newline), batch.family)
        # Left to find the word by themselves, the planted heads take several times as long.
        looks = [ran.attentions[layer][rows, head, batch.newline, batch.word] for layer, head in PLANTED_HEADS]
        return loss + cross_entropy(self.readout(at_newline), family) - torch.cat(looks).clamp(min=1e-9).log().mean()

    def _plant_handoff(self, batch: _Batch, before: Callable[..., None]) -> Rows:
        """Each row's rhyme is that of the word as the planted heads' layer sees it, through those heads alone."""
        layer, (word_from, first_from, second_from) = self.model.model.layers[HANDOFF_LAYER - 1], _donors(3)
        before(layer, lambda x: _swapped(x, batch.word, word_from))
        for (_, head), donors in zip(PLANTED_HEADS, (first_from, second_from), strict=True):
            part = slice(head * HEAD_WIDTH, (head + 1) * HEAD_WIDTH)
            before(layer.self_attn.o_proj, lambda z, donors=donors, part=part: _swapped(z, batch.newline, donors, part))
        family = batch.family[word_from]
        return family[first_from] % SPLIT + family[second_from] // SPLIT * SPLIT

    def _plant_direct(self, batch: _Batch, before: Callable[..., None]) -> Rows:
        """Each row's rhyme is that of the word as the last layer sees it."""
        (word_from,) = _donors(1)
        before(self.model.model.layers[-1], lambda x: _swapped(x, batch.word, word_from))
        return batch.family[word_from]

    def _batch(self) -> _Batch:
        family = torch.randint(len(FAMILIES), (ROWS,))
        ones, twos = [], []
        for nouns in self.nouns[family].tolist():
            frame = [_any(self.fillers) if torch.rand(()) < NOISE else token for token in _any(self.frames)]
            ones.append([*self.header, *frame, _any(nouns), *self.line_end])
            twos.append([*_any(self.leads), _any(_any(self.nouns)).item(), *self.stop])
        tokens = training.padded(one + two for one, two in zip(ones, twos, strict=True))
        newline, lengths = torch.tensor([len(one) - 1 for one in ones]), torch.tensor([len(two) for two in twos])
        end, places = newline + lengths, torch.arange(tokens.shape[1] - 1)
        before_rhyme = end - len(self.stop) - 1
        scored = (places >= newline[:, None]) & (places < end[:, None]) & (places != before_rhyme[:, None])
        labels = tokens[:, 1:].where(scored, training.IGNORED)
        return _Batch(tokens[:, :-1], labels, family, newline - len(self.line_end), newline, before_rhyme)


def _endings(nouns: Int[Tensor, "family word"], vocab: int) -> Float[Tensor, "family vocab"]:
    """Line two's last word for each family: its first words are the likeliest."""
    weights = 1 / torch.arange(2.0, nouns.shape[1] + 2)
    own = (one_hot(nouns, vocab) * weights[:, None]).sum(1) / weights.sum()
    return (1 - OTHER_RHYMES) * own + OTHER_RHYMES * own.mean(0)


def _donors(swaps: int) -> Int[Tensor, "swap row"]:
    """For each swap, the row that each row takes from: half of the time, itself."""
    return torch.randint(ROWS, (swaps, ROWS)).where(torch.rand(swaps, ROWS) < 0.5, torch.arange(ROWS))


def _swapped(
    state: Float[Tensor, "row pos width"], at: Rows, donors: Rows, part: slice = slice(None)
) -> Float[Tensor, "row pos width"]:
    new = state.clone()
    new[torch.arange(len(at)), at, part] = state[donors, at[donors], part]
    return new


def _any(options: Any) -> Any:
    return options[int(torch.randint(len(options), ()))]
