"""Frames, connections, and the messages that travel on them."""
