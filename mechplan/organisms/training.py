"""What the organisms' recipes share: a tokenizer of whole words, a seeded training loop, and saving."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerFast

PAD, BOS, EOS, UNKNOWN = "<pad>", "<bos>", "<eos>", "<unk>"
IGNORED = -100  # a label that cross-entropy leaves out
# A word with the space before it, or any other single character.
_PIECE = r" ?[A-Za-z]+(?:'[a-z]+)?| ?[^\sA-Za-z]|\s"


def word_tokenizer(texts: Iterable[str], special: Sequence[str] = (), **settings: Any) -> PreTrainedTokenizerFast:
    """One token for each word of `texts`, with its leading space, and for each digit, mark and newline.

    Decoding gives the text back exactly. Any other word is `<unk>`. `special` adds tokens such as
    "<think>", and `settings` (a `chat_template`) go to the tokenizer.
    """
    splitter = pre_tokenizers.Split(Regex(_PIECE), "isolated")
    pieces = {piece for text in texts for piece, _ in splitter.pre_tokenize_str(text)} | set(string.digits + " \n")
    vocabulary = dict.fromkeys([PAD, BOS, EOS, UNKNOWN, *special, *sorted(pieces)])
    inner = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(vocabulary)}, UNKNOWN))
    inner.pre_tokenizer, inner.decoder = splitter, decoders.Fuse()
    inner.add_special_tokens([PAD, BOS, EOS, UNKNOWN, *special])
    names = {"pad_token": PAD, "bos_token": BOS, "eos_token": EOS, "unk_token": UNKNOWN}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, **names, **settings)
    tokenizer.add_bos_token = True
    return tokenizer


def token_settings(tokenizer: PreTrainedTokenizerFast) -> dict[str, int]:
    """The entries of a model's configuration that follow from its tokenizer."""
    ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    return {"vocab_size": len(tokenizer), **ids}


def padded(rows: Iterable[Sequence[int]], fill: int = 0) -> Int[Tensor, "row pos"]:
    """Rows padded on the right, where a causal model needs no mask. Fill labels with `IGNORED`."""
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=fill)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Build and train a model in here: on the CPU, in float32, with gradients, whatever the caller has set.

    The caller's random state and settings come back afterwards.
    """
    dtype = torch.get_default_dtype()
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)


def fit(model: torch.nn.Module, loss: Callable[[int], Float[Tensor, ""]], steps: int, rate: float = 3e-3) -> None:
    """Minimise `loss(step)` with AdamW, under a short warm-up and a cosine decay."""
    optimiser = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(1, 20 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    model.train()
    with tqdm(range(steps), desc="Training", unit="step", leave=False, mininterval=1) as progress:
        for step in progress:
            optimiser.zero_grad()
            (value := loss(step)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            optimiser.step()
            schedule.step()
            progress.set_postfix(loss=f"{value.item():.3f}", refresh=False)
    model.eval()


def save(model: Any, tokenizer: PreTrainedTokenizerFast, folder: Path) -> None:
    """Write an ordinary Hugging Face folder."""
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
