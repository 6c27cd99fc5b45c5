"""Work that is saved and resumed, and probes that are scored on examples which they never saw."""

from mechplan.core.store.folder import Out
from mechplan.methods.analysis import Analysis
from mechplan.methods.probes.held_out import HeldOutProbe

__all__ = ["Analysis", "HeldOutProbe", "Out"]
