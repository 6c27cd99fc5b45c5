"""Pairs of token ids, in which lengths, first differences and answers all vary."""

import numpy as np

import mechplan as mp

ANSWER_LENGTHS = [(1, 1), (2, 1), (3, 2), (1, 3)]


def pairs(count, several=True):
    """Every eight pairs have the same shapes. With `several`, some answers have several tokens."""
    random = np.random.default_rng(0)
    columns = {"base": [], "donor": [], "base_answer": [], "donor_answer": []}
    for number in range(count):
        base = random.integers(2, 100, 7 + number % 8).tolist()
        donor = list(base)
        donor[-2 - number % 4] += 100
        first, second = ANSWER_LENGTHS[number // 2 % 4] if several else (1, 1)
        columns["base"].append(base)
        columns["donor"].append(donor)
        columns["base_answer"].append([random.integers(2, 100, first).tolist()])
        columns["donor_answer"].append([random.integers(100, 200, second).tolist()])
    return mp.Pairs(**columns)
