"""Where a linear probe can read the word that the model will end line two with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from einops import rearrange
from jaxtyping import Float, Int

import mechplan as mp
from mechplan.studies.rhyme import judge, lookahead
from mechplan.studies.rhyme.couplets import Couplet
from mechplan.studies.rhyme.prompts import OFFSETS, POSITIONS, row
from mechplan.studies.rhyme.sections import Section, Study
from mechplan.toolkit import Chat, Estimate, HeldOutProbe, Intervals, Sizes, curves, heading, split, table

PLACES = ("word", "newline", *(f"+{offset}" for offset in OFFSETS))
SCORES = ("top_1", "top_5", "rhyme")
SHARES = (4, 1, 1)  # to fit, to choose layers, and to report
FEWEST_WORDS = 12
PIECE_LINES = 200
PIECE_LAYERS = 4
PIECE_BYTES = 2**30
BASELINES = {
    "shuffled": "newline probe, fitted to shuffled labels",
    "commonest": "the commonest ending",
    "rhyme_lookup": "lookup: fitted lines with the same rhyme",
    "word_lookup": "lookup: other lines with the same last word",
}

Scores = Float[np.ndarray, "*cell score example"]


@dataclass(frozen=True)
class Endings:
    """First lines, each followed by line two's first tokens. No last word of line one is in two `parts`."""

    run: mp.Run
    words: list[str]
    answers: np.ndarray
    parts: Sequence[Int[np.ndarray, "example"]]


def analyse(study: Study, lines: Sequence[Couplet], theirs: bool) -> Section:
    written = _write(study, lines)
    data = _endings(study, lines, written)
    facts = {"lines": len(lines), "usable_lines": len(written), "source": "given" if theirs else "ours"}
    told = (
        f"The model finished {len(lines)} of {'the given' if theirs else 'our'} first lines greedily. "
        f"In {len(written)}, line two ends in a known word that comes after its first {len(OFFSETS)} tokens."
    )
    if data is None:
        parts = [heading("Probes"), told, "That is too few, or their endings too alike, to fit and test a probe."]
        return Section(parts, facts={"probes": {**facts, "decodable": None}})
    section = _sweep(study, data)
    control = lookahead.analyse(study, section.facts["best_layer"]["newline"])
    return Section(
        [heading("Probes"), told, *section.parts, *control.parts],
        {"probes": section.figures | control.figures},
        {"probes": facts | section.facts | control.facts},
        section.results,
    )


def _write(study: Study, lines: Sequence[Couplet]) -> list[dict[str, Any]]:
    finish = partial(_greedy, study.base, study.sampling)
    return study.work.map("greedy", finish, lines, size=PIECE_LINES, label="Finishing couplets", check=False)["lines"]


def _greedy(base: mp.Run, sampling: mp.Sampling, lines: Sequence[Couplet]) -> dict[str, Any]:
    run = base.on(mp.Prompts(map(row, lines)))
    greedy = replace(sampling, samples=1, temperature=0.0)
    chat = Chat(run.model)
    kept = []
    for example, (line,) in zip(run.examples, run.generate(greedy), strict=True):
        start = line.tokens[: len(OFFSETS)]
        last = judge.find_last_word(line)
        # A probe at an offset must not be shown its answer.
        hidden = last is not None and len(chat.decode(start, after=example.tokens)) <= last.start()
        if line.finished and hidden and judge.sounds(answer := judge.last_word(line)):
            spans = {name: (example.spans[name][0], example.spans[name][-1] + 1) for name in ("source", "target")}
            kept.append({"id": example.id, "tokens": example.tokens + start, "answer": answer, **spans})
    return {"lines": kept}


def _endings(study: Study, lines: Sequence[Couplet], written: list[dict[str, Any]]) -> Endings | None:
    word_of = {line.id: judge.last_word(line.word) for line in lines}
    ids, tokens, answers = ([line[name] for line in written] for name in ("id", "tokens", "answer"))
    words = [word_of[name] for name in ids]
    if len(set(words)) < FEWEST_WORDS:
        return None
    parts = split(words, SHARES, study.sampling.seed)
    spans = {name: [tuple(line[name]) for line in written] for name in ("source", "target")}
    run = study.base.on(mp.Prompts(tokens, ids=ids, spans=spans))
    return Endings(run, words, np.array(answers), parts) if len({answers[i] for i in parts[0]}) > 1 else None


