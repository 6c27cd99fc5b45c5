"""Running pieces of work on Ray."""
