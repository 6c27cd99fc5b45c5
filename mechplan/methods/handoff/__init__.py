"""Where information moves from a source to a target, and through which heads."""
