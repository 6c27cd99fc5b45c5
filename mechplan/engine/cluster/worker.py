"""A worker process, and what travels to it: tasks without their model, and the model only where it has to.

Pickles pass between one run's own processes, through Ray. None is ever read from a file.
"""

from __future__ import annotations

import io
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mechplan.core.errors import InputError, MechplanWarning
from mechplan.core.portable import ByPosition, Portable
from mechplan.core.runtime import Runtime
from mechplan.core.store.fingerprint import fingerprint
from mechplan.core.store.folder import Folder, Piece
from mechplan.engine.models.adapter import Adapter, adapt
from mechplan.engine.models.checkpoint import ORGANISM
from mechplan.engine.models.devices import choose_device
from mechplan.engine.models.identity import model_digest
from mechplan.engine.models.load import load
from mechplan.engine.models.precision import measured
from mechplan.engine.session import FLAGS, Session


class Recipe(NamedTuple):
    """How a worker may find the driver's model by itself, and how it knows that it has."""

    name: str | None
    revision: str | None
    dtype: str
    digest: str
    logits: list[float]

    @classmethod
    def of(cls, adapter: Adapter) -> Recipe:
        facts, name = adapter.describe(), getattr(adapter.cfg, "mechplan_name", None)
        # A worker would have to train an organism, which takes longer than sending it.
        name = None if name is None or name.startswith(ORGANISM) else name
        return cls(name, facts["revision"], facts["dtype"], digest(adapter), _logits(adapter))

    def matches(self, adapter: Adapter) -> bool:
        if digest(adapter) != self.digest:
            return False
        ours, theirs = torch.tensor(_logits(adapter)), torch.tensor(self.logits)
        tolerance = measured(adapter.dtype, adapter.device).tolerance
        return bool((ours - theirs).norm() <= tolerance * (theirs - theirs.mean()).norm())


class Outcome(NamedTuple):
    piece: Piece | None
    refusal: str | None  # the message of an InputError
    warnings: list[str]
    executors: set[str]


def digest(adapter: Adapter) -> str:
    """A worker needs the hook points that the flags turn on, too."""
    flags = [bool(getattr(adapter.cfg, flag, None)) for flag in FLAGS]
    return fingerprint([model_digest(adapter), flags, adapter.encoder, adapter.context])


def _logits(adapter: Adapter) -> list[float]:
    """They show differences that the weights don't, such as a changed setting or another library version."""
    with adapter.evaluating():
        tokens = torch.arange(min(8, adapter.context))[None] * 37 % adapter.vocab
        return adapter.logits(tokens)[0, -1, :256].float().tolist()


def packed_task(task: Callable[[], Piece], model: Any) -> bytes:
    """A task, with a name in place of each thing that the worker has its own of."""
    from ray import cloudpickle

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, Session | Adapter):
                if (value.adapter if isinstance(value, Session) else value).model is not model:
                    raise pickle.PicklingError("it uses a second model")
                return ("session", value.runtime) if isinstance(value, Session) else ("adapter", None)
            if isinstance(value, Runtime):
                return "runtime", astuple(value)
            if isinstance(value, Folder):  # the driver's disk; it saves the whole piece when that comes back
                return "folder", None
            if isinstance(value, Portable):  # pickled, it would be a plain tensor
                return "by position" if isinstance(value, ByPosition) else "portable", value.plain()
            if isinstance(value, Tensor) and value.device.type != "cpu":
                return "tensor", value.detach().cpu()
            if value is model or (value is model.tokenizer and value is not None):
                return "model" if value is model else "tokenizer", None
            return None

    Packer(buffer := io.BytesIO()).dump(task)
    return buffer.getvalue()


def packed_model(model: Any) -> bytes:
    from ray import cloudpickle

    class Packer(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # Hugging Face's own hooks refer to a context variable, which can't be copied. The worker has the same one.
            if type(value).__name__ == "CompileableContextVar":
                home = sys.modules[type(value).__module__]
                return getattr, (home, next(name for name, entry in vars(home).items() if entry is value))
            return super().reducer_override(value)

    packing = SimpleNamespace(__name__="cloudpickle", Pickler=Packer)
    torch.save(model, buffer := io.BytesIO(), pickle_module=packing, pickle_protocol=4)
    return buffer.getvalue()


class Worker:
    """Holds one copy of the model, and runs one task at a time."""

    def __init__(self, threads: int, gpus: float, import_path: Sequence[str]):
        torch.set_num_threads(threads)
        sys.path += [entry for entry in import_path if entry not in sys.path]
        self.device, self.spread = choose_device(None if gpus else "cpu"), gpus > 1
        self.model: Any = None
        self.sessions: dict[Runtime, Session] = {}

    def find(self, recipe: Recipe) -> bool:
        """Whether the model's name gives the driver's very model here."""
        if recipe.name is None:
            return False
        where: dict[str, Any] = {"device_map": "auto"} if self.spread else {"device": self.device}
        try:
            return self._adopt(load(recipe.name, dtype=recipe.dtype, revision=recipe.revision, **where), recipe)
        except InputError:
            return False

    def receive(self, packed: bytes, recipe: Recipe) -> bool:
        """Whether the model that the driver sent is the same here."""
        place = None if self.spread else self.device
        model = torch.load(io.BytesIO(packed), map_location=place, weights_only=False)
        model.cfg.device = model.cfg.device if self.spread else self.device
        return self._adopt(model, recipe)

    def _adopt(self, model: Any, recipe: Recipe) -> bool:
        self.model = model if recipe.matches(adapt(model)) else None
        return self.model is not None

    def run(self, packed: bytes) -> Outcome:
        piece = refusal = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", MechplanWarning)
            try:
                piece = self._unpacked(packed)()
            except InputError as error:
                refusal = str(error)
        said = [str(one.message) for one in caught if issubclass(one.category, MechplanWarning)]
        return Outcome(piece, refusal, said, {name for one in self.sessions.values() for name in one.executors})

    def _unpacked(self, packed: bytes) -> Callable[[], Piece]:
        for session in self.sessions.values():
            session.executors = set()
        unpickler = type("Unpacker", (pickle.Unpickler,), {"persistent_load": self._own})(io.BytesIO(packed))
        try:
            return unpickler.load()
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"A Ray worker lacks code that an edit or a metric uses ({error}). "
                "Install it on every node, or define it in the script that you run."
            ) from None

    def _own(self, name: tuple[str, Any]) -> Any:
        kind, detail = name
        makers = {
            "model": lambda: self.model,
            "tokenizer": lambda: self.model.tokenizer,
            "adapter": lambda: adapt(self.model),
            "session": lambda: self.sessions.setdefault(detail, Session(self.model, detail)),
            "runtime": lambda: replace(Runtime(*detail), workers=0, ray=None, progress=False),
            "folder": Folder,
            "portable": lambda: detail.as_subclass(Portable),
            "by position": lambda: detail.as_subclass(ByPosition),
            "tensor": lambda: detail.to(self.device),
        }
        return makers[kind]()
