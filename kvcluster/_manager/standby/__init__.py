"""Keeping a standby's index and eviction policy close to the leader's, so that it can take over at once."""
