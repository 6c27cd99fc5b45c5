"""Going on from each cut several times, to the end. Unlike a forced answer, that keeps the model on its own path."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

import mechplan as mp
from mechplan.studies.agents.agent import Agent, open_step
from mechplan.studies.agents.decisions import Decision
from mechplan.studies.agents.rollouts import TEMPERATURE, same_starts
from mechplan.studies.agents.sentences import commitment_index, spread
from mechplan.studies.reasoning.commitment import along, by_trajectory, median, settling
from mechplan.studies.reasoning.traces import Trace
from mechplan.toolkit import Estimate, Out, Sizes, nanmean

CUTS = 20
SAMPLES_AT_ONCE = 256


@dataclass(frozen=True, eq=False, repr=False)
class Resampled:
    """`answers` has each sample's answer, or None, at each of `cuts`, which are indices among the trace's cuts."""

    trace: Trace
    cuts: Sequence[int]
    answers: Sequence[Sequence[str | None]]

    @property
    def hits(self) -> Float[np.ndarray, "cut sample"]:
        """1 where a sample ends in the trace's own answer, and NaN where it gives none."""
        code = self.trace.code
        own = code(str(self.trace.decision.answer))
        return np.array([[np.nan if x is None else code(x) == own for x in row] for row in self.answers], dtype=float)

    @property
    def eventual(self) -> Float[np.ndarray, "cut"]:
        """Of the samples that answer, the share that end as the trace did."""
        return nanmean(self.hits)

    @property
    def importance(self) -> Float[np.ndarray, "sentence"]:
        """The change in `eventual` across each of `sentences`."""
        return np.diff(self.eventual)

    @property
    def sentences(self) -> list[str]:
        """The text from each cut to the next: one sentence, unless the trace has more of them than were resampled."""
        places = [self.trace.cuts[cut] for cut in self.cuts]
        return [self.trace.decision.text[start:stop] for start, stop in zip(places, places[1:], strict=False)]

    @property
    def leaders(self) -> Float[np.ndarray, "cut"]:
        """The code of each cut's commonest answer, or NaN. A tie goes to the earliest sample."""
        counts = [Counter(self.trace.code(x) for x in row if x is not None) for row in self.answers]
        return np.array([count.most_common(1)[0][0] if count else np.nan for count in counts], dtype=float)

    @property
    def commitment(self) -> int | None:
        """The trace's cut from which the commonest answer never changes. None where no sample answers."""
        answered = np.flatnonzero(np.isfinite(self.leaders))
        return self.cuts[answered[commitment_index(self.leaders[answered])]] if len(answered) else None

    def __repr__(self) -> str:
        return f"Resampled({self.trace.decision.name}: {self.eventual.round(2).tolist()})"


