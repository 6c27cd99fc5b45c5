"""Describing what defines a run, so that a later call can tell whether it is the same, and what differs."""
