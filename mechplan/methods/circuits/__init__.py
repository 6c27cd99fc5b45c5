"""Estimates for heads and edges, and the circuits that are built from them."""
