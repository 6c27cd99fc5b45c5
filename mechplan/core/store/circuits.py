"""circuit.json. Version 1 is a discovery's edges; version 2 adds positions, and circuits of heads and MLPs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

from mechplan.core.circuit_parts import MOST_NUMBER, Edge, Head, Kept, written
from mechplan.core.errors import InputError, brief, warn
from mechplan.core.store.files import check_version, parse_json, read_text, write_json

FORMAT_VERSION = 2
NAME = "circuit.json"
KINDS = ("heads", "mlps", "edges")
EDGE_KEYS = ("sender", "receiver", "position")
RECORDED = ("model", "revision", "shape", "method", "threshold", "faithfulness", "intervals")


def read(path: str | PathLike[str]) -> tuple[Path, dict[str, Any], dict[str, Any]]:
    """The file, its heads, MLPs and edges, and what else it records. One that was written by hand needs no version."""
    file = Path(path).expanduser()
    file = file / NAME if file.is_dir() else file
    record, *more = parse_json(read_text(file), str(file)) or [None]
    if more or not isinstance(record, dict) or "verdict" in record or all(record.get(kind) is None for kind in KINDS):
        raise InputError(f'{file} is not a circuit. Give the {NAME} of a discovery, or {{"heads": [[9, 9], [9, 6]]}}.')
    if "format_version" in record:
        check_version(record, FORMAT_VERSION, str(file))
    if unread := sorted(record.keys() - {"format_version", *KINDS, *RECORDED}):
        warn(f"{file}: {brief(unread)} will not be read. A circuit's parts are {', '.join(KINDS)}.")
    given = {kind: record.get(kind) for kind in KINDS}
    facts = {name: record[name] for name in RECORDED if name in record}
    _check_shape(file, facts.get("shape"))
    if isinstance(edges := given["edges"], list):
        given["edges"] = [_edge(edge, f"{file}, edge {number}") for number, edge in enumerate(edges, 1)]
        if edges and all(isinstance(edge, dict) and isinstance(edge.get("score"), Real) for edge in edges):
            facts |= {"scores": [edge["score"] for edge in edges], "bounds": [edge.get("interval") for edge in edges]}
    return file, given, facts


def _edge(edge: Any, where: str) -> Any:
    if not isinstance(edge, dict):
        return edge
    if unknown := sorted(edge.keys() - {*EDGE_KEYS, "score", "interval"}):
        raise InputError(f"{where}: found the key {brief(unknown[0])}. An edge has {', '.join(EDGE_KEYS)}.")
    return [edge.get(name) for name in EDGE_KEYS]


def _check_shape(file: Path, shape: Any) -> None:
    sizes = [shape.get(name) for name in ("layers", "heads", "groups")] if isinstance(shape, dict) else [None]
    if shape is not None and not all(isinstance(size, int) and 0 < size <= MOST_NUMBER for size in sizes):
        raise InputError(f'{file}: "shape" holds {brief(shape)}. Give layers, heads and groups, or leave it out.')


def write(
    path: str | PathLike[str],
    heads: Sequence[Head] | None,
    mlps: Sequence[int] | None,
    edges: Sequence[Edge] | None,
    positions: Kept,
    facts: Mapping[str, Any],
) -> None:
    at = {part: [written(span)] for part, span in positions.items()}
    record: dict[str, Any] = {
        "format_version": 1 if edges and not positions else FORMAT_VERSION,
        **{name: facts[name] for name in RECORDED if name in facts},
        "heads": heads and [[*head, *at.get(head, [])] for head in heads],
        "mlps": mlps and [[layer, *at[layer]] if layer in at else layer for layer in mlps],
    }
    if edges is not None:
        record["edges"] = [dict(zip(EDGE_KEYS, [*edge, *at.get(edge, [])], strict=False)) for edge in edges]
        for edge, score, bounds in zip(record["edges"], facts.get("scores", ()), facts.get("bounds", ()), strict=False):
            edge |= {"score": score, "interval": bounds}
    file = Path(path).expanduser()
    write_json(file / NAME if file.is_dir() else file, record)
