"""Having read line one, has the model chosen its rhyme, and does it use that choice?

1. Check that the model rhymes.
2. Sweep the word and the newline with a cheap metric, find the handoff and its heads, and confirm on sampled lines.
3. Patch the other positions, beside controls.
4. Steer from one rhyme to another.
5. Probe for the word that the model ends line two with.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

import mechplan as mp
from mechplan.studies.rhyme import findings, paper, patching, probing, prompts, steering, task
from mechplan.studies.rhyme import heads as handoff
from mechplan.studies.rhyme.couplets import Couplet, Given, choose_pairs, read_couplets
from mechplan.studies.rhyme.couplets import probe_lines as lines_to_probe
from mechplan.studies.rhyme.sections import Section, Study, figures_of
from mechplan.studies.rhyme.settings import MIN_RHYME_RATE, PROBE_LINES, Settings
from mechplan.toolkit import Analysis, Chat, Handoff, HandoffSearch, Out, Sizes


def study_rhyme(
    model: Any,
    couplets: Given = None,
    *,
    heads: Iterable[Sequence[int]] | Literal["paper"] | None = None,
    head_layers: Iterable[int] | None = None,
    pairs: int | None = None,
    samples: int = prompts.SAMPLES,
    sample_all: bool = False,
    probe_lines: int = PROBE_LINES,
    min_rhyme_rate: float = MIN_RHYME_RATE,
    align: Literal["last"] | None = None,
    force: bool = False,
    out: Out = None,
    seed: int = 0,
    runtime: mp.Runtime | None = None,
) -> mp.Report:
    """Probes, patching, the handoff and steering on rhyming couplets: ours, a file's, or a list of first lines.

    `heads` tests given heads, or the paper's five. Sweeps use a cheap metric unless `sample_all` is set.
    `probe_lines=0` leaves the probes out. `force` goes on past the verdict "cannot do task".
    """
    settings = Settings(heads, head_layers, pairs, samples, sample_all, probe_lines, min_rhyme_rate, align, seed)
    given = read_couplets(couplets)
    lexicon = prompts.Lexicon(model)
    chosen = choose_pairs(given, pairs, lexicon.is_token)
    lines, theirs = lines_to_probe(given, probe_lines)
    cheap, costly = _searches(model, chosen, lexicon, settings, runtime)
    settings = settings.for_model(Sizes.of(model))
    if settings.heads is not None:
        settings = replace(settings, heads=costly.checked_heads(settings.heads))
    sampling = prompts.sampling(samples, seed)
    if theirs and lines:
        costly.base.on(mp.Prompts(map(prompts.row, lines))).check(sampling)
    inputs = [cheap.base, costly.base, costly.donor, lines]
    record = {**asdict(settings), "pairs": len(chosen), "sampling": asdict(sampling)}
    record["prepend_bos"] = Chat(model).prepend_bos
    with Analysis.open("rhyme", model, inputs, record, out=out, runtime=runtime) as work:
        tried = task.measure(work, costly.base, chosen, sampling)
        rhymes = tried.figures["rhyme_rate"].value >= min_rhyme_rate
        if not (rhymes or force):
            finding = findings.cannot_rhyme(tried, min_rhyme_rate)
            return _report(work, finding, Handoff(costly if sample_all else cheap), Handoff(costly), [tried], force)
        swept = Handoff.begin(replace(costly if sample_all else cheap, out=work.folder))
        sampled = swept if sample_all else Handoff.begin(replace(costly, out=work.folder))
        has_contrast = swept.can_do_task and sampled.can_do_task
        if not (has_contrast or force):
            return _report(work, findings.no_contrast(tried, swept, sampled), swept, sampled, [tried], force)
        handoff.sweep_and_confirm(swept, sampled, settings)
        study = Study(work, chosen, lexicon, sampling, swept, sampled)
        sections = [
            tried,
            handoff.layers(study),
            handoff.tests(study, settings.head_layers),
            handoff.beside_paper(study),
            patching.analyse(study),
            steering.analyse(study),
            probing.analyse(study, lines, theirs) if lines else Section(),
        ]
        finding = findings.finding(study, figures_of(sections), able=rhymes and has_contrast)
        return _report(work, finding, swept, sampled, sections, force)


def check_study(model: Any, given: list[Couplet] | None, settings: Settings) -> None:
    """The refusals that need no weights."""
    lexicon = prompts.Lexicon(model)
    chosen = choose_pairs(given, settings.pairs, lexicon.is_token)
    led, opened = _as_pairs(chosen, lexicon)
    for pairs, reads in ((opened, [prompts.sampling()]), (led, [])):
        base, donor = mp.Run.paired(model, pairs)
        base.edit(mp.patch(mp.resid(0, span), donor, align=settings.align) for span in prompts.SPANS.values()).check()
        for run in (base, donor):
            prompts.check_words(run)
            run.check(*reads)
    if lines := lines_to_probe(given, settings.probe_lines)[0]:
        mp.Run(model, mp.Prompts(map(prompts.row, lines))).check(prompts.sampling())


def _as_pairs(chosen: Sequence[Couplet], lexicon: prompts.Lexicon) -> tuple[mp.Pairs, mp.Pairs]:
    """The pairs with line two up to its last word, for the cheap metric, and without, for sampling."""
    return prompts.as_pairs(chosen, lexicon, lambda x: x.lead), prompts.as_pairs(chosen, lexicon, lambda x: x.opening)


def _searches(
    model: Any, chosen: Sequence[Couplet], lexicon: prompts.Lexicon, settings: Settings, runtime: mp.Runtime | None
) -> tuple[HandoffSearch, HandoffSearch]:
    led, opened = _as_pairs(chosen, lexicon)
    metric = prompts.donor_rhyme(settings.samples, settings.seed)
    costly = HandoffSearch.of(model, opened, metric, align=settings.align, seed=settings.seed, runtime=runtime)
    prompts.check_words(costly.base)
    prompts.check_words(costly.donor)
    cheap = replace(costly.on(led), metric=prompts.family_odds())
    cheap.base.edit(cheap.source_edits()).check()
    costly.intervals.warn_if_few()
    return cheap, costly


def _report(
    work: Analysis, finding: str, swept: Handoff, sampled: Handoff, sections: Sequence[Section], force: bool
) -> mp.Report:
    results = {**swept.results, **{f"sampled_{name}": result for name, result in sampled.results.items()}}
    results |= {name: result for section in sections for name, result in section.results.items()}
    parts = [part for section in sections for part in section.parts]
    parts += paper.parts(work.model_name, figures_of(sections))
    summary = {**findings.summary(swept, sampled, sections), "forced": force}
    return work.report(f"Rhyme planning in {work.model_name}", finding, summary, parts, results)
