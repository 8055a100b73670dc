"""tair-kvcache's token hash. It collides on ordinary prompts, and is here only for compatibility."""

import numpy as np

from kvcluster._core.kernels import kernel
from kvcluster._core.types import Int64Array

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@kernel
def tair_keys(tokens: Int64Array, block_size: int) -> Int64Array:
    keys = np.empty(len(tokens) // block_size, np.int64)
    state = np.int64(0)
    for block in range(len(keys)):
        for position in range(block * block_size, (block + 1) * block_size):
            # Only unsigned sums are defined to wrap.
            total = np.uint64(tokens[position]) + _GOLDEN_RATIO + np.uint64(state << 12) + np.uint64(state >> 32)
            state ^= np.int64(total)
        keys[block] = state
    return keys
