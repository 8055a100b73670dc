"""Clients' requests about blocks."""
