"""tair-kvcache's token hash. It collides on ordinary prompts, and is here only for compatibility."""

import numpy as np

from kvcluster._contract.types import Int64Array
from kvcluster._native import kernel

_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)


@kernel
def tair_keys(tokens: Int64Array, block_size: int) -> Int64Array:
    keys = np.empty(len(tokens) // block_size, np.int64)
    state = 0
    for block in range(len(keys)):
        for position in range(block * block_size, (block + 1) * block_size):
            state ^= tokens[position] + _GOLDEN_RATIO + (state << 12) + (state >> 32)
        keys[block] = state
    return keys
