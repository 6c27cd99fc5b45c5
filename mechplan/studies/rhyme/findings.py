"""The study's verdict in words, and its summary."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mechplan.studies.rhyme.paper import named
from mechplan.studies.rhyme.prompts import SPANS
from mechplan.studies.rhyme.sections import Section, Study, figures_of, rates
from mechplan.toolkit import Estimate, Handoff, HandoffReport, with_intervals

CURVES = ("source_effect", "target_effect")
NEGLIGIBLE = 0.1  # of the way from the base's rhyme to the donor's


def summary(swept: Handoff, sampled: Handoff, sections: Iterable[Section]) -> dict[str, Any]:
    """The handoff's keys, from sampled lines. The curves, which need every layer, are under the sweeps' metric."""
    ours = HandoffReport(sampled).summary()
    theirs = HandoffReport(swept).summary()
    kept = ("verdict", "handoff_layer", "gap", "recovered", "effects", "necessity")
    whole = {**ours, **_picked(theirs, CURVES), "sweep": {"metric": swept.search.metric.name, **_picked(theirs, kept)}}
    whole["intervals"] |= {**_picked(theirs["intervals"], CURVES), "sweep": _picked(theirs["intervals"], kept)}
    for section in sections:
        whole = _merged(_merged(whole, with_intervals(section.figures)), section.facts)
    return whole


def cannot_rhyme(task: Section, least: float) -> str:
    return (
        f"Cannot do task: {task.figures['rhyme_rate']} of the unedited second lines rhyme, under the {least:g} that "
        "the study needs, so nothing was patched. An instruction-tuned model of 1B parameters or more may do better."
    )


def no_contrast(task: Section, swept: Handoff, sampled: Handoff) -> str:
    weak = swept if sampled.gap.low > 0 else sampled
    return (
        f"Cannot do task: {task.figures['rhyme_rate']} of the unedited second lines rhyme, but the donor's word moves "
        f"the {weak.search.metric.name} by {weak.gap}, which is not clearly above 0. Nothing was patched."
    )


def finding(study: Study, sections: Sequence[Section], able: bool) -> str:
    """From the parts that are done."""
    figures = figures_of(sections)
    reading_heads: list[Any] = next((x.facts["reading_heads"] for x in sections if "reading_heads" in x.facts), [])
    said = (
        "" if able else "The model fails the task's check, so these figures may be noise.",
        _verdict(study.sampled, figures) if "residual" in study.sampled.results else "The handoff was not tested.",
        HandoffReport(study.sampled).heads_finding() if study.sampled.heads else "",
        _reading(reading_heads, figures["reading"]) if reading_heads else "",
        f"The model rhymes in {figures['rhyme_rate']} of unedited lines.",
        _decoded(study.sampled, figures),
    )
    return " ".join(filter(None, said))


def _verdict(found: Handoff, figures: Mapping[str, Any]) -> str:
    rate = rates(found.results["residual"])
    if found.layer is None:
        word, newline = (rate.at((i, found.peak_layer(span))) for i, span in enumerate(SPANS.values()))
        start = "No handoff: the rhyme doesn't clearly move to the newline. Patching the newline at its best layer"
    else:
        word, newline = (rate.at((i, found.layer)) for i in range(len(SPANS)))
        start = f"Handoff at layer {found.layer}: the newline now carries the rhyme. Patching the newline there"
    return (
        f"{start} gives the donor's rhyme in {newline} of lines, against {word} for patching line one's last word "
        f"and {figures['donor_rhyme_rate']} unedited."
    )


def _reading(heads: Sequence[Any], figures: Mapping[str, Any]) -> str:
    return (
        f"Just before line two's last word, patching {named(heads)} has an effect of {figures['heads']} on held-out "
        f"pairs, against {figures['random_heads']} for random heads."
    )


def _decoded(found: Handoff, figures: Mapping[str, Any]) -> str:
    probes = figures.get("probes", {})
    if "gain" not in probes:
        return ""
    read = f"{probes['newline']['rhyme']} of held-out lines, against {probes['shuffled']['rhyme']} with shuffled labels"
    if not probes["gain"]["rhyme"].low > 0:
        return f"There is no evidence that a probe can read the rhyme at the newline ({read})."
    if found.layer is not None or "patching" not in figures:
        return f"A probe reads the rhyme at the newline in {read}."
    one_layer = found.results["residual"].estimate.at((1, found.peak_layer("target")))
    return newline_use(read, [one_layer, figures["patching"]["newline_effect"]])


def newline_use(read: str, effects: Sequence[Estimate]) -> str:
    """With no handoff. "Unused" needs every effect to be known to be small, not merely not known to be above 0."""
    largest = max(effects, key=lambda effect: effect.high)
    if all(effect.high < NEGLIGIBLE for effect in effects):
        return (
            f"The rhyme is decodable but unused at the newline: a probe reads it there ({read}), yet replacing that "
            f"state, in one layer or in all, leaves the rhyme that the model writes as it was (effect {largest})."
        )
    use = "the model makes some use of it" if largest.low > 0 else "these pairs can't tell whether the model uses it"
    return f"A probe reads the rhyme at the newline ({read}), and {use} (effect {largest})."


def _picked(record: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: record[name] for name in names if name in record}


def _merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    both = {name for name in second if isinstance(first.get(name), Mapping) and isinstance(second[name], Mapping)}
    return {**first, **second, **{name: _merged(first[name], second[name]) for name in both}}
