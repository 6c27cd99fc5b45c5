"""A model, prompts and edits. A run is immutable, and computes nothing until it is asked."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechplan.core.edits import Edit
from mechplan.core.errors import InputError, brief
from mechplan.core.groups import groups_of
from mechplan.core.metrics import Metric, Readable, Sample, Sampling
from mechplan.core.pairs import Pairs
from mechplan.core.positions import Position, as_span
from mechplan.core.prompts import Prompts, one_each
from mechplan.core.runtime import Runtime
from mechplan.core.selection import Which, indices
from mechplan.core.sites import Site, Source, logits
from mechplan.core.store.folder import Out
from mechplan.core.tokens import Example, common_prefix
from mechplan.engine import export, means, subset, sweep, top_tokens
from mechplan.engine.downloads import downloaded
from mechplan.engine.execute import in_order, read_blocks, uncopied
from mechplan.engine.executors.blocks import own_copy
from mechplan.engine.gradients import through_edits
from mechplan.engine.models.adapter import Hook
from mechplan.engine.models.outline import Outline
from mechplan.engine.planning import weightless
from mechplan.engine.planning.binding import Placed, bind
from mechplan.engine.session import Session
from mechplan.results.report import Report
from mechplan.results.result import Result


class Run:
    """A TransformerLens `model` on some `prompts`, under some edits. Nothing is computed until it is asked for.

    The prompts are `Prompts`, or a list of texts, of chats or of token ids. `runtime` is a `Runtime`, which sets memory
    and workers. A run never changes, and leaves no hook on the model: `edit` and the like return a new run. Each of
    `examples` has its `id`, `text`, `tokens`, `words`, `spans` and `columns`.

    >>> run = mp.Run(model, ["When Alice and Ben left, Ben gave a book to", "Then Alice gave the key to"])
    >>> ablated = run.edit(mp.patch(mp.head(1, 0), 0))
    >>> ablated[mp.resid(2, -1)].shape  # (example, position, d_model)
    torch.Size([2, 1, ...])
    >>> texts = ablated.generate(mp.Sampling(max_tokens=2))
    """

    def __init__(self, model: Any, prompts: Prompts | Iterable[Any], *, runtime: Runtime | None = None):
        self.session = Session(model, runtime or Runtime())
        self._start(prompts)

    @classmethod
    def paired(cls, model: Any, pairs: Pairs, *, runtime: Runtime | None = None) -> tuple[Run, Run]:
        """Two runs of a `model`, under one `runtime`: on the bases of some `pairs`, and on their donors."""
        if not isinstance(pairs, Pairs):
            found = "a DataFrame" if hasattr(pairs, "columns") else brief(pairs)
            raise InputError(f"Found {found} as the pairs. Give Pairs(...), or Pairs.read of a path or a DataFrame.")
        base = cls(model, pairs.base, runtime=runtime)
        return base, base.on(pairs.donor)

    def _start(self, prompts: Prompts | Iterable[Any]) -> None:
        prompts = prompts if isinstance(prompts, Prompts) else Prompts(prompts)
        self.placed: tuple[Placed, ...] = ()
        self.hooks: tuple[Hook, ...] = ()
        self._set_examples(prompts.encode(self.session.adapter.encoder))

    def _set_examples(self, examples: Iterable[Example]) -> None:
        self.examples = tuple(examples)
        for example in self.examples:
            self.session.check_length(example)
            self.session.check_tokens(example.tokens, example.where)

    @property
    def model(self) -> Any:
        """The TransformerLens model."""
        return self.session.adapter.model

    @property
    def tokens(self) -> Int[Tensor, "example pos"]:
        """The tokens that are used, padded on the right with 0. `examples[i].words` has them as text."""
        rows = [torch.tensor(example.tokens) for example in self.examples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.session.adapter.device)

    @property
    def groups(self) -> list[int]:
        """Each example's group. A pair goes with its duplicates, its mirror image, and those of its column "group"."""
        return groups_of(self.examples)

    def __len__(self) -> int:
        return len(self.examples)

    def __repr__(self) -> str:
        return f"Run({len(self)} examples, {len(self.placed) + len(self.hooks)} edits)"

    def _identity(self) -> list[Any]:
        return [self.examples, self.placed, self.hooks]

    def on(self, prompts: Prompts | Iterable[Any]) -> Run:
        """An unedited run of the same model and runtime on other `prompts`."""
        run = copy.copy(self)
        run._start(prompts)
        return run

    def subset(self, which: Which) -> Run:
        """This run on some examples. `which` is a number, a slice, a list or a mask. Its edits are cut to match."""
        return subset.of(self, indices(which, len(self)), {})

    def edit(self, *edits: Edit | Hook | Iterable[Edit | Hook]) -> Run:
        """A new run with more `edits`, which apply in order.

        Each is an `Edit`, a list of them, or a TransformerLens `(name, function)` hook. With such a hook the whole
        model runs every time, which is slower.
        """
        run = copy.copy(self)
        for edit in _flatten(edits):
            if isinstance(edit, Edit):
                run.placed += (Placed(edit, self.examples),)
            else:
                run.hooks += export.named_hooks(self.session, *edit)
        return run

    def branch(self, at: Position, text: str | Sequence[str] = "") -> Run:
        """A new run, in which each prompt is cut after the position `at` and goes on with other `text`.

        Give one text for all, or a list. Edits stay on the tokens that remain, and "target" is the new last token.

        >>> base.branch("source", " gave").examples[0].words[-1]
        ' gave'
        """
        texts = [text] * len(self) if isinstance(text, str) else one_each("text", text, len(self))
        run = copy.copy(self)
        run._set_examples(_branched(example, at, more) for example, more in zip(self.examples, texts, strict=True))
        return run

    def at(self, site: Site) -> Source:
        """A `site` in this run, for an edit at another site, or a metric, to read. Nothing is computed yet.

        >>> moved = base.edit(mp.patch(mp.resid(1, "target"), donor.at(mp.resid(1, "source"))))
        """
        return Source(self, site)

    def stream(self, *reads: Readable) -> Iterator[list[Any]]:
        """For each example in turn, a list with a value for each of `reads`. Memory stays flat.

        The reads, and their values, are as in `Metric`.

        >>> norms = [low.norm() / high.norm() for low, high in base.stream(mp.resid(1), mp.resid(2))]
        """
        for values in uncopied(self, *reads):
            yield list(map(own_copy, values))

    def download(
        self, *reads: Readable, reduce: Callable[..., Sequence[Tensor]] | None = None
    ) -> Iterator[list[np.ndarray]]:
        """As `stream`, but the values of `reads` come as numpy arrays, with fewer waits for a GPU.

        `reduce` takes one example's values and returns the tensors to keep of them. It runs on the device.

        >>> means = [mean for (mean,) in base.download(mp.resid(1), reduce=lambda x: [x.mean(0)])]
        """
        rows = self.stream(*reads)
        kept = rows if reduce is None else (reduce(*row) for row in rows)
        for row in downloaded(kept):
            yield [one.numpy().copy() for one in row]

    def read(self, site: Readable) -> list[Any]:
        """A list of each example's activation at a `site`. They may differ in length; `run[site]` stacks them.

        An edit's tensors get gradients through them, if they require them.
        """
        if learned := through_edits.learned_in(self, site):
            return through_edits.tracked(self, site, [value for (value,) in uncopied(self, site)], learned)
        return [value for (value,) in self.stream(site)]

    def __getitem__(self, site: Readable) -> Float[Tensor, "example ..."]:
        """The slices at a site, stacked, in float32. An edit's tensors get gradients, if they require them."""
        slices = self.read(site) if through_edits.learned_in(self, site) else [x for (x,) in uncopied(self, site)]
        if len(shapes := {tuple(one.shape) for one in slices}) > 1:
            raise InputError(
                f"The examples' slices differ in shape ({brief(sorted(shapes))}), so they can't be stacked. "
                "Use run.read(site) for a list, or name positions that all of them have."
            )
        return torch.stack(slices)

    def mean(self, site: Site, by: Literal["position"] | None = None) -> Float[Tensor, "..."]:
        """The mean activation at a `site`: over the examples with `by="position"`, and else over positions as well.

        Row k of the mean by position is over the examples that have a k-th position at the site, and in a patch a
        shorter prompt takes the first rows. The mean over all positions warns where the first token, which is huge in
        most models, swamps it.

        >>> site = mp.mlp_out(1)
        >>> mean_ablated = base.edit(mp.patch(site, base.mean(site, by="position")))
        """
        if by not in (None, "position"):
            raise InputError(f'by is "position" or None: found {brief(by)}.')
        return means.overall(self, site) if by is None else means.by_position(self, site)

    def top_tokens(self, example: int = 0, pos: Position = None, layers: Iterable[int] | None = None) -> Report:
        """A `Report` that draws the logit lens for the `example` with this index: its likeliest next tokens.

        By default `layers` is every layer, and `pos` the last 16 positions. The report's `tokens` and `probabilities`
        have the axes (layer, position, rank), with the model's own output as the last layer.
        """
        return top_tokens.report(self.subset([example]), pos, layers)

    def shuffled(self, seed: int = 0) -> Run:
        """This run's prompts in an order drawn from `seed`, none in its own place. Patch from it to resample.

        The run must have no edits. Where prompts differ in length, patch a span, or line them up at their ends and
        leave out the first token:

        >>> resampled = base.edit(mp.patch(mp.mlp_out(1, slice(1, None)), base.shuffled(), align="last"))
        """
        if len(self) < 2 or self.placed or self.hooks:
            raise InputError(f"Shuffling takes an unedited run of two or more examples: found {self}.")
        cycle = np.random.default_rng(seed).permutation(len(self))
        run = copy.copy(self)
        run.examples = tuple(self.examples[i] for i in np.roll(cycle, 1)[cycle.argsort()])
        return run

    def generate(self, sampling: Sampling | None = None) -> list[list[Sample]]:
        """For each example, a list of the texts that the model writes after it, under this run's edits.

        `sampling` is a `Sampling`, by default 20 greedy tokens. A text is a string that also has its `tokens`, and
        `finished`, which is false where it ran into the limit.
        """
        return self.read(sampling or Sampling())

    @staticmethod
    def generate_each(runs: Sequence[Run], sampling: Sampling | None = None) -> list[list[list[Sample]]]:
        """What `generate` gives with this `sampling` for each of some `runs`, sooner, since they share batches.

        The runs are of one model, and have as many examples each.
        """
        if len({(id(run.model), len(run)) for run in runs}) != 1:
            raise InputError(f"Found {brief(list(runs))}. Give runs of one model, with as many examples in each.")
        texts = in_order(read_blocks(runs, [sampling or Sampling()]), len(runs[0]))
        return [[next(texts)[0] for _ in range(len(run))] for run in runs]

    def measure(self, metric: Metric, *, out: Out = None, seed: int = 0) -> Result:
        """A `Result` with the value of a `metric` for each example, and their mean with its interval.

        `out` is a folder to save in and resume from, and `seed` seeds the statistics.
        """
        return sweep.measure(self, metric, out, seed)

    def sweep(
        self,
        variant: Callable[..., Any],
        over: Mapping[str, Iterable[Any]],
        metric: Metric,
        *,
        donor: Run | None = None,
        title: str = "",
        out: Out = None,
        seed: int = 0,
    ) -> Result:
        """A `Result` with the value of a `metric` for each example, under the edits of each cell of a grid.

        `over` maps each axis's name to its values. `variant` is called with one value from each axis: by name if its
        arguments are named after the axes, and otherwise in order. It returns edits for this run, a whole run, or None
        for a cell that is not measured. With a `donor` run, effects are scaled so that this run is 0 and the donor 1;
        without, they are changes in the metric. `title` is for the figure. `out` is a folder to save in and resume
        from, and `seed` seeds the statistics.

        >>> def variant(layer):
        ...     return mp.patch(mp.mlp_out(layer, "source"), donor)
        >>> base.sweep(variant, {"layer": range(3)}, mp.logit_diff(), donor=donor).effect.shape
        (3,)
        """
        return sweep.sweep(self, variant, over, metric, donor, title, out, seed)

    def check(self, *reads: Readable) -> None:
        """Raise now, before any long work, whatever this run's edits or these `reads` (as in `Metric`) would raise."""
        if isinstance(self.model, Outline):
            self._check_tokens(reads)
        else:
            bind([self], reads or (logits(),))

    def _check_tokens(self, reads: Sequence[Readable]) -> None:
        weightless.check_reads(self.session, self.examples, reads)
        for placed in self.placed:
            for donor in (source for source in placed.edit.sources if isinstance(source, Run)):
                weightless.check_spans(placed.edit, placed.examples, donor.examples)

    def fwd_hooks(self) -> list[Hook]:
        """The edits as a list of plain TransformerLens hooks. They fit only `run.tokens`.

        >>> run = base.edit(mp.patch(mp.head(1, 0), donor))
        >>> logits = model.run_with_hooks(run.tokens, fwd_hooks=run.fwd_hooks())
        """
        return export.fwd_hooks(self)


