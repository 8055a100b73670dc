"""Keys and block contents that any process can work out again, so that every byte read can be verified."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.types import Int64Array

# One row per block.
Blocks: TypeAlias = NDArray[np.uint8]


def scramble(numbers: Int64Array) -> Int64Array:
    """Map integers one to one onto integers that look random (SplitMix64)."""
    state = numbers.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return np.asarray(state).view(np.int64)


def numbered_keys(first: int, num_keys: int) -> Int64Array:
    """Distinct keys for distinct numbers, as evenly spread as real ones."""
    return scramble(np.arange(first, first + num_keys, dtype=np.int64))


class Content:
    """The bytes that belong under each key. Any two keys differ in every whole 8-byte word."""

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        # Multiplying by an odd number is one to one. The numbers are far from any that a trace uses as keys.
        self._factors = numbered_keys(-(1 << 62), -(-block_bytes // 8)) | 1

    def of(self, keys: Int64Array) -> Blocks:
        words = scramble(keys)[:, None] * self._factors
        return np.ascontiguousarray(words.view(np.uint8)[:, : self.block_bytes])

    def blank(self, num_blocks: int) -> Blocks:
        # np.zeros would leave the first touch of each page to the read that is being timed.
        return np.full((num_blocks, self.block_bytes), 0, np.uint8)

    def count_wrong(self, keys: Int64Array, blocks: Blocks) -> int:
        return int((self.of(keys) != blocks).any(axis=1).sum())
