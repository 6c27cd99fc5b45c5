"""Whether a table's answers were read as they were meant.

"339" may be text or a token id, and "Paris" may lack its space. They are scored as given, and the model is asked about
the other readings on a few rows. A table gets one warning at most, however many runs use it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mechplan.core.errors import InputError, brief, warn
from mechplan.core.faults import counted
from mechplan.core.metrics import Answers, Readable
from mechplan.core.prompts import Prompts
from mechplan.core.sites import logits
from mechplan.core.tokens import Example, Tokens

if TYPE_CHECKING:
    from mechplan.engine.run import Run

T = TypeVar("T")

SAMPLED_ROWS = 12
SAMPLED_ANSWERS = 6
FAR_LIKELIER = 3.0  # nats, or about 20 times
UNLIKELY_RANK = 200
TOY_VOCABULARY = 2000  # or fewer tokens, among which a rank says little


class Reading(NamedTuple):
    """`of` gives an answer's other meaning after an example's prompt, or None."""

    of: Callable[[Any, Example], Any]
    words: str


def _as_id(answer: Any, example: Example) -> int | None:
    is_number = isinstance(answer, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", answer)
    return int(answer) if is_number and int(answer) < len(example.encoder.tokenizer) else None


def _as_text(answer: Any, example: Example) -> str | None:
    return str(answer) if isinstance(answer, Integral) else None


def _spaced(answer: Any, example: Example) -> str | None:
    is_bare = isinstance(answer, str) and answer[0].isalnum() and not (example.text or " ")[-1].isspace()
    return f" {answer}" if is_bare else None


def _as_spaced_text(answer: Any, example: Example) -> str | None:
    return _spaced(_as_text(answer, example), example)


_TO_TEXT = "Give them as text, as {meant}, in a column whose name doesn't end in _id or _idx."
READINGS = (
    Reading(
        _as_id,
        "are scored as text, but look like the token ids of {meant}, which the model finds far likelier. "
        "If they are ids, end their columns' names in _id (--rename {renames}), or in Python give integers.",
    ),
    Reading(
        _spaced,
        "are scored as typed, but the model finds them far likelier with a leading space. Write them as {meant}.",
    ),
    Reading(_as_text, "are scored as token ids, but the model finds those numbers far likelier as text. " + _TO_TEXT),
    Reading(
        _as_spaced_text,
        "are scored as token ids, but the model finds those numbers far likelier as text, after a space. " + _TO_TEXT,
    ),
)


def answer_columns(reads: Iterable[Readable]) -> tuple[str, ...]:
    """The base's column comes before the donor's."""
    return tuple(sorted({name for read in reads if isinstance(read, Answers) for name in read.columns}))


def look_at_answers(run: Run, reads: Iterable[Readable]) -> None:
    origin = run.examples[0].origin
    columns = answer_columns(reads)
    if origin is None or not columns or run.examples[0].encoder.tokenizer is None:
        return
    model = str(run.session.adapter.describe()["model"])
    if model in origin.warned:
        return
    seen = origin.looked_at.setdefault(model, set())
    # A row's answers are weighed after one of its prompts, but they may run into the last word of either.
    unweighed = [one for one in run.examples if (one.id, columns) not in seen]
    unseen = [one for one in run.examples if (one.id, columns, one.tokens[-1]) not in seen]
    seen.update(key for one in unseen for key in ((one.id, columns), (one.id, columns, one.tokens[-1])))
    if doubt := _asked(run, unweighed, columns) or _fusing(run, unseen, columns):
        origin.warned.add(model)
        warn(doubt)


def _asked(run: Run, examples: Sequence[Example], columns: Sequence[str]) -> str:
    try:
        return _likelier(run, examples, columns) or _foreign_ids(run, examples, columns)
    except (InputError, RuntimeError, IndexError):
        return ""  # another reading may pass the context, or a user's hook want its own batch; advice stops no run


def _given(example: Example, columns: Sequence[str]) -> list[Any]:
    return [answer for name in columns for answer in example.given(name)]


def _fusing(run: Run, examples: Sequence[Example], columns: Sequence[str]) -> str:
    found = [(one, answer) for one in examples if (answer := next(filter(None, map(one.fusing, columns)), None))]
    return found[0][0].fusing_words(found[0][1]) + counted(len(found), len(run)) if found else ""


def _likelier(run: Run, examples: Sequence[Example], columns: Sequence[str]) -> str:
    found = []
    for reading in READINGS:
        rows = [one for one in examples if any(reading.of(x, one) is not None for x in _given(one, columns))]
        sample = _spread(rows, SAMPLED_ROWS)
        gains = _gains(run, sample, columns, reading) if rows else np.zeros(1)
        if (gains > FAR_LIKELIER).mean() >= 0.5:
            first = sample[int((gains > FAR_LIKELIER).argmax())]
            found.append((gains.mean(), _words(first, columns, reading) + _written_so(len(rows), len(run))))
    return max(found)[1] if found else ""


def _changes(example: Example, columns: Sequence[str], reading: Reading) -> list[tuple[Any, Any]]:
    """Some answers as they were given, each with its other meaning."""
    both = [(answer, reading.of(answer, example)) for answer in _given(example, columns)]
    return _spread([(given, other) for given, other in both if other is not None], SAMPLED_ANSWERS)


def _gains(run: Run, sample: Sequence[Example], columns: Sequence[str], reading: Reading) -> Float[np.ndarray, "row"]:
    """How much likelier each row's answers are under the other reading, in nats."""
    changes = [_changes(one, columns, reading) for one in sample]
    tokens = [[one.tokenised(x) for both in own for x in both] for one, own in zip(sample, changes, strict=True)]
    probe = run.on(Prompts([one.tokens for one in sample], columns={"both": tokens}))
    totals = [scores.view(-1, 2).logsumexp(0) for scores in probe.read(Answers(("both",)))]
    return np.array([float(other - given) for given, other in totals])


