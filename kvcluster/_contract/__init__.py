"""What every part agrees on: types, error codes, limits, keys, configuration and status."""
