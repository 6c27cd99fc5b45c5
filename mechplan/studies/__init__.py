"""Published studies, written against the public API."""