def _words(example: Example, columns: Sequence[str], reading: Reading) -> str:
    given, others = zip(*_changes(example, columns, reading)[:2], strict=True)
    meant = ["".join(example.answer_words(example.tokenised(other))) for other in others]
    names = example.origin.names if example.origin else {}
    renames = ",".join(f"{names.get(name, name)}={name}_id" for name in columns)
    words = reading.words.format(meant=_quoted(meant), renames=renames)
    return f"{example.where}: answers such as {_quoted(given)} {words}"


def _written_so(count: int, total: int) -> str:
    return f" {count:,} of the {total:,} rows are written so." if total > 1 else ""


def _foreign_ids(run: Run, examples: Sequence[Example], columns: Sequence[str]) -> str:
    rows = [one for one in examples if all(isinstance(answer, Integral) for answer in _given(one, columns))]
    if not rows or run.session.adapter.vocab <= TOY_VOCABULARY:
        return ""
    sample = _spread(rows, SAMPLED_ROWS)
    answers = [[answer for name in columns for answer in one.answers(name)] for one in sample]
    rank = np.median([best_ranked(*both)[0] for both in zip(next_logits(run, sample), answers, strict=True)])
    if rank <= UNLIKELY_RANK:
        return ""
    ids = answers[0][:2]
    words = _quoted(["".join(sample[0].answer_words(one)) for one in ids])
    return (
        f"{sample[0].where}: the token ids {brief([one[0] for one in ids])} mean {words} to this model, and a row's "
        f"best answer ranks about {rank:,.0f} among its next tokens. If the ids are another tokenizer's, give the "
        f"answers as text.{_written_so(len(rows), len(run))}"
    )


def next_logits(run: Run, examples: Sequence[Example]) -> list[Float[Tensor, "vocab"]]:
    """After each prompt, with no edits."""
    return [scores[-1].cpu() for scores in run.on([one.tokens for one in examples]).read(logits())]


def best_ranked(scores: Float[Tensor, "vocab"], answers: Sequence[Tokens]) -> tuple[int, Tokens]:
    """The answer whose first token is likeliest, after that token's rank. The top one is 1."""
    best = answers[int(scores[[answer[0] for answer in answers]].argmax())]
    return 1 + int((scores > scores[best[0]]).sum()), best


def shown(words: Iterable[str]) -> str:
    """Tokens with a bar between them, and no character that a terminal would act on."""
    return "|".join(word if word.isprintable() else repr(word)[1:-1] for word in words)


def _quoted(answers: Iterable[Any]) -> str:
    return " and ".join(json.dumps(x, ensure_ascii=False) if isinstance(x, str) else str(x) for x in answers)


def _spread(entries: Sequence[T], most: int) -> list[T]:
    return [entries[i] for i in np.linspace(0, len(entries) - 1, min(most, len(entries))).round().astype(int)]
