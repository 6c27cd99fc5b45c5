"""Probes that read an agent's next action from a model's state, and their controls."""
