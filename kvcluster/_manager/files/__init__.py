"""Blocks that the gateway's clients keep in shared files."""
