"""Engines on several nodes, and their requests. Replay and the benchmark both use them."""
