"""A client's connections to the leader and to the pools."""
