"""Who leads, and the state that only the leader may change."""
