"""Loading a model, and all that the engine knows of its insides."""
