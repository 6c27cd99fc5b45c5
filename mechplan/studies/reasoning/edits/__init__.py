"""Changes to the text of the reasoning or to its last activations, each beside its control."""
