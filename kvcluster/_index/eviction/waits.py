"""How many blocks of each kind wait at each age, how long they have waited there, and how many were hit there.

Hits over time waited is the rate of hits. Unlike a histogram of finished waits, it is not skewed by the blocks that
are still waiting or were forgotten.

Bins double in width after every fourth, and end at multiples of their width on the clock. So all blocks of a bin move
to the next at the same tick, and ageing them is a shift of rows, whatever their number.
"""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from kvcluster._core.kernels import subroutine
from kvcluster._index.eviction.kinds import NUM_KINDS
from kvcluster._index.eviction.state import NUM_BINS, Row

BIN_WIDTHS = 2.0 ** np.maximum(0, np.arange(NUM_BINS) // 4 - 1)
BIN_ENDS = np.cumsum(BIN_WIDTHS)
_STAMP_MASK = (1 << 32) - 1
# Wide bins are credited their time at this interval, and narrow ones twice for each move.
_MAX_CREDIT_TICKS = 16


@subroutine
def age_of(state: Row, stamp: np.uint32) -> int:
    """A stamp is the low 32 bits of the time. A block idle for longer is taken to be younger than it is."""
    age: int = (state.now - stamp) & _STAMP_MASK
    return age


@subroutine
def bin_of(now: int, age: int) -> int:
    level: int = max(0, 61 - leading_zeros(age))
    level += (now >> level) - ((now - age) >> level) >= 8
    return min(NUM_BINS - 1, 4 * level + (now >> level) - ((now - age) >> level))


@subroutine
def end_wait(state: Row, stamp: np.uint32, kind: np.uint16, num_blocks: int, is_hit: bool) -> int:
    """Returns the bin in which it ended."""
    age_bin = bin_of(state.now, age_of(state, stamp))
    state.waiting[age_bin, kind] -= num_blocks
    if is_hit:
        state.hits[age_bin, kind] += num_blocks
    return age_bin


@subroutine
def tick(state: Row) -> None:
    state.now += 1
    level = trailing_zeros(state.now)
    waiting, time_waited = state.waiting, state.time_waited
    num_used_bins = min(NUM_BINS, bin_of(state.now, state.now) + 2)
    for age_bin in range(num_used_bins if state.now % _MAX_CREDIT_TICKS == 0 else 4 * level + 12):
        ticks = min(_MAX_CREDIT_TICKS, max(1.0, BIN_WIDTHS[age_bin] / 2))
        for kind in range(NUM_KINDS):
            time_waited[age_bin, kind] += ticks * waiting[age_bin, kind]
    for age_bin in range(min(NUM_BINS - 2, 4 * level + 7), -1, -1):
        for kind in range(NUM_KINDS):
            waiting[age_bin + 1, kind] += waiting[age_bin, kind]
            waiting[age_bin, kind] = 0
