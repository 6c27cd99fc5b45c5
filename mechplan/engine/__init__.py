"""Runs, the two executors, and one adapter for each TransformerLens model class."""
