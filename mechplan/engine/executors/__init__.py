"""Running what was planned: the fast executor, the plain one, sampling and the self-check."""
