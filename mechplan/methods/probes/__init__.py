"""Readouts of activations, and their controls."""
