"""Analyses built from runs and edits."""
