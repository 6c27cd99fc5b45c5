"""Write pairs for the greater-than task of Hanna et al. (2023), with sets of years as their answers.

python scripts/greater_than.py years.csv
mechplan discover years.csv --metric prob_diff
"""

import argparse
import itertools
import random

import pandas as pd
from transformers import AutoTokenizer

EVENTS = ["war", "siege", "feud", "famine", "reign", "voyage", "truce", "revolt", "drought", "trial", "exile", "boom"]
YEARS = [f"{year:02}" for year in range(100)]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path")
parser.add_argument("--count", type=int, default=48)
parser.add_argument("--model", default="openai-community/gpt2")
arguments = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(arguments.model)


def splits_at_century(century: int, year: int) -> bool:
    """A common year is one token, and the model has then never seen it follow its century."""
    pieces = tokenizer.encode(f" {century}{YEARS[year]}", add_special_tokens=False)
    return [tokenizer.decode(piece) for piece in pieces] == [f" {century}", YEARS[year]]


def row(event: str, century: int, year: int) -> dict:
    base, donor = (f"The {event} lasted from the year {century}{YEARS[one]} to the year {century}" for one in (year, 1))
    return {"base": base, "donor": donor, "base_answer": YEARS[year + 1 :], "donor_answer": YEARS[: year + 1]}


dates = itertools.product(range(11, 18), range(2, 99))
usable = [
    (century, year) for century, year in dates if splits_at_century(century, year) and splits_at_century(century, 1)
]
draw = random.Random(0)
rows = [row(draw.choice(EVENTS), *date) for date in draw.sample(usable, arguments.count)]
pd.DataFrame(rows).to_csv(arguments.path, index=False)
