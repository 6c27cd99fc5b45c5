"""The study in words and figures."""
