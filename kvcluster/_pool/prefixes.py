"""Which parts to keep when not all can be: a block is of use only together with those before it."""

import numpy as np

from kvcluster._contract.records import HAS_PARENT
from kvcluster._contract.types import Int64Array, Records

# Enough for any chain. Only a loop of parents, which a caller's own keys can make, runs through them all.
_MAX_DOUBLINGS = 32


def parents_first(parts: Records) -> Int64Array:
    """An order of these entries in which each comes after its parent's, and a block's parts stay together."""
    # Two instances share a name only by a chance that does not matter here.
    names, parent_names = parts["key"] ^ parts["instance_uid"], parts["parent_key"] ^ parts["instance_uid"]
    by_name = names.argsort()
    candidates = by_name[names[by_name].searchsorted(parent_names).clip(max=len(parts) - 1)]
    has_parent = (names[candidates] == parent_names) & (parts["flags"] & HAS_PARENT != 0)
    ancestors, depths = np.where(has_parent, candidates, np.arange(len(parts))), has_parent.astype(np.int64)
    for _ in range(_MAX_DOUBLINGS):
        if not depths[ancestors].any():
            break
        depths, ancestors = depths + depths[ancestors], ancestors[ancestors]
    return np.lexsort((names, depths))
