"""What is measured, the plain counters that each process keeps, and the one registry that Prometheus reads."""
