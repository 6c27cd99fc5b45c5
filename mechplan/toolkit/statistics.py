"""Figures with intervals, and splits, both of which keep a group of examples whole."""

from mechplan.core.groups import split
from mechplan.core.intervals import Intervals
from mechplan.core.stats import Estimate, nanmean, with_intervals

__all__ = ["Estimate", "Intervals", "nanmean", "split", "with_intervals"]
