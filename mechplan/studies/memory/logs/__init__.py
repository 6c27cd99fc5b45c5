"""Recorded agent runs, read into one form of message."""
