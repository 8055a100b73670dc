"""What is measured, and the plain counters that each process keeps. `_publisher/metrics` adds them up."""
