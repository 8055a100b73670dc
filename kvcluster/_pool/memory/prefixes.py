"""Which parts to keep when not all can be: a block is of use only together with those before it."""

import numpy as np

from kvcluster._core.records import HAS_PARENT
from kvcluster._core.types import Int64Array, Records

# This is enough for any chain. Only a loop of parents, which a caller's own keys can make, runs through them all.
_MAX_DOUBLINGS = 32


def best_first(parts: Records, worths: Int64Array | int = 0) -> Int64Array:
    """An order of these entries by falling worth, but with each after its parent's, and a block's parts together."""
    # Two instances share a name only by a chance that does not matter here.
    names, block_of = np.unique(parts["key"] ^ parts["instance_uid"], return_inverse=True)
    block_worths = np.zeros(len(names), np.int64)
    np.maximum.at(block_worths, block_of, worths)

    parent_names = parts["parent_key"] ^ parts["instance_uid"]
    parents = names.searchsorted(parent_names).clip(max=len(names) - 1)
    has_parent = (parts["flags"] & HAS_PARENT != 0) & (names[parents] == parent_names)
    ancestors, depths = np.arange(len(names)), np.zeros(len(names), np.int64)
    ancestors[block_of[has_parent]], depths[block_of[has_parent]] = parents[has_parent], 1
    # Each step hands a block's worth to an ancestor that is twice as far up as in the step before.
    for _ in range(_MAX_DOUBLINGS):
        np.maximum.at(block_worths, ancestors, block_worths.copy())
        further = ancestors[ancestors]
        if np.array_equal(further, ancestors):
            break
        depths, ancestors = depths + depths[ancestors], further
    return np.lexsort((block_of, depths[block_of], -block_worths[block_of]))
