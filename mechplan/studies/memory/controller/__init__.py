"""The memory controller that a live agent calls. It needs no torch."""