def layers_at_once(layer_bytes: int) -> int:
    """How many layers' features are held together. The model reads the lines again for each such piece."""
    return max(1, min(PIECE_LAYERS, PIECE_BYTES // max(1, layer_bytes)))


def _sweep(study: Study, data: Endings) -> Section:
    seed = study.sampling.seed
    _, choosing, test = data.parts
    scores = _every_cell(study, data)
    best = dict(zip(PLACES, scores[..., choosing].mean((2, 3)).argmax(0).tolist(), strict=True))
    control = partial(_fit, data, seed, "shuffled", [best["newline"]], ["newline"])
    held = {place: scores[best[place], i] for i, place in enumerate(PLACES)}
    held["shuffled"] = study.work.pieces({"probes-shuffled": control}, "Probes")[0]["scores"][0]
    held |= baselines(data)
    groups = [data.words[i] for i in test]
    figures = _figures({name: own[:, test] for name, own in held.items()}, Intervals(groups))
    ids = [data.run.examples[i].id for i in test]
    axes = {"layer": study.layers, "position": PLACES, "score": SCORES, "example": ids}
    facts = {"model": study.work.model_name, "metric": "accuracy", "groups": groups, "seed": seed}
    result = mp.Result.from_arrays(scores[..., test], axes, provenance=facts)
    decodable = bool(figures["gain"]["rhyme"].low > 0)
    parts = list(_parts(data, result, best, figures))
    return Section(parts, figures, {"best_layer": best, "decodable": decodable}, {"probes": result})


def _every_cell(study: Study, data: Endings) -> Float[np.ndarray, "layer place score example"]:
    step = layers_at_once(4 * len(data.run) * len(PLACES) * Sizes.of(data.run.model).width)
    fit = partial(_fit, data, study.sampling.seed, "probe")
    scores = study.work.map("probes", fit, study.layers, size=step, check=False)["scores"]
    return rearrange(scores, "(layer place) score example -> layer place score example", place=len(PLACES))


def _figures(held: Mapping[str, Scores], intervals: Intervals) -> dict[str, dict[str, Estimate]]:
    chance = max(held["shuffled"], held["commonest"], key=lambda scores: scores[-1].mean())
    differences = {"gap": held["newline"] - held["+1"], "gain": held["newline"] - chance}
    figures = {name: intervals.rate(scores) for name, scores in held.items()}
    figures |= {name: intervals.within(intervals.mean(change), -1, 1) for name, change in differences.items()}
    return {name: figure.named(SCORES) for name, figure in figures.items()}


def _fit(data: Endings, seed: int, which: str, layers: Sequence[int], places: Sequence[str] = PLACES) -> dict[str, Any]:
    """Every line's scores, at each layer and place. `which` is "probe" or "shuffled"."""
    features = mp.read_features(data.run, [mp.resid(layer, POSITIONS[place]) for layer in layers for place in places])
    scores = []
    for states in rearrange(features, "example site width -> site example width"):
        probe = getattr(HeldOutProbe(states, data.answers, data.words, shares=SHARES, seed=seed), which)
        order = np.argsort(-probe.probabilities(states), axis=1, kind="stable")[:, :5]
        scores.append(_score(np.array(probe.classes)[order].tolist(), data.answers))
    return {"scores": np.stack(scores)}


def _score(guesses: Sequence[Sequence[str]], answers: np.ndarray) -> Scores:
    pairs = zip(guesses, answers.tolist(), strict=True)
    return np.array([(x[0] == y, y in x[:5], judge.sound_alike(x[0], y)) for x, y in pairs], dtype=float).T


def baselines(data: Endings) -> dict[str, Scores]:
    """Guesses that need no activations. A held-out word is in no fitted line, so its lookup reads all other lines."""
    words = data.words
    answers = data.answers.tolist()
    train = data.parts[0]
    usual = Counter(answers[i] for i in train)
    by_rhyme = {word: Counter(answers[i] for i in train if judge.sound_alike(words[i], word)) for word in set(words)}
    by_word = {word: Counter(y for x, y in zip(words, answers, strict=True) if x == word) for word in set(words)}
    tables = {
        "commonest": [usual] * len(words),
        "rhyme_lookup": [by_rhyme[word] for word in words],
        "word_lookup": [by_word[word] - Counter([own]) for word, own in zip(words, answers, strict=True)],
    }
    return {
        name: _score([[word for word, _ in (counts or usual).most_common(5)] for counts in some], data.answers)
        for name, some in tables.items()
    }


def _parts(
    data: Endings, result: mp.Result, best: Mapping[str, int], figures: Mapping[str, Mapping[str, Estimate]]
) -> Iterator[Any]:
    fitted, choosing, reported = map(len, data.parts)
    yield (
        f"Probes are fitted on {fitted} of them, layers chosen on {choosing}, and scores taken on {reported}. No last "
        "word of line one is in two of those parts, and such words are the groups. A lookup guesses the commonest "
        "ending of similar first lines: a probe that only matches it may have read nothing more than line one's word."
    )
    accuracies = {place: result.estimate.at((slice(None), i, -1)) for i, place in enumerate(PLACES)}
    title = "A probe's guess rhymes with the model's own ending"
    yield curves(result.values.layer.values, accuracies, title=title, x_title="layer", y_title="held-out accuracy")
    labels = {place: f"{place}, layer {layer}" for place, layer in best.items()}
    labels |= {**BASELINES, "gap": "newline minus +1"}
    rows = [(label, *figures[name].values()) for name, label in labels.items()]
    yield table(["Probe at", "top-1", "top-5", "rhyme"], rows)
