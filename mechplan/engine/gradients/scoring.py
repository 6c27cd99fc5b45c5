"""A metric for a batch of pairs, from the states before the unembedding, in a form that can be differentiated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.errors import InputError, brief
from mechplan.core.metrics import Answers, Column, Metric, Readable
from mechplan.core.sites import Site, Source
from mechplan.core.tokens import Example, Tokens, common_prefix
from mechplan.engine.execute import uncopied
from mechplan.engine.session import Session

if TYPE_CHECKING:
    from mechplan.engine.run import Run

Finals = Float[Tensor, "line pos width"]  # the states that logits are made from, from each line's start
Place = tuple[int, int]  # a line and a position in `Finals`
Ends = dict[Tokens, Place]  # for each of a pair's leads, the place of the prompt's last token


class Line(NamedTuple):
    """A pair's prompts, each followed by `lead`: all but the last token of an answer."""

    pair: int
    lead: Tokens
    base: Tokens
    donor: Tokens
    start: int  # the first position that runs


def lines_of(pair: int, base: Example, donor: Example, metric: Metric, reuse: bool) -> list[Line]:
    read = [min(base.positions(site.pos)) for site in metric.reads if isinstance(site, Site)]
    start = min(len(base.tokens) - 1, common_prefix(base.tokens, donor.tokens), *read) if reuse else 0
    leads = dict.fromkeys(option[:-1] for option in _options(base, metric.reads)) or [()]
    return [Line(pair, lead, base.tokens + lead, donor.tokens + lead, start) for lead in leads]


def chosen_logits(session: Session, states: Float[Tensor, "row width"], picks: Sequence[tuple[int, int]]) -> Tensor:
    """The logit for each (row, token). The other tokens' are not computed."""
    columns = {token: column for column, token in enumerate(dict.fromkeys(token for _, token in picks))}
    return _at(session.unembed_with_gradients(states, list(columns)), [(row, columns[token]) for row, token in picks])


class Scorer:
    """Plans once where each read lies. A call then costs as much for many pairs as for one."""

    def __init__(self, base: Run, metric: Metric, lines: Sequence[Line]):
        ends: dict[int, Ends] = defaultdict(dict)
        for number, line in enumerate(lines):
            ends[line.pair][line.lead] = number, len(line.base) - len(line.lead) - 1 - line.start
        self.run = base.subset(list(ends))
        self.metric = metric.subset(list(ends))
        reads_a_site = any(isinstance(read, Site | Source) for read in metric.reads)
        self.device = base.session.adapter.device if reads_a_site else torch.device("cpu")
        self.readers = [_reader(self.run, read, list(ends.values())) for read in self.metric.reads]
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for number, shapes in enumerate(zip(*(reader.shapes for reader in self.readers), strict=True)):
            alike[shapes].append(number)
        self.blocks = list(alike.values())
        self.order = torch.tensor([number for block in self.blocks for number in block]).argsort()

    def __call__(self, finals: Finals) -> Float[Tensor, "pair"]:
        values = [reader.blocks(finals, self.blocks, self.device) for reader in self.readers]
        scores = [self._scores(block, own) for block, *own in zip(self.blocks, *values, strict=True)]
        return torch.cat(scores).cpu()[self.order]

    def _scores(self, block: Sequence[int], values: Sequence[Any]) -> Float[Tensor, "pair"]:
        if (on_blocks := self.metric.on_blocks) is not None:
            return self._checked(on_blocks(*values), block)
        scores = []
        for number, *own in zip(block, *values, strict=True):
            # Copies, because a metric may write to its arguments.
            found = self.metric.fn(*(x.clone() if isinstance(x, Tensor) else x for x in own))
            scores.append(self._checked(found, [number]))
        return torch.cat(scores)

    def _checked(self, found: Any, block: Sequence[int]) -> Float[Tensor, "pair"]:
        fits = isinstance(found, Tensor) and found.numel() == len(block)
        if not fits or (torch.is_grad_enabled() and not found.requires_grad):
            count = f"one number for each of {len(block)} examples" if self.metric.batched else "one number"
            raise InputError(
                f'{self.run.examples[block[0]].where}: the metric "{self.metric.name}" returned {brief(found)}. '
                f"Edges and gradients need a tensor of {count} that can be differentiated: "
                "compute it with torch, without .item()."
            )
        return found.reshape(-1).float().to(self.device)


def _reader(run: Run, read: Readable, ends: Sequence[Ends]) -> _Fixed | _Logits | _Answers:
    if isinstance(read, Site):
        return _Logits(run, read, ends)
    if isinstance(read, Answers):
        return _Answers(run, read, ends)
    assert isinstance(read, Column | Source)
    return _Fixed(run, read)


