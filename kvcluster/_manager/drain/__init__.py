"""Emptying a node's pool."""
