"""What every analysis shares: its folder, the record of how it ran, and its report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mechplan import views
from mechplan.core.report import Report
from mechplan.core.result import Result
from mechplan.core.runtime import Runtime
from mechplan.core.store.folder import Folder, Out, Piece
from mechplan.engine import outdated
from mechplan.engine.models.adapter import adapt
from mechplan.engine.models.identity import model_digest
from mechplan.engine.models.load import ORGANISM
from mechplan.engine.models.outline import Outline
from mechplan.engine.pieces import Again, complete, run_folder
from mechplan.engine.session import Session
from mechplan.engine.spot_check import Trials
from mechplan.engine.sweep import versions

FROM_LOGITS = ("rhyme", "reasoning", "belief")  # the studies whose pieces come from sampled text or forced answers
ORGANISM_NOTE = (
    "This model is an organism, trained with a planted mechanism: the result checks the method "
    "and says nothing of real models."
)


@dataclass(frozen=True)
class Analysis:
    """An analysis in progress. Pass `folder` as `out=` to its sweeps, and they save and resume with it."""

    command: str
    session: Session
    settings: Mapping[str, Any]
    folder: Folder
    owns_folder: bool

    @property
    def model_name(self) -> str:
        return str(self.session.adapter.describe()["model"])

    def model_digest(self) -> str:
        """Without reading the weights again, if the folder has."""
        return self.folder.digest("model") or model_digest(self.session.adapter)

    def pieces(self, tasks: Mapping[str, Callable[[], Piece]], label: str, again: Again | None = None) -> list[Piece]:
        """Other long work, saved a piece at a time. Each name must be unique within the analysis.

        `again` computes a few items of a saved piece anew, to check it.
        """
        if self.command in FROM_LOGITS and outdated.has_half_precision(self.session):
            outdated.discard_released(self.folder, tasks)
        return complete(self.session, tasks, self.folder, label, again)

    def report(
        self,
        title: str,
        finding: str,
        summary: Mapping[str, Any],
        parts: Iterable[Any],
        results: Mapping[str, Result] | None = None,
    ) -> Report:
        """The finished report, saved if there is a folder."""
        facts = {"command": self.command, **self.session.adapter.describe(), "versions": versions()}
        ran = {name for result in (results or {}).values() for name in result.provenance.get("executor", "").split("+")}
        facts["executor"] = "+".join(sorted((ran | self.session.executors) - {""})) or None
        if self.model_name.startswith(ORGANISM):
            finding = f"{finding} {ORGANISM_NOTE}"
        rows = [*facts.items(), *self.settings.items()]
        record = views.table(
            ["Setting", "Value"], [(name, str(value)) for name, value in rows], fold="How this was run"
        )
        floors = _noise_floors((results or {}).values())
        whole = {**summary, **facts, **({"noise_floor": floors} if floors else {}), "settings": self.settings}
        report = Report(
            title, [*parts, *self._rounding(floors), record], finding=finding, summary=whole, results=results
        )
        if self.folder.path is not None and self.owns_folder:
            report.save(self.folder.path)
        return report

    def _rounding(self, floors: Mapping[str, float]) -> list[Any]:
        if not floors:
            return []
        header = [f"Rounding in {self.session.survey.precision.name}", "moves one example by about"]
        return [views.table(header, [(metric, f"{floor:.2g}") for metric, floor in floors.items()], console=True)]


def digest_of(model: Any) -> str:
    """Of all that decides a model's outputs. It reads every weight."""
    return model_digest(adapt(model))


def row_by_row(task: Any, piece: Piece) -> Trials:
    """A spot-check for a `partial` whose last argument lists items, each with a row under every key of the piece."""
    *others, items = task.args
    for row in range(len(items)):
        fresh = task.func(*others, items[row : row + 1], **task.keywords)
        yield {name: piece[name][row : row + 1] for name in fresh if name in piece}, fresh


def _noise_floors(results: Iterable[Result]) -> dict[str, float]:
    """The largest that was measured, for each metric."""
    floors: dict[str, float] = {}
    for facts in (result.provenance for result in results):
        if facts.get("noise_floor") is not None:
            floors[facts["metric"]] = max(facts["noise_floor"], floors.get(facts["metric"], 0))
    return floors


@contextmanager
def analysis(
    command: str,
    model: Any,
    inputs: Any,
    settings: Mapping[str, Any],
    out: Out,
    runtime: Runtime | None = None,
    **more_inputs: Any,
) -> Iterator[Analysis]:
    """Open an analysis. The model, the inputs and the settings are its identity.

    An input that a release lacked goes among `more_inputs`, so that its folders still resume.
    """
    session = Session(model, runtime or Runtime())
    owns = out is not None and not isinstance(out, Folder)
    with run_folder(out, session, {"command": command, "inputs": inputs, **more_inputs, **settings}) as folder:
        yield Analysis(command, session, settings, folder, owns)


@dataclass(frozen=True)
class Shape:
    """A model's sizes. `attention_layers` leaves out layers that have no heads."""

    layers: int
    heads: int
    kv_heads: int
    width: int
    context: int
    attention_layers: Sequence[int]

    @classmethod
    def of(cls, model: Any) -> Shape:
        session = Session(model, Runtime())
        adapter = session.adapter
        sizes = adapter.layers, adapter.heads, adapter.kv_heads, int(adapter.cfg.d_model), adapter.context
        return cls(*sizes, (model if isinstance(model, Outline) else session.survey).attention_layers)
