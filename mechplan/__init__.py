"""Find where a language model holds its plan, and test whether the plan is used."""

import importlib
from typing import Any

# Imported on first use, so that `mechplan --help` needs neither torch nor transformers.
_HOMES = {
    "core.edits": ("Edit", "noise", "patch", "steer"),
    "core.errors": ("InputError", "MechplanWarning"),
    "core.metrics": (
        "Metric",
        "Sampling",
        "answers",
        "column",
        "kl",
        "log_prob",
        "logit_diff",
        "prob_diff",
        "token_mass",
    ),
    "core.pairs": ("Pairs",),
    "core.positions": ("span",),
    "core.prompts": ("Prompts",),
    "core.report": ("Report",),
    "core.result": ("Result",),
    "core.runtime": ("Runtime",),
    "core.sites": (
        "Site",
        "attn_out",
        "final",
        "head",
        "key",
        "logits",
        "mlp_in",
        "mlp_out",
        "pattern",
        "query",
        "resid",
        "value",
    ),
    "engine.models.load": ("load",),
    "engine.run": ("Run",),
    "methods.attribution": ("attribute_heads",),
    "methods.discovery": ("discover_circuit",),
    "methods.edges": ("score_edges",),
    "methods.paths": ("patch_paths",),
    "methods.probe_sweep": ("sweep_probes",),
    "methods.probes": ("Probe", "read_features"),
    "methods.ioi": ("ioi_pairs",),
    "methods.handoff": ("find_handoff",),
    "methods.patching": ("patch_heads", "patch_residual"),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'mechplan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mechplan.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
