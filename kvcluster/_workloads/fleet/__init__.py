"""Engines on several nodes, their requests and their router. Replay and the benchmark both use them."""
