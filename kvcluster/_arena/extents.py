"""The arena's allocator.

A part lies in a chain of extents: usually one, and several when no hole is large enough. So every free byte serves
a part of any size, and space moves between block sizes without compaction, and without evicting a neighbour that
the policy would keep.
"""

from typing import NamedTuple

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from kvcluster._core.kernels import i64, subroutine
from kvcluster._core.types import Records

# In granules. An id is a row number, and 0 ends a chain. A chain's first extent says who may be writing to it.
# Readers set its `was_read`, by which a pool with a disk tells hot parts from cold ones.
EXTENT = np.dtype([("start", "<i4"), ("length", "<i4"), ("next", "<i4"), ("holder", "<i4"), ("was_read", "<i4")])
_TOTALS = np.dtype(
    [
        ("granule_bytes", "i8"),
        ("num_granules", "i8"),
        ("num_free_granules", "i8"),
        ("cursor", "i8"),
        ("num_chains", "i8"),
        ("num_extents", "i8"),
        ("num_rows", "i8"),
        # Rows from here on have no memory behind them yet.
        ("max_rows", "i8"),
        ("first_free_row", "i8"),
        ("num_orphaned_granules", "i8"),
    ]
)
NO_ROOM = 0
NEEDS_ROWS = -1
_ALL_USED = np.uint64((1 << 64) - 1)
_WORDS_PER_GROUP = 64
_MAX_HOLES_TRIED = 32


class Space(NamedTuple):
    """`used` has a bit per granule. `is_full` lets a search skip groups of words that have no free bit."""

    extents: Records
    used: NDArray[np.uint64]
    is_full: NDArray[np.bool_]
    totals: Records


def new_space(extents: Records, num_granules: int, granule_bytes: int) -> Space:
    num_groups = num_granules // (64 * _WORDS_PER_GROUP) + 1
    used = np.zeros(num_groups * _WORDS_PER_GROUP, np.uint64)
    used[num_granules // 64] = _ALL_USED << np.uint64(num_granules % 64)
    used[num_granules // 64 + 1 :] = _ALL_USED
    space = Space(extents, used, np.zeros(num_groups, np.bool_), np.zeros(1, _TOTALS))
    space.totals["granule_bytes"] = granule_bytes
    space.totals["num_granules"] = space.totals["num_free_granules"] = num_granules
    space.totals["num_rows"] = 1
    return space


@subroutine
def _next_free(space: Space, granule: int) -> int:
    """The first free granule from this one on, wrapping around. There must be one."""
    word = granule >> 6
    free = ~space.used[word] & (_ALL_USED << np.uint64(granule & 63))
    num_full_words = 0
    while not free:
        word = word + 1 if word + 1 < len(space.used) else 0
        if word % _WORDS_PER_GROUP == 0:
            if num_full_words >= _WORDS_PER_GROUP:
                space.is_full[word // _WORDS_PER_GROUP - 1] = True
            while space.is_full[word // _WORDS_PER_GROUP]:
                word = (word + _WORDS_PER_GROUP) % len(space.used)
            num_full_words = 0
        free = ~space.used[word]
        num_full_words += 1
    return int(64 * word + numba.int64(trailing_zeros(free)))


@subroutine
def free_length(space: Space, start: int, max_length: int) -> int:
    """How many granules in a row are free from `start`, up to `max_length`."""
    word = start >> 6
    used = space.used[word] & (_ALL_USED << np.uint64(start & 63))
    while not used and 64 * (word + 1) < start + max_length:
        word += 1
        used = space.used[word]
    return int(min(max_length, 64 * word + numba.int64(trailing_zeros(used)) - start)) if used else max_length


@subroutine
def mark(space: Space, extent: int, change: int) -> None:
    """Count an extent's granules as used, with a `change` of 1, or as free, with -1."""
    start = i64(space.extents[extent].start)
    stop = start + space.extents[extent].length
    for word in range(start >> 6, (stop + 63) >> 6):
        bits = _ALL_USED << np.uint64(max(0, start - 64 * word))
        bits &= _ALL_USED >> np.uint64(max(0, 64 * (word + 1) - stop))
        space.used[word] ^= bits
        space.is_full[word // _WORDS_PER_GROUP] = False
    space.totals[0].num_free_granules -= change * (stop - start)
    space.totals[0].num_extents += change


@subroutine
def release(space: Space, extent: int) -> None:
    totals = space.totals[0]
    totals.num_chains -= 1
    while extent:
        mark(space, extent, -1)
        row = space.extents[extent]
        following = i64(row.next)
        row.holder, row.next = 0, totals.first_free_row
        totals.first_free_row = extent
        extent = following


@subroutine
def allocate(space: Space, num_bytes: int) -> int:
    """Return the first extent of a new chain, or NO_ROOM or NEEDS_ROWS."""
    totals = space.totals[0]
    needed = (num_bytes + totals.granule_bytes - 1) // totals.granule_bytes
    if needed > totals.num_free_granules:
        return NO_ROOM
    hole = totals.cursor
    for _ in range(_MAX_HOLES_TRIED):
        hole = _next_free(space, hole)
        length = free_length(space, hole, needed)
        if length == needed:
            totals.cursor = hole
            break
        hole += length

    totals.num_chains += 1
    first = last = 0
    while needed:
        extent = totals.first_free_row
        if extent:
            totals.first_free_row = space.extents[extent].next
        elif totals.num_rows < totals.max_rows:
            extent = totals.num_rows
            totals.num_rows += 1
        else:
            release(space, first)
            return NEEDS_ROWS
        row, start = space.extents[extent], _next_free(space, totals.cursor)
        row.start, row.length, row.next, row.holder = start, free_length(space, start, needed), 0, 0
        mark(space, extent, 1)
        totals.cursor = start + row.length
        needed -= row.length
        if last:
            space.extents[last].next = extent
        else:
            first = extent
        last = extent
    return first


@subroutine
def chain_length(extents: Records, extent: int, num_granules: int) -> tuple[int, int]:
    """The number of extents and of granules in a chain, or zeros if it is not sound. It may be changing."""
    num_extents = total = 0
    while extent:
        if not 0 < extent < len(extents):
            return 0, 0
        row = extents[extent]
        start, length = i64(row.start), i64(row.length)
        total += length
        if start < 0 or length <= 0 or start + length > num_granules or total > num_granules:
            return 0, 0
        num_extents += 1
        extent = i64(row.next)
    return num_extents, total
