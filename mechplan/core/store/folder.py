"""A run's folder: what the run is, and the pieces of work that it has finished."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from safetensors import SafetensorError, safe_open

from mechplan.core.errors import InputError
from mechplan.core.store import corrected
from mechplan.core.store.arrays import as_safetensors, mapped_arrays
from mechplan.core.store.files import check_version, parse_json, plain, read_versioned, write_atomic, write_json
from mechplan.core.store.fingerprint import fingerprint
from mechplan.core.store.lock import Lock

FORMAT_VERSION = 1
OUTPUTS = ("pieces", "summary.json", "report.json", "report.html", "result.safetensors", "circuit.json")

Piece: TypeAlias = dict[str, Any]  # arrays, and values that JSON can hold
Out: TypeAlias = "str | PathLike[str] | Folder | None"


def write_tensors(path: Path, piece: Mapping[str, Any], version: int = FORMAT_VERSION) -> None:
    """Store arrays as safetensors, with everything else as JSON in the file's header."""
    arrays = {name: entry for name, entry in piece.items() if isinstance(entry, np.ndarray)}
    rest = {name: entry for name, entry in piece.items() if name not in arrays}
    header = json.dumps(plain({**rest, "format_version": version}))
    write_atomic(path, as_safetensors(arrays, {"mechplan": header}))


def read_tensors(path: Path, version: int = FORMAT_VERSION, mapped: bool = False) -> Piece:
    """With `mapped`, large arrays are read only as they are used. Writing to them never alters the file."""
    try:
        with safe_open(path, "np") as file:
            header = parse_json((file.metadata() or {}).get("mechplan") or "null", str(path))[0]
            rest = check_version(header, version, str(path))
            del rest["format_version"]
            large = mapped_arrays(path) if mapped else {}
            return rest | large | {name: file.get_tensor(name) for name in file.keys() if name not in large}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} can't be read ({error}). Check the path, and that the file is whole.") from None


@dataclass(frozen=True)
class Folder:
    """An open run folder. With no path, nothing is kept."""

    path: Path | None = None

    def load(self, name: str) -> Piece | None:
        """A finished piece. One that is missing or damaged is simply computed again."""
        try:
            return None if self.path is None else read_tensors(_piece_file(self.path, name), mapped=True)
        except InputError:
            return None

    def save(self, name: str, piece: Piece) -> None:
        if self.path is not None:
            write_tensors(_piece_file(self.path, name), piece)

    def discard(self, name: str) -> None:
        if self.path is not None:
            _piece_file(self.path, name).unlink(missing_ok=True)


def _piece_file(folder: Path, name: str) -> Path:
    return folder / "pieces" / f"{name}.safetensors"


@contextmanager
def open_folder(out: Out, identity: Mapping[str, Any]) -> Iterator[Folder]:
    """Claim a folder for the run that `identity` defines. A `Folder` is already some larger run's."""
    if out is None or isinstance(out, Folder):
        yield out or Folder()
        return
    path = Path(out).expanduser()
    lock = Lock(path / "writer.lock")
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise InputError(f"{path} can't be written to ({error.strerror}). Choose a writable folder.") from None
    try:
        _claim(path, identity)
        for draft in path.glob("pieces/.*.tmp"):
            draft.unlink()
        yield Folder(path)
    finally:
        lock.release()


def _claim(path: Path, parts: Mapping[str, Any]) -> None:
    identity = {name: fingerprint([part]) for name, part in parts.items()}
    record = path / "run.json"
    work = [name for name in OUTPUTS if (path / name).exists()]
    if work and not record.exists():
        raise InputError(f"{path} holds {work[0]} from something else. Choose another folder, or empty this one.")
    held = read_versioned(record, FORMAT_VERSION).get("identity", {}) if record.exists() else {}
    differing = {name: parts.get(name) for name in held if held[name] != identity.get(name)}
    if work and differing and corrected.has_other_tokens(path, held, differing):
        corrected.set_aside(path, [*OUTPUTS, "results", "probes.safetensors", "decisions.jsonl"])
        work = []
    if not work:  # a run that was refused before it began has no claim
        write_json(record, {"format_version": FORMAT_VERSION, "identity": identity})
        return
    # A setting that a later release adds is absent from an earlier release's record.
    if changed := sorted(differing):
        # The dtype is part of the model, and its default has changed. It is part of a folder's default name too.
        hint = (
            f" If only the dtype differs, go on with --out {path} and the one that the run began in: --dtype bfloat16 "
            '(in Python, dtype="bfloat16"), once the default for every model on CUDA, or --dtype float32.'
        )
        raise InputError(
            f"{path} holds a different run (not the same: {', '.join(changed)}). "
            f"Choose another folder, or delete this one.{hint if 'model' in changed else ''}"
        )
