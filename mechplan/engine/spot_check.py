"""On resuming, a little of the saved work is computed again, since no digest of Python objects can be complete."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from einops import rearrange
from jaxtyping import Bool, Float

from mechplan.core.errors import InputError
from mechplan.core.metrics import Metric, Sampling
from mechplan.core.store.folder import Folder
from mechplan.engine import noise
from mechplan.engine.gradients.passes import Found
from mechplan.engine.models.precision import BFLOAT16, FLOAT32, TF32, Precision
from mechplan.engine.planning.binding import bind
from mechplan.engine.planning.jobs import Request
from mechplan.engine.scoring import all_scores
from mechplan.engine.session import Session

if TYPE_CHECKING:
    from mechplan.engine.run import Run

LABEL = "Checking saved work"
MOST_CELLS = 14
FEWEST_CELLS = 4
MOST_EXAMPLES = 128
MOST_PAIRS = 8
FEWEST_PAIRS = 3
SHARE = 8  # one cell in so many, at most
NUDGES = 4
LEAST_NUDGE = 2**-17  # another device's float32 differs by more than the last bit
MARGIN = 4  # times the most that a nudge does
LEAST_SIZE = 0.01  # a difference such as KL may be near 0, and still carry the rounding of what was subtracted
MOST_TRIALS = 6
FEWEST_COARSE_TRIALS = 4

Values = Float[np.ndarray, "run example"]
Cells = Bool[np.ndarray, "run example"]
Trials = Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]  # one item's saved values and fresh ones, lazily


def of_scores(runs: Sequence[Run], request: Request, metric: Metric, saved: Values, folder: Folder) -> None:
    """Check a few cells of a sweep. `saved` is NaN where there is nothing to check."""
    saved = np.where(request.absent, np.nan, saved)
    if not np.isfinite(saved).any():
        return
    groups = [_chosen(saved, request.has_hooks), *([] if request.has_hooks else _across_examples(saved))]
    cells = np.logical_or.reduce(groups)
    fresh = all_scores(runs[0], request, cells, metric, LABEL)
    precision = _precision(runs[0].session, folder)
    errors = np.where(cells, np.abs(fresh - saved), 0)
    excess = errors - precision.tolerance / 10 * np.sqrt(np.nanmean(np.square(saved)))
    # A sample may take another token, and in half precision a step function its other side.
    rough = precision.is_coarse or any(isinstance(read, Sampling) for read in metric.reads)
    if any(_too_many(excess[group] > 0, rough) for group in groups):
        excess[cells] -= MARGIN * _wobble(runs, metric, cells, fresh, max(precision.rounding, LEAST_NUDGE))
    if any(_too_many(excess[group] > 0, rough) for group in groups):
        run, example = np.unravel_index(np.nanargmax(excess), excess.shape)
        where = f'"{metric.name}" for {request.example(int(run), int(example)).where}'
        raise _refusal(folder, f"{where} was saved as {saved[run, example]:.6g}, and is now {fresh[run, example]:.6g}")
    folder.confirm()


def _too_many(differing: Bool[np.ndarray, "cell"], rough: bool) -> bool:
    allowed = min(len(differing) - 1, max(1, len(differing) // 4)) if rough else 0
    return bool(differing.sum() > allowed)


def _across_examples(saved: Values) -> list[Cells]:
    """One run on many examples, where `_chosen` leaves some out. An edited run shows a change to its edit too."""
    held = np.isfinite(saved)
    fullest = np.flatnonzero(held.sum(1) == held.sum(1).max())
    means = np.nanmean(saved[fullest], axis=1)
    run = fullest[np.abs(means - np.median(means)).argmax()]
    cells = np.zeros_like(held)
    count = int(np.clip(held.sum() // SHARE, FEWEST_CELLS, MOST_EXAMPLES))
    cells[run, _spread(np.flatnonzero(held[run]).tolist(), count)] = True
    return [cells] if cells.sum() > 2 else []


def _spread(numbers: Sequence[int], count: int) -> list[int]:
    return [numbers[place] for place in np.linspace(0, len(numbers) - 1, min(count, len(numbers))).astype(int)]


def _chosen(saved: Values, whole_runs: bool) -> Cells:
    """Many runs of one example, which share their start, and a few of another. The same saved values give the same."""
    held = np.isfinite(saved)
    cells = np.zeros_like(held)
    examples = np.flatnonzero(held.any(0))
    if whole_runs:  # a raw hook may index the batch
        cells[_telling(saved[:, examples[0]], 1 + (len(saved) >= 2 * SHARE))] = True
        return cells & held
    count = int(np.clip(held.sum() // SHARE, FEWEST_CELLS, MOST_CELLS))
    few = min(2, count // FEWEST_CELLS) if len(examples) > 1 else 0
    for example, share in ((examples[0], count - few), (examples[-1], few)):
        cells[_telling(saved[:, example], share), example] = True
    return cells


def _telling(values: Float[np.ndarray, "run"], count: int) -> list[int]:
    """Half are the runs with the largest effects, and half are spread over the others."""
    runs = np.flatnonzero(np.isfinite(values))
    by_effect = runs[np.argsort(-np.abs(values[runs] - np.median(values[runs])), kind="stable")]
    largest, others = np.split(by_effect, [(count + 1) // 2])
    return [*largest, *_spread(sorted(others), count // 2)]


def _wobble(
    runs: Sequence[Run], metric: Metric, cells: Cells, fresh: Values, rounding: float
) -> Float[np.ndarray, "cell"]:
    """How far each cell moves when the stream is nudged by `rounding`. A metric that draws at random moves too."""
    used = np.flatnonzero(cells.any(1)).tolist()
    nudged = [runs[run].edit(noise.nudges(runs[run], seed, rounding)) for seed in range(NUDGES) for run in used]
    values = all_scores(runs[0], bind(nudged, metric.reads), np.tile(cells[used], (NUDGES, 1)), metric, LABEL)
    by_nudge = rearrange(values, "(nudge run) example -> nudge run example", nudge=NUDGES)
    moves = np.abs(by_nudge - fresh[used])[:, cells[used]]
    return np.maximum(moves.max(0), np.sqrt(np.mean(np.square(moves))))


def on_pairs(work: Callable[[Sequence[int]], Iterator[Found]], saved: Mapping[int, np.ndarray]) -> Trials:
    """A few pairs as one item, so that one whose figures are mere rounding decides nothing. Then each alone."""
    pairs = sorted(saved)
    together = _spread(pairs, int(np.clip(len(pairs) // SHARE, FEWEST_PAIRS, MOST_PAIRS)))
    alone = [[pair] for pair in pairs]
    for some in [together, *alone] if len(together) > 1 else alone:
        fresh = {some[number]: row for found in work(some) for number, row in zip(*found, strict=True)}
        yield {str(pair): saved[pair] for pair in some}, {str(pair): fresh[pair] for pair in some}


def of_items(session: Session, trials: Trials, folder: Folder, label: str) -> None:
    """Check one item of other work. If rounding may have tipped it, a few more get their turn."""
    precision = _precision(session, folder)
    failed = 0
    for saved, fresh in islice(trials, MOST_TRIALS):
        if _agree(saved, fresh, precision.tolerance):
            folder.confirm()
            return
        failed += 1
        if not precision.is_coarse and not _chose_otherwise(saved, fresh):
            break
    if failed >= (FEWEST_COARSE_TRIALS if precision.is_coarse else 1):
        raise _refusal(folder, f'what was saved of "{label}" now comes out differently')


def _chose_otherwise(saved: Mapping[str, Any], fresh: Mapping[str, Any]) -> bool:
    """Whether a text or a whole number differs. The item's real numbers may rest on it."""
    choices = (name for name in fresh if np.asarray(fresh[name]).dtype.kind != "f")
    return any(not np.array_equal(np.asarray(saved.get(name)), fresh[name]) for name in choices)


def _agree(saved: Mapping[str, Any], fresh: Mapping[str, Any], tolerance: float) -> bool:
    """All the real numbers count as one vector. Anything else must be equal."""
    error = size = 0.0
    for name in fresh:
        old, new = np.asarray(saved.get(name)), np.asarray(fresh[name])
        if new.dtype.kind == old.dtype.kind == "f" and new.shape == old.shape:
            both = np.isfinite(old) | np.isfinite(new)
            error += np.square(new[both].astype(float) - old[both]).sum()
            size += np.square(np.maximum(np.abs(old[both].astype(float)), LEAST_SIZE)).sum()
        elif not np.array_equal(old, new):
            return False
    return bool(error <= tolerance**2 * size)


def _precision(session: Session, folder: Folder) -> Precision:
    """The coarser of today's and the saved work's."""
    earlier = next((one for one in (BFLOAT16, TF32) if folder.rounding >= one.rounding), FLOAT32)
    return max(session.survey.precision, earlier, key=lambda one: one.rounding)


def _refusal(folder: Folder, found: str) -> InputError:
    return InputError(
        f"{folder.path} holds a different run: {found}. The model, a function of yours, or something that one of "
        "them reads has changed since, or saved work is damaged. Choose another folder, or delete this one."
    )
