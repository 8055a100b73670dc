"""Groups and instances, and reports on them."""
