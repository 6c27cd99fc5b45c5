"""Where features and an annotator's answers are kept."""

from os import PathLike
from pathlib import Path
from typing import TypeAlias

from mechplan import toolkit

Cache: TypeAlias = "str | PathLike[str] | bool"


def cache_folder(cache: Cache) -> Path | None:
    """True is the user's cache folder, and False is none."""
    if isinstance(cache, bool):
        return toolkit.cache_folder() if cache else None
    return Path(cache).expanduser()
