"""Planning for a later word: a state that causes the word, and shapes the one before it to fit."""

from mechplan.studies.plan.study import study_plan

__all__ = ["study_plan"]
