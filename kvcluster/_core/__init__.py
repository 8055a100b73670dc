"""What every layer shares: keys, records, limits, errors and the helpers for kernels."""
