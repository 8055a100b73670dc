"""`Router`: the scoring of `_routing`, fed with what a real cluster holds."""