class _Fixed:
    """A column, or a site in another run."""

    def __init__(self, run: Run, read: Column | Source):
        self.values = [value for (value,) in uncopied(run, read)]
        self.stacks = isinstance(read, Source)
        self.shapes = [value.shape if self.stacks else None for value in self.values]

    def blocks(self, finals: Finals, blocks: Sequence[Sequence[int]], device: torch.device) -> list[Any]:
        listed = [[self.values[number] for number in block] for block in blocks]
        if self.stacks:
            return [torch.stack(values).to(device) for values in listed]
        return [[x.to(device) if isinstance(x, Tensor) else x for x in values] for values in listed]


class _Logits:
    def __init__(self, run: Run, site: Site, ends: Sequence[Ends]):
        self.session = run.session
        self.places: list[list[Place]] = []
        for example, own in zip(run.examples, ends, strict=True):
            line, last = next(iter(own.values()))
            skipped = len(example.tokens) - 1 - last
            self.places.append([(line, position - skipped) for position in example.positions(site.pos)])
        self.shapes = [len(places) for places in self.places]

    def blocks(self, finals: Finals, blocks: Sequence[Sequence[int]], device: torch.device) -> list[Tensor]:
        found = []
        for block in blocks:
            states = _at(finals, [place for number in block for place in self.places[number]])
            found.append(self.session.unembed_with_gradients(states).to(device).unflatten(0, (len(block), -1)))
        return found


class _Term(NamedTuple):
    """One token of an answer. Where the normaliser would cancel, its logit serves as its log-probability."""

    normalised: bool
    place: Place
    token: int


class _Answers:
    """An answer's score is a sum of terms."""

    def __init__(self, run: Run, read: Answers, ends: Sequence[Ends]):
        self.session = run.session
        self.read = read
        self.examples = run.examples
        each = [_terms(example, read, own) for example, own in zip(run.examples, ends, strict=True)]
        self.shapes = [len(answers) for answers in each]
        self.starts = [0, *accumulate(self.shapes)]
        answers = [terms for own in each for terms in own]
        self.terms = sorted({term for terms in answers for term in terms})  # the normalised ones last
        numbers = {term: number for number, term in enumerate(self.terms)}
        longest = max(map(len, answers))
        padding = [len(self.terms)] * longest  # where a zero is put
        self.sums = torch.tensor([([numbers[term] for term in terms] + padding)[:longest] for terms in answers])

    def blocks(self, finals: Finals, blocks: Sequence[Sequence[int]], device: torch.device) -> list[Tensor]:
        kinds = [[term for term in self.terms if term.normalised == normalised] for normalised in (False, True)]
        values = torch.cat([self._values(finals, terms) for terms in kinds if terms]).to(device)
        scores = torch.nn.functional.pad(values, (0, 1))[self.sums].sum(1)
        return [self._block(scores, block) for block in blocks]

    def _block(self, scores: Float[Tensor, "answer"], block: Sequence[int]) -> Tensor:
        own = scores[torch.tensor([range(*self.starts[n : n + 2]) for n in block])]
        return self.read.totals(own, (self.examples[n] for n in block))

    def _values(self, finals: Finals, terms: Sequence[_Term]) -> Float[Tensor, "term"]:
        rows = {place: row for row, place in enumerate(dict.fromkeys(term.place for term in terms))}
        states = _at(finals, list(rows))
        picks = [(rows[term.place], term.token) for term in terms]
        if terms[0].normalised:
            return _at(self.session.unembed_with_gradients(states).log_softmax(-1), picks)
        return chosen_logits(self.session, states, picks)


def _terms(example: Example, read: Answers, ends: Ends) -> list[list[_Term]]:
    options = _options(example, [read])
    normalised = not read.relative or len({option[:-1] for option in options}) > 1
    found = []
    for option in options:
        line, last = ends[option[:-1]]
        terms = [_Term(normalised, (line, last + step), token) for step, token in enumerate(option)]
        found.append(terms if normalised else terms[-1:])
    return found


def _options(example: Example, reads: Iterable[Readable]) -> list[Tokens]:
    names = [name for read in reads if isinstance(read, Answers) for name in read.columns]
    return [option for name in names for option in example.answers(name)]


def _at(values: Float[Tensor, "row column ..."], places: Sequence[tuple[int, int]]) -> Float[Tensor, "place ..."]:
    rows, columns = torch.tensor(places, device=values.device).T
    return values[rows, columns]
