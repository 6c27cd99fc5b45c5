"""The steps of `find_handoff`, for a study that adds metrics or controls of its own."""

from mechplan.methods.handoff.report import HandoffReport
from mechplan.methods.handoff.search import HandoffSearch
from mechplan.methods.handoff.steps import Handoff

__all__ = ["Handoff", "HandoffReport", "HandoffSearch"]
