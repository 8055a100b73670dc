"""The pool: one node's share of the cache, and the directory that the leader's index is a copy of.

Start at `pool.py`. It and `memory/` need nothing from `disk/`, which only `service.py` plugs in.
"""