def _flatten(edits: Iterable[Any]) -> Iterator[Any]:
    for edit in edits:
        raw = isinstance(edit, tuple) and len(edit) == 2 and callable(edit[1])
        if isinstance(edit, Edit) or raw:
            yield edit
        elif isinstance(edit, Iterable) and not isinstance(edit, str | Tensor):
            yield from _flatten(edit)
        else:
            raise InputError(
                f"Found {brief(edit)}. An edit is an Edit, as from patch(), or a (hook name, function) pair."
            )


def _branched(example: Example, at: Position, more: str) -> Example:
    last = example.positions(as_span(at))[-1]
    if example.text is None:
        text, offsets = None, example.offsets[:0]
        tokens = example.tokens[: last + 1] + (example.encoder.bare(more, example.where)[0] if more else ())
    else:
        text = example.text[: example.offsets[last][1]] + more
        tokens, offsets = example.encoder.encode(text, example.where)
    kept = common_prefix(example.tokens, tokens)
    spans = {name: left for name, held in example.spans.items() if (left := tuple(p for p in held if p < kept))}
    spans["target"] = (len(tokens) - 1,)
    released = example.as_released and partial(_branched_as_released, example.as_released, at, more)
    return replace(example, tokens=tokens, spans=spans, text=text, offsets=offsets, as_released=released, _known={})


def _branched_as_released(as_released: Callable[[str], Example], at: Position, more: str, date: str) -> Example:
    return _branched(as_released(date), at, more)
