"""When a model commits to an answer, and whether its reasoning window can be transplanted or steered."""
