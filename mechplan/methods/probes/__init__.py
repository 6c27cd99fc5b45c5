"""Probes of activations, and their controls."""
