"""Passes under watchers: gradient estimates, circuits of edges and direct attribution."""
