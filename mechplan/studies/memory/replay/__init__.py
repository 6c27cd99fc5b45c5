"""The controller and its baselines, measured on recorded runs."""
