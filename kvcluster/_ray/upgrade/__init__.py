"""Changing a running cluster's code and settings."""
