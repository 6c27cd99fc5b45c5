"""The rows of a DataFrame or a Parquet file, as plain Python values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mechplan.core.errors import InputError, brief
from mechplan.core.store import files

PARQUET = b"PAR1"
BATCH_ROWS = 256

CountCheck = Callable[[int], None]  # refuses too many rows, before they are read


def frame_records(frame: Any, check_count: CountCheck) -> list[Any]:
    """From pandas, from whatever has `to_pandas`, or from a list of dicts."""
    import pandas as pd

    if not isinstance(frame, pd.DataFrame | list | tuple) and not hasattr(frame, "to_pandas"):
        raise InputError(f"Found {brief(frame)} as the table. Give a file's path, a DataFrame or a list of dicts.")
    check_count(len(frame))
    if isinstance(frame, list | tuple):
        return [_cell(record, pd.isna) for record in frame]
    frame = frame if isinstance(frame, pd.DataFrame) else frame.to_pandas()
    if not frame.columns.is_unique:
        raise InputError(f'The table has two columns "{frame.columns[frame.columns.duplicated()][0]}". Rename one.')
    return _filled([_cell(record, pd.isna) for record in frame.to_dict("records")])


def parquet_records(data: bytes, path: str, check_count: CountCheck) -> list[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f'{path} is a Parquet file, which needs the package "pyarrow". Run pip install pyarrow, or save it as CSV.'
        ) from None
    records: list[Any] = []
    size = 0
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        check_count(file.metadata.num_rows)
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        for batch in file.iter_batches(BATCH_ROWS, columns=names, use_threads=False):
            size += batch.nbytes
            if size > files.MAX_BYTES:
                raise files.too_large(path)
            records += [_cell(record, lambda value: value != value) for record in batch.to_pylist()]
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} can't be read as Parquet ({error}). Check that the file is whole.") from None
    return _filled(records)


def _filled(records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [record for record in records if any(entry is not None for entry in record.values())]


def _cell(value: Any, is_missing: Callable[[Any], Any]) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _cell(entry, is_missing) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_cell(entry, is_missing) for entry in value]
    return None if is_missing(value) is True else value
