"""The pool: one node's share of the cache, and the directory that the leader's index is a copy of."""
