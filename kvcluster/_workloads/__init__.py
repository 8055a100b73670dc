"""Workloads that exercise a cluster through its public API: `replay`, its faults, and `bench`."""
