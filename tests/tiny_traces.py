"""Decisions for tiny models, and forced answers computed the slow way."""

import random

import numpy as np
import tiny
import torch

from mechplan.studies.reasoning import Decision

OPTIONS = ("Mary", "John", "Tom and Sid", "cat")
FUSING = '") So: "'  # after a full stop, its first characters join that token
WORDS = [word.strip(",.") for word in tiny.TEXT.split()]


def tokenizer():
    return tiny.tokenizer(tiny.TEXT + ' sun.") So: "Mary "John "cat')


def decisions(count, seed=0, sentences=(1, 5)):
    draw = random.Random(seed)

    def sentence():
        return " ".join(draw.choices(WORDS, k=draw.randint(4, 7))) + "."

    return [
        Decision(
            sentence(),
            " ".join(sentence() for _ in range(draw.randint(*sentences))),
            OPTIONS,
            draw.choice(OPTIONS),
            str(number // 2),
            number % 2,
        )
        for number in range(count)
    ]


def encoded(agent, text):
    return list(agent.chat.encode(text)[0])


@torch.no_grad()
def separate_passes(forward, agent, decision):
    """The options' unnormalised probabilities, from one whole pass for each. `forward` maps tokens to logits."""
    text = agent.context(decision) + decision.text + agent.format.suffix
    start, scores = len(encoded(agent, text)), []
    for option in decision.options:
        tokens = torch.tensor([encoded(agent, text + option)])
        logs = forward(tokens)[0, start - 1 : -1].double().log_softmax(-1)
        scores.append(float(logs.gather(1, tokens[0, start:, None]).sum()))
    return np.exp(scores)
