"""`Cache` and `AsyncCache`."""
