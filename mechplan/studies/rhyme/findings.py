"""The study's verdict in words, and its summary."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from mechplan.core.stats import with_intervals
from mechplan.methods import handoff_report
from mechplan.methods.handoff import Handoff
from mechplan.studies.rhyme.sections import Section, Study, rates

CURVES = ("source_effect", "target_effect")
NEGLIGIBLE = 0.05  # an effect


def summary(swept: Handoff, sampled: Handoff, sections: Iterable[Section]) -> dict[str, Any]:
    """The handoff's keys, from sampled lines. The curves, which need every layer, are under the sweeps' metric."""
    ours, theirs = handoff_report.summary(sampled), handoff_report.summary(swept)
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


def finding(study: Study, task: Section, probes: Section, able: bool) -> str:
    found, rate = study.sampled, rates(study.sampled.results["residual"])
    unedited = f"Unedited, {task.figures['rhyme_rate']} of lines rhyme, and {task.figures['donor_rhyme_rate']} "
    unedited += "take the donor's rhyme."
    if found.layer is None:
        word, newline = (rate.at((i, found.peak_layer(span))) for i, span in enumerate(("source", "target")))
        words = f"No handoff: patching the newline gives the donor's rhyme in {newline} of lines at its best layer, "
        words += f"and the word in {word}."
    else:
        word, newline = rate.at((0, found.layer)), rate.at((1, found.layer))
        words = f"Handoff at layer {found.layer}: patching the newline there gives the donor's rhyme in {newline} of "
        words += f"lines, and the word in {word}."
    doubt = "" if able else "The model fails the task's check, so these figures may be noise."
    said = (words, handoff_report.heads_finding(found), unedited, _decoded(found, probes), doubt)
    return " ".join(filter(None, said))


def _decoded(found: Handoff, probes: Section) -> str:
    decodable = probes.facts.get("probes", {}).get("decodable")
    if decodable is None:
        return ""
    figures = probes.figures["probes"]
    read = (
        f"{figures['newline']['rhyme']} of held-out lines, against {figures['shuffled']['rhyme']} with shuffled labels"
    )
    if not decodable:
        return f"There is no evidence that a probe can read the rhyme at the newline ({read})."
    if found.layer is not None:
        return f"A probe reads the rhyme at the newline in {read}."
    if _newline_matters(found):
        return f"A probe reads the rhyme at the newline ({read}), and the model uses it, though less than the word."
    return (
        f"The rhyme is decodable but unused at the newline: a probe reads it there ({read}), but replacing that state "
        "doesn't measurably change the rhyme that the model writes."
    )


def _newline_matters(found: Handoff) -> bool:
    """Whether its best layer has an effect that is above zero and not negligible."""
    effect = found.results["residual"].estimate.at((1, found.peak_layer("target")))
    return bool(effect.low > 0 and effect.high >= NEGLIGIBLE)


def _picked(record: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: record[name] for name in names if name in record}


def _merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    both = {name for name in second if isinstance(first.get(name), Mapping) and isinstance(second[name], Mapping)}
    return {**first, **second, **{name: _merged(first[name], second[name]) for name in both}}
