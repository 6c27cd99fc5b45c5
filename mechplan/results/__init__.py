"""What comes back from a sweep or an analysis. Nothing here needs a model."""
