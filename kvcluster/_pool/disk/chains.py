"""The allocator's calls for many chains at once, which is how parts move between memory and disk."""

import numpy as np

from kvcluster._arena.extents import Space, allocate, chain_length, mark, release
from kvcluster._core.kernels import i64, kernel
from kvcluster._core.types import Int32Array, Int64Array


@kernel
def allocate_chains(space: Space, sizes: Int64Array) -> Int32Array:
    """A chain for each of the leading sizes that there is room for."""
    chains = np.empty(len(sizes), np.int32)
    for index in range(len(sizes)):
        chains[index] = allocate(space, sizes[index])
        if chains[index] <= 0:
            return chains[:index]
    return chains


@kernel
def release_chains(space: Space, chains: Int32Array) -> None:
    for chain in chains:
        release(space, i64(chain))


@kernel
def pieces_of(space: Space, chains: Int32Array, sizes: Int64Array) -> Int64Array:
    """A row for each extent: its start and used length in bytes, its id, its chain's index, and its offset there."""
    totals, num_pieces = space.totals[0], 0
    for chain in chains:
        num_pieces += chain_length(space.extents, i64(chain), totals.num_granules)[0]
    pieces, num_pieces = np.empty((num_pieces, 5), np.int64), 0
    for index in range(len(chains)):
        extent, offset = i64(chains[index]), 0
        while extent:
            row, piece = space.extents[extent], pieces[num_pieces]
            piece[0] = row.start * totals.granule_bytes
            piece[1] = min(sizes[index] - offset, row.length * totals.granule_bytes)
            piece[2], piece[3], piece[4] = extent, index, offset
            extent, offset, num_pieces = i64(row.next), offset + piece[1], num_pieces + 1
    return pieces


@kernel
def set_aside(space: Space, start: int, stop: int, change: int) -> None:
    """Keep free granules from use, with a `change` of 1, or give them back, with -1."""
    row = space.extents[0]
    row.start, row.length = start, stop - start
    mark(space, 0, change)
    space.totals[0].num_extents -= change
