"""An edit that changes or reads units, as an edit of whole slices, which is all that the executors know."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from mechplan.core.edits import Edit
from mechplan.engine.models.readouts import Readout
from mechplan.engine.planning.checks import edited
from mechplan.engine.planning.jobs import Input, Read


def on_slices(edit: Edit, target: Readout | None, inputs: Sequence[Input]) -> Edit:
    sources = [given.readout if isinstance(given, Read) else None for given in inputs]
    if target is None and not any(sources):
        return edit
    reads_runs = any(isinstance(given, Read) for given in inputs)
    batched = edit.batched or edit.copies or (edit.kind is not None and not reads_runs)
    fn = _OnUnits(edit, target, sources, batched)
    return Edit(edit.site, fn, *edit.sources, pointwise=edit.pointwise, align=edit.align, batched=batched)


@dataclass(eq=False)
class _OnUnits:
    edit: Edit
    target: Readout | None
    sources: Sequence[Readout | None]
    batched: bool

    def __post_init__(self) -> None:
        if not self.edit.is_built_in:
            self.__module__ = "a user's"  # so that it is checked as their function would be

    def __call__(self, current: Tensor, *inputs: Tensor) -> Tensor:
        units = current if self.target is None else self.target.read(current)
        given = [
            self._fitted(value, units) if source is None else source.read(value)
            for source, value in zip(self.sources, inputs, strict=True)
        ]
        new = edited(self.edit, "A run", units, given)
        return new if self.target is None else self.target.write(current, new)

    def _fitted(self, value: Tensor, units: Tensor) -> Tensor:
        """A block of constants has as many axes as the hook point's slices, which may have one for heads."""
        return value.squeeze(1) if self.batched and value.ndim > units.ndim else value
