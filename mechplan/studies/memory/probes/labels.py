"""Labels for decision points: from the file, from an annotator, by rule, or from a user's function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from tqdm.auto import tqdm

from mechplan import InputError
from mechplan.studies.memory.endpoint import Annotator
from mechplan.studies.memory.logs.conversation import joined
from mechplan.studies.memory.logs.identifiers import identifiers_in
from mechplan.studies.memory.logs.trajectories import DecisionPoint, Trajectory, as_label
from mechplan.toolkit import brief

AHEAD = 3  # the actions that must do without the older blocks
MEMORY_TARGETS = ("compress", "recall")

Rule: TypeAlias = Callable[[DecisionPoint], bool | None]
Source: TypeAlias = Literal["rules", "file"] | Annotator
Targets: TypeAlias = Iterable[str] | Mapping[str, Rule | None] | None


class Labels(NamedTuple):
    """1, 0, or NaN for a point that is not scored."""

    values: Float[np.ndarray, "point"]
    source: str


def tool_call(point: DecisionPoint) -> bool:
    return bool(point.action.get("tool_calls"))


def recall(point: DecisionPoint) -> bool | None:
    return _needs_older(point, 1) if point.history.older else None


def compress(point: DecisionPoint) -> bool | None:
    return not _needs_older(point, AHEAD) if point.history.older and _sees_ahead(point) else None


def _sees_ahead(point: DecisionPoint) -> bool:
    """Near a run's end, the older blocks would look needless only because no action is left to need them."""
    return point.turn + AHEAD <= len(point.run.conversation.blocks)


def _needs_older(point: DecisionPoint, actions: int) -> bool:
    """Whether any of the next actions uses an identifier that only the blocks now older than Recent2 hold."""
    lost = identifiers_in(joined(point.history.older)) - identifiers_in(point.history.recent())
    for block in point.run.conversation.blocks[point.turn : point.turn + actions]:
        if lost & identifiers_in(block[:1]):
            return True
        lost -= identifiers_in(block)
    return False


RULES: dict[str, Rule] = {"compress": compress, "recall": recall, "tool_call": tool_call}


def labellers(runs: Sequence[Trajectory], targets: Targets, source: Source) -> dict[str, tuple[Rule, str]]:
    """Each target's function, and the name of its source. By default the targets are all that there are."""
    if source not in ("rules", "file") and not isinstance(source, Annotator):
        raise InputError(f'The labels are "rules", "file" or an Annotator: found {brief(source)}.')
    in_file = sorted({name for run in runs for name in run.labels})
    if source == "file" and not in_file:
        raise InputError('The trajectories hold no "labels". Add them to the assistant messages, or use the rules.')
    if targets is None:
        targets = [*(["tool_call"] if source == "file" else RULES), *in_file]
    given = (
        targets if isinstance(targets, Mapping) else dict.fromkeys([targets] if isinstance(targets, str) else targets)
    )
    if not given:
        raise InputError(f"There is no target. Name at least one of {', '.join([*RULES, *in_file])}.")
    return {name: (own, "user's function") if own else _known(name, source, in_file) for name, own in given.items()}


def _known(name: str, source: Source, in_file: Sequence[str]) -> tuple[Rule, str]:
    if name in in_file and (source == "file" or name not in RULES):
        return lambda point: point.run.labels[name][point.turn] if name in point.run.labels else None, "from the file"
    if name in MEMORY_TARGETS and isinstance(source, Annotator):
        return lambda point: source(point, name), "model-labelled"
    if name == "tool_call" or (name in RULES and source == "rules"):
        return RULES[name], "recorded action" if name == "tool_call" else "rule-derived"
    known = dict.fromkeys([*(["tool_call"] if source == "file" else RULES), *in_file])
    raise InputError(
        f"There are no labels for the target {brief(name)}. Choose among {', '.join(known)}, or put "
        '"labels": {"NAME": true} or false on each assistant message that is to be scored.'
    )


def label(points: Sequence[DecisionPoint], name: str, rule: Rule, source: str, progress: bool = True) -> Labels:
    shown = tqdm(points, desc=f"Labels for {name}", unit="point", disable=not progress, leave=False, delay=1)
    values = [
        as_label(rule(point), f'{point.where}, label "{name}"') if _is_scored(point, name, source) else None
        for point in shown
    ]
    return Labels(np.array(values, dtype=float), source)


def _is_scored(point: DecisionPoint, name: str, source: str) -> bool:
    """With no older blocks there is nothing to decide, and the turn alone would give the label away."""
    if name in MEMORY_TARGETS and not point.history.older:
        return False
    return name != "compress" or source != "model-labelled" or _sees_ahead(point)


def compress_as_released(points: Sequence[DecisionPoint], rule: Rule, source: str) -> Labels | None:
    """As version 0.1.0 had them, to know its folders by. None where that would take asking a model."""
    if source == "model-labelled":
        return None
    if rule is compress:
        values: list[bool | None] = [bool(point.history.older) and not _needs_older(point, AHEAD) for point in points]
    else:
        values = [as_label(rule(point), point.where) for point in points]
    return Labels(np.array(values, dtype=float), source)
