"""The order in which a pool sends its directory to a leader, who waits while it is found."""

import numpy as np

from kvcluster._core.records import GENERATION_EPOCH_SHIFT
from kvcluster._core.types import Int32Array, Int64Array

_LONG_RUN = 32


def oldest_first(slots: Int32Array, generations: Int64Array) -> Int32Array:
    """The slots by generation. Only where both together need over 63 bits, close generations count as equal."""
    if _LONG_RUN * np.count_nonzero(generations[1:] < generations[:-1]) <= len(slots):
        return slots[np.argsort(generations, kind="stable")]  # It only merges the runs.
    # Eviction has shuffled the slots. Sorting plain numbers is then several times faster than sorting indexes.
    ranks, counts = generations >> GENERATION_EPOCH_SHIFT, generations & ((1 << GENERATION_EPOCH_SHIFT) - 1)
    ranks -= ranks.min()
    ranks *= counts.max() + 1
    ranks += counts
    slot_bits = int(slots.max()).bit_length()
    ranks >>= max(0, int(ranks.max()).bit_length() + slot_bits - 63)
    ranks <<= slot_bits
    ranks |= slots
    ranks.sort()
    ranks &= (1 << slot_bits) - 1
    return ranks.astype(np.int32)
