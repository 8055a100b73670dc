"""Adapters for inference engines. Each module needs its engine installed."""
