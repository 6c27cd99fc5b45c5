"""Preaction probes and the PaMER memory controller."""

import importlib
from typing import Any

# Imported on first use, so that reading a file or opening a store needs no torch.
_HOMES = {
    "bundle": ("Bundle",),
    "controller": ("Controller", "Policy"),
    "endpoint": ("Annotator", "Endpoint", "LLMSelector", "LLMSummariser"),
    "generated": ("generate_runs",),
    "preaction": ("study_preaction",),
    "replay": ("study_memory",),
    "similarity": ("Similarity",),
    "store": ("Store",),
    "trajectories": ("read_trajectories",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
