"""What the model says that it believes. None of it enters the decomposition."""
