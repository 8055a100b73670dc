"""Moving and copying blocks between pools, so that they are where they are read."""
