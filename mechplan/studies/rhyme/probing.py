"""Where a linear probe can read the word that the model will end line two with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float, Int

import mechplan as mp
from mechplan import views
from mechplan.core.groups import split
from mechplan.core.intervals import Intervals
from mechplan.core.stats import Estimate
from mechplan.core.store.folder import Piece
from mechplan.methods.probes.probe import Probe, read_features
from mechplan.studies.rhyme import judge, lookahead
from mechplan.studies.rhyme.couplets import Couplet
from mechplan.studies.rhyme.prompts import OFFSETS, POSITIONS, row
from mechplan.studies.rhyme.sections import Section, Study, by_name
from mechplan.toolkit import Sizes

PLACES = ("word", "newline", *(f"+{offset}" for offset in OFFSETS))
SCORES = ("top_1", "top_5", "rhyme")
SHARES = (4, 1, 1)  # to fit, to choose layers, and to report
FEWEST_WORDS = 12
PIECE_LINES = 200
PIECE_LAYERS, PIECE_BYTES = 4, 2**30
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
        parts = [views.heading("Probes"), told, "That is too few, or their endings too alike, to fit and test a probe."]
        return Section(parts, facts={"probes": {**facts, "decodable": None}})
    section = _sweep(study, data)
    control = lookahead.analyse(study, section.facts["best_layer"]["newline"])
    return Section(
        [views.heading("Probes"), told, *section.parts, *control.parts],
        {"probes": section.figures | control.figures},
        {"probes": facts | section.facts | control.facts},
        section.results,
    )


def _write(study: Study, lines: Sequence[Couplet]) -> list[dict[str, Any]]:
    greedy, base = replace(study.sampling, samples=1, temperature=0.0), study.sampled.search.base
    blocks = {first: lines[first : first + PIECE_LINES] for first in range(0, len(lines), PIECE_LINES)}
    tasks = {f"greedy-{i}": partial(_greedy, base.on(mp.Prompts(map(row, x))), greedy) for i, x in blocks.items()}
    return [line for piece in study.work.pieces(tasks, "Finishing couplets") for line in piece["lines"]]


def _greedy(run: mp.Run, greedy: mp.Sampling) -> Piece:
    kept = []
    for example, (line,) in zip(run.examples, run.generate(greedy), strict=True):
        start, last = line.tokens[: len(OFFSETS)], judge.find_last_word(line)
        # A probe at an offset must not be shown its answer.
        hidden = last is not None and len(example.encoder.decode_after(example.tokens, start)) <= last.start()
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
    run = study.sampled.search.base.on(mp.Prompts(tokens, ids=ids, spans=spans))
    return Endings(run, words, np.array(answers), parts) if len({answers[i] for i in parts[0]}) > 1 else None


def layers_at_once(layer_bytes: int) -> int:
    """How many layers' features are held together. The model reads the lines again for each such piece."""
    return max(1, min(PIECE_LAYERS, PIECE_BYTES // max(1, layer_bytes)))


def _sweep(study: Study, data: Endings) -> Section:
    seed, test = study.sampling.seed, data.parts[2]
    step = layers_at_once(4 * len(data.run) * len(PLACES) * Sizes.of(data.run.model).width)
    blocks = {first: study.layers[first : first + step] for first in study.layers[::step]}
    tasks = {f"probes-{i}": partial(_fit, data, [(x, y) for x in some for y in PLACES]) for i, some in blocks.items()}
    scores = np.concatenate([piece["scores"] for piece in study.work.pieces(tasks, "Probes")])
    scores = scores.reshape(len(study.layers), len(PLACES), len(SCORES), -1)
    best = dict(zip(PLACES, scores[..., data.parts[1]].mean((2, 3)).argmax(0).tolist(), strict=True))
    control = partial(_fit, data, [(best["newline"], "newline")], seed)
    held = {place: scores[best[place], i] for i, place in enumerate(PLACES)}
    held |= {"shuffled": study.work.pieces({"probes-shuffled": control}, "Probes")[0]["scores"][0], **baselines(data)}
    held = {name: x[:, test] for name, x in held.items()}
    chance = max(held["shuffled"], held["commonest"], key=lambda x: x[-1].mean())
    differences = {"gap": held["newline"] - held["+1"], "gain": held["newline"] - chance}
    groups = [data.words[i] for i in test]
    figures = {name: by_name(SCORES, Intervals(groups).rate(x)) for name, x in held.items()}
    figures |= {name: by_name(SCORES, Intervals(groups).mean(x)) for name, x in differences.items()}
    axes = {
        "layer": study.layers,
        "position": PLACES,
        "score": SCORES,
        "example": [data.run.examples[i].id for i in test],
    }
    facts = {"model": study.work.model_name, "metric": "accuracy", "groups": groups, "seed": seed}
    result = mp.Result.from_arrays(scores[..., test], axes, provenance=facts)
    decodable = bool(figures["gain"]["rhyme"].low > 0)
    parts = list(_parts(data, result, best, figures))
    return Section(parts, figures, {"best_layer": best, "decodable": decodable}, {"probes": result})


def _fit(data: Endings, cells: Sequence[tuple[int, str]], shuffle_seed: int | None = None) -> Piece:
    features = read_features(data.run, [mp.resid(layer, POSITIONS[place]) for layer, place in cells])
    train, scores = data.parts[0], []
    labels = data.answers[train if shuffle_seed is None else np.random.default_rng(shuffle_seed).permutation(train)]
    for x in features.swapaxes(0, 1):
        probe = Probe.fit(x[train], labels)
        order = np.argsort(-probe.probabilities(x), axis=1, kind="stable")[:, :5]
        scores.append(_score(np.array(probe.classes)[order].tolist(), data.answers))
    return {"scores": np.stack(scores)}


def _score(guesses: Sequence[Sequence[str]], answers: np.ndarray) -> Scores:
    pairs = zip(guesses, answers.tolist(), strict=True)
    return np.array([(x[0] == y, y in x[:5], judge.sound_alike(x[0], y)) for x, y in pairs], dtype=float).T


def baselines(data: Endings) -> dict[str, Scores]:
    """Guesses that need no activations. A held-out word is in no fitted line, so its lookup reads all other lines."""
    words, answers, train = data.words, data.answers.tolist(), data.parts[0]
    usual = Counter(answers[i] for i in train)
    by_rhyme = {word: Counter(answers[i] for i in train if judge.sound_alike(words[i], word)) for word in set(words)}
    by_word = {word: Counter(y for x, y in zip(words, answers, strict=True) if x == word) for word in set(words)}
    tables = {
        "commonest": [usual] * len(words),
        "rhyme_lookup": [by_rhyme[word] for word in words],
        "word_lookup": [by_word[word] - Counter([own]) for word, own in zip(words, answers, strict=True)],
    }
    return {
        name: _score([[word for word, _ in (table or usual).most_common(5)] for table in some], data.answers)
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
    curves = {place: result.estimate.at((slice(None), i, -1)) for i, place in enumerate(PLACES)}
    title = "A probe's guess rhymes with the model's own ending"
    yield views.curves(result.values.layer.values, curves, title=title, x_title="layer", y_title="held-out accuracy")
    labels = (
        {place: f"{place}, layer {layer}" for place, layer in best.items()} | BASELINES | {"gap": "newline minus +1"}
    )
    rows = [(label, *figures[name].values()) for name, label in labels.items()]
    yield views.table(["Probe at", "top-1", "top-5", "rhyme"], rows)
