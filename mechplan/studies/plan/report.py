"""The study in words, figures and summary keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mechplan as mp
from mechplan.studies.plan.edits import STEERS, STRENGTH, Edits
from mechplan.studies.plan.findings import Findings, is_needed, steers
from mechplan.studies.plan.heads import Writers
from mechplan.toolkit import Estimate, curves, heading, table, with_intervals

KEYS = {"read": ("goal", "shuffled"), "forward": ("goal", "random"), "backward": STEERS, "removed": ("own", "other")}
LABELS = {
    "backward": {
        "other_lead": "to a goal with another lead",
        "same_lead": "to a goal with the same lead",
        "random": "a random vector",
    },
    "removed": {"own": "the item's own goal", "other": "another goal"},
}
SHOWN_CHARACTERS = 60


def summary(found: Findings) -> dict[str, Any]:
    absent = {name: dict.fromkeys(keys, Estimate()) for name, keys in KEYS.items()}
    held_out = [] if found.held_out is None else [found.task.items[row] for row in found.held_out.rows]
    return {
        "verdict": found.verdict,
        "layer": found.layer,
        "heads": found.writers.heads if found.writers else [],
        "items": len(found.task.items),
        "reported_items": [item.id for item in held_out],
        "reported_goals": sorted({item.word for item in held_out}),
        **with_intervals({**absent, **found.figures, "writing": found.writers.figures if found.writers else {}}),
    }


def finding(found: Findings) -> str:
    area = f"The leads' log odds tell their items apart with an AUROC of {found.figures['task']['auroc']}"
    if found.layer is None:
        return f"Cannot do task. {area}, which is not clearly above 0.5, so nothing was edited."
    read, backward, removed = (found.figures[name] for name in ("read", "backward", "removed"))
    said = [
        "" if found.can_do_task else "The model fails the task's check, so these figures may be noise.",
        _opening(found),
        f"At layer {found.layer}, the goal is read in {read['goal']} of held-out items, against "
        f"{read['within_leads'].value:.2f} with each lead's goals shuffled.",
        f"Steering to another lead's goal moves the lead's log odds by {backward['other_lead']}, against "
        f"{backward['random'].value:z.2f} for a random vector.",
        f"Removing the goal takes {removed['gain_in_log_odds']} more from the gap between the leads than removing "
        f"another goal does, where the whole gap is {removed['gap']}.",
        "It turns the gap round, so it is partly a push." if removed["own"].value > 1 else "",
    ]
    return " ".join(filter(None, said))


def _opening(found: Findings) -> str:
    if found.verdict == "too few goals":
        return "Too few goals: on these items, even a perfect reading would not beat its control. Give more."
    if found.verdict == "no plan":
        return "No plan: the later word can't clearly be decoded in advance."
    if found.verdict == "plan used":
        return "Plan used: the model represents a later word in advance, and that sways the word before it."
    clear = {"steering": steers(found.figures), "removing": is_needed(found.figures)}
    unclear = " or ".join(name for name, is_so in clear.items() if not is_so)
    return f"Plan held, not used: the later word can be read, but {unclear} it has no clear and sizeable effect here."


def results(found: Findings) -> dict[str, mp.Result]:
    reading = {} if found.held_out is None else {"reading": _reading(found.held_out)}
    return reading | ({"heads": found.writers.estimates} if found.writers else {})


def _reading(held_out: Edits) -> mp.Result:
    task = held_out.goals.task
    is_read = held_out.goals.is_read(held_out.rows)
    items = [task.items[row] for row in held_out.rows]
    names = {0: "last token", 1: "the lead"}
    places = [names.get(offset, f"{-offset} before") for offset in task.offsets]
    facts = {"model": held_out.work.model_name, "metric": "share read", "title": "Where the goal can be read"}
    groups = [task.groups[row] for row in held_out.rows]
    axes: dict[str, Any] = {"layer": range(len(is_read)), "position": places, "example": [item.id for item in items]}
    return mp.Result.from_arrays(is_read.astype(float), axes, provenance={**facts, "groups": groups})


def parts(found: Findings) -> Iterator[Any]:
    task = found.figures["task"]
    rows = [("AUROC of the leads' log odds", task["auroc"]), ("gap between the leads, in log odds", task["gap"])]
    rows += [(f'recall of "{lead}"', recall) for lead, recall in task["recall"].items()]
    rows.append(("the goal's first token follows its lead", task["goal_written"]))
    yield heading("Does the model lean the right way?")
    yield "Each item is a prompt that two words should follow: first its lead, and then its goal."
    yield table([f"The task, {len(found.task.items)} items", "value [95% interval]"], rows, console=True)
    if found.held_out is None:
        return
    yield heading("Where the word can be read")
    yield (
        "A goal's direction is the mean state at the end of other contexts, in which that word comes next. An item is "
        "read where its state is nearest to its own goal's direction, by cosine. Both are centred."
    )
    yield _reading(found.held_out)
    yield from _edit_parts(found)
    if found.writers:
        yield from _head_parts(found.writers, found.held_out)
    yield heading("Sentences before and after the edit")
    shown = [(_end_of(prompt), *rest) for prompt, *rest in found.sentences]
    yield table(["Prompt", "goal", "steered to", "unedited", "steered", "goal removed"], shown)
    yield "The model writes its likeliest tokens. These items are evenly spaced among the held-out ones."


def _end_of(prompt: str) -> str:
    return prompt if len(prompt) <= SHOWN_CHARACTERS else f"...{prompt[-SHOWN_CHARACTERS:]}"


def _edit_parts(found: Findings) -> Iterator[Any]:
    yield heading("What steering and removal do")
    yield (
        f"Steering adds {STRENGTH:g} times the difference of two goals' directions at the prompt's last token. Removal "
        "projects a direction out of the centred state there. Steering shows that the state can act, and only removal "
        f"that the model uses it unprompted. Layer {found.layer} was chosen on the other half of the goals."
    )
    titles = {
        "backward": ("Backward: steering the goal moves the lead before it", "log odds, towards the other lead"),
        "removed": ("Removing a goal's direction", "share of the gap that goes"),
    }
    for name, (title, units) in titles.items():
        lines = {label: found.curves[name][kind] for kind, label in LABELS[name].items()}
        style: dict[str, Any] = {"controls": list(lines)[:0:-1], "mark": (found.layer, "chosen")}
        yield curves(found.layers, lines, title=title, x_title="layer", y_title=units, **style)
    figures = found.figures
    rows = [
        ("read; shuffled goals", *map(figures["read"].get, KEYS["read"])),
        ("read; goals shuffled within each lead", figures["read"]["goal"], figures["read"]["within_leads"]),
        ("backward; a goal with the same lead", figures["backward"]["other_lead"], figures["backward"]["same_lead"]),
        ("backward; a random vector", figures["backward"]["other_lead"], figures["backward"]["random"]),
        ("forward; a random vector", *map(figures["forward"].get, KEYS["forward"])),
        ("share of the gap removed; another goal", *map(figures["removed"].get, KEYS["removed"])),
    ]
    yield table([f"Layer {found.layer}, held out", "the goal", "its control"], rows, console=True)
    yield "Forward is the change in two goals' log odds, after their shared lead, on steering from one to the other."


def _head_parts(writers: Writers, held_out: Edits) -> Iterator[Any]:
    named = ", ".join(f"{layer}.{head}" for layer, head in writers.heads)
    yield heading("Which heads write it")
    yield (
        f"Heads {named} move the state furthest along the difference of two goals' directions, directly or through "
        "MLPs. They were ranked by attribution on the other half, and are patched here from an item with another lead. "
        "Each unit is a head."
    )
    yield writers.estimates
    rows = [(f"on the {name}", *effects.values()) for name, effects in writers.figures.items()]
    yield table(["Effect of patching", f"{len(writers.heads)} heads", "random heads"], rows, console=True)
    yield mp.attention(held_out.run(), writers.heads)