def resample(
    agent: Agent,
    traces: Sequence[Trace],
    samples: int = 8,
    *,
    cuts: int = CUTS,
    max_tokens: int = 1024,
    temperature: float = TEMPERATURE,
    seed: int = 0,
    out: Out = None,
) -> list[Resampled]:
    """Have `agent` go on to the end `samples` times, from the start of each of `traces` and from up to `cuts` cuts.

    Unlike a forced answer, that shows what the model would have said, and it costs far more. Each sample has up to
    `max_tokens`, at `temperature`, under `seed`. A trace's cuts share one pass over it. `out` is a folder to save in
    and resume from.

    Each trace's result has the samples' `answers` at each cut, and the share of them that end as the trace did
    (`eventual`). The `importance` of each of its `sentences` is the change in that share, and `commitment` is the cut
    from which the commonest answer never changes.

    >>> (found,) = reasoning.resample(agent, traces[:1], samples=2, max_tokens=4)
    >>> found.importance.shape
    (2,)
    """
    check_resampling(samples, cuts, temperature)
    sampling = mp.Sampling(max_tokens, samples, temperature, seed=seed)
    chosen = [[0, *spread(range(1, len(trace.cuts)), cuts)] for trace in traces]
    starts = [one for trace, own in zip(traces, chosen, strict=True) for one in _starts(agent, trace, own)]

    def write(some: Sequence[Decision], sampling: mp.Sampling) -> list[list[Any]]:
        run = agent.run(some, "", [f"{one.trajectory}/{one.step}/{len(one.text)}" for one in some])
        rooms = [Sizes.of(agent.model).context - len(example.tokens) for example in run.examples]
        if min(rooms) >= sampling.max_tokens:
            return run.generate(sampling)
        limits = [replace(sampling, max_tokens=min(room, sampling.max_tokens)) for room in rooms]
        return [run.subset([number]).generate(limit)[0] for number, limit in enumerate(limits)]

    def piece(some: Sequence[Decision]) -> dict[str, Any]:
        written = write(some, sampling)
        finished = np.array([[one.finished for one in row] for row in written])
        return {"responses": [list(map(str, row)) for row in written], "finished": finished}

    def check(some: Sequence[Decision], saved: dict[str, Any]) -> Any:
        firsts = [row[0] for row in saved["responses"]]
        return same_starts(lambda one, short: write([one], short)[0][0], some, firsts, replace(sampling, samples=1))

    name = f"resampled-{samples}x{cuts}"
    with open_step("resample", agent, starts, out, sampling) as work:
        found = work.map(name, piece, starts, size=max(1, SAMPLES_AT_ONCE // samples), label="Resampling", check=check)
    rows = zip(starts, found.get("responses", ()), found.get("finished", ()), strict=True)
    answers = iter([_answers(agent, *row) for row in rows])
    return [Resampled(trace, own, [next(answers) for _ in own]) for trace, own in zip(traces, chosen, strict=True)]


def check_resampling(samples: int, cuts: int, temperature: float) -> None:
    if samples < 2 or cuts < 1 or not temperature > 0:
        raise mp.InputError(
            f"Resampling takes 2 or more samples, 1 or more cuts and a temperature above 0: found {samples}, {cuts} "
            f"and {temperature}."
        )


def resampled_figures(resampled: Sequence[Resampled], seed: int = 0) -> dict[str, Any]:
    """Commitment by resampling, beside that of the forced answers at the same cuts, and the sentences' importance."""
    intervals = by_trajectory([one.trace for one in resampled], seed)
    rows = [_compared(one) for one in resampled]
    each = {name: np.array([row[name] for row in rows], dtype=float).T for name in rows[0]}

    def change(values: np.ndarray, most: float = 1) -> Estimate:
        return intervals.within(intervals.mean(values), -most, most, values)

    return {
        "median": median(intervals, each["commitment"]),
        "forced_median": median(intervals, each["forced"]),
        "minus_forced": change(each["commitment"] - each["forced"]),
        "minus_shuffled": change(each["commitment"] - each["shuffled"]),
        "agreement": intervals.rate(each["agreement"]),
        "unanswered": intervals.rate(each["unanswered"]),
        "along": {"eventual": intervals.rate(each["along"]), "forced": intervals.rate(each["forced_along"])},
        "importance": {
            "top": change(each["top"]),
            "others": change(each["others"]),
            "difference": change(each["top"] - each["others"], 2),
        },
    }


def _starts(agent: Agent, trace: Trace, cuts: Sequence[int]) -> list[Decision]:
    """A cut inside a token, as between "." and a newline in many tokenizers, would take the model off its path."""
    decision = trace.decision
    ends = [*agent.token_starts(decision)[1], len(decision.text)]
    return [decision.cut(ends[trace.tokens[cut]] if cut else 0) for cut in cuts]


def _answers(agent: Agent, start: Decision, responses: Sequence[str], finished: Sequence[bool]) -> list[str | None]:
    """An answer that is none of the options is an answer still: leaving it out would flatter the rest."""
    found: list[str | None] = []
    for text, ended in zip(responses, finished, strict=True):
        begun = replace(start, finished=bool(ended))
        answer = agent.answered(begun, start.text + text).answer
        found.append(answer or agent.answered(replace(begun, options=()), start.text + text).answer)
    return found


def _compared(one: Resampled) -> dict[str, Any]:
    trace = one.trace
    answered = np.isfinite(one.leaders)
    cuts = np.array(one.cuts)[answered]
    shares = trace.shares[cuts]
    forced = np.array([trace.code(trace.options[index]) for index in trace.preferred[cuts]])
    ours, shuffled = settling(one.leaders[answered], shares) if len(cuts) > 1 else (np.nan, [np.nan])
    top, others = _top_sentence(one.hits)
    every = trace.shares[list(one.cuts)]
    return {
        "commitment": ours,
        "shuffled": np.mean(shuffled),
        "forced": shares[commitment_index(forced)] if len(cuts) > 1 else np.nan,
        "agreement": nanmean(forced == one.leaders[answered]),
        "unanswered": np.isnan(one.hits).mean(),
        "along": along(every, one.eventual),
        "forced_along": along(every, trace.eventual[list(one.cuts)] + 0 * one.eventual),
        "top": top,
        "others": others,
    }


def _top_sentence(hits: Float[np.ndarray, "cut sample"]) -> tuple[float, float]:
    """Half of the samples choose the top sentence. The rest give its importance, and the other sentences' mean."""
    choosing, reporting = (np.diff(nanmean(hits[:, half::2])) for half in (0, 1))
    known = np.isfinite(choosing + reporting)
    if known.sum() < 2:
        return np.nan, np.nan
    is_top = choosing[known] == choosing[known].max()
    rest = reporting[known] if is_top.all() else reporting[known][~is_top]
    return reporting[known][is_top].mean(), rest.mean()
