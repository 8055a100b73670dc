"""The manager: election, and as leader the registry, the index, placement and eviction."""
