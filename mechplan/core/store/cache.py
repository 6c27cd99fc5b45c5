"""Where things that are slow to make, and can be made again, are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$MECHPLAN_CACHE`, or else mechplan's folder in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mechplan"
    return Path(os.environ.get("MECHPLAN_CACHE") or default).expanduser()
