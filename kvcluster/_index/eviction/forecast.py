"""From counts of waits and hits to what a block of each kind and age is worth. A round takes many short steps.

The *hazard* is the chance of a hit per tick. Most kinds have too few hits to estimate it alone, so it starts as
1 / age, which orders blocks as LRU does, and is corrected in turn for ever smaller groups of kinds: by the hits that
the group had over the hits that were expected of it so far.

The *worth* is the most hits per tick of keeping that any choice of when to give up can earn (the Gittins index). The
hazard alone would not do: a conversation that was just answered will not be back at once, but will be soon.
"""

import math

import numpy as np

from kvcluster._core.kernels import kernel, subroutine
from kvcluster._core.types import Records
from kvcluster._index.eviction.kinds import FINE_SIZE, GAP, NUM_KINDS, ROUGH_SIZE, USES
from kvcluster._index.eviction.state import NUM_BINS, Row
from kvcluster._index.eviction.waits import BIN_ENDS, BIN_WIDTHS, bin_of

# Each correction: the traits that make a group, the least doubt (as requests that were hit just as expected), and the
# share of a bin's counts that its neighbour borrows.
_CORRECTIONS = (
    ([0 * USES], 0.1, 0.7),
    ([0 * USES], 8, 0.3),
    ([USES], 2, 0.9),
    ([ROUGH_SIZE], 2, 0.9),
    ([GAP // 2], 2, 0.7),
    ([np.maximum(FINE_SIZE, -1) // 2], 2, 0.97),
    ([FINE_SIZE], 2, 0.97),
    ([GAP], 4, 0.7),
    ([USES, ROUGH_SIZE], 3, 0.95),
)
_GROUPS = np.array([np.unique(traits, axis=1, return_inverse=True)[1].ravel() for traits, _, _ in _CORRECTIONS])
_DOUBTS = np.array([doubt for _, doubt, _ in _CORRECTIONS], np.float64)
_BORROWED = np.array([share for _, _, share in _CORRECTIONS])
_SPLITS = np.array([groups.any() for groups in _GROUPS])
_MAX_DOUBT = 20.0
_NUM_CORRECTIONS = len(_CORRECTIONS)
_MAX_GROUPS = int(_GROUPS.max()) + 1

# Counts fade over this many writes. Long waits are rare and slow to show, so theirs last longer.
_LIFETIMES = np.maximum(3000, 8 * BIN_ENDS)
_MIN_RETURNS = 16
_BINS_PER_STEP = 2
# Once estimates have settled, most writes are spared a step.
_SETTLED_AT = 4096
_SETTLED_WRITES_PER_STEP = 4


@kernel
def advance(states: Records) -> None:
    """Take the next step, if there is anything to learn from and any need to."""
    state = states[0]
    if not (state.is_adaptive and state.has_evicted) or state.num_returns < _MIN_RETURNS:
        return
    if state.has_learned and state.now > _SETTLED_AT and state.now % _SETTLED_WRITES_PER_STEP:
        return
    step = state.next_step
    state.next_step += 1
    if step == 0:
        _start_round(state)
    elif step <= _NUM_CORRECTIONS:
        _correct(state, step - 1, np.empty((2, NUM_BINS, _MAX_GROUPS), np.float64))
    else:
        first_bin = (step - 1 - _NUM_CORRECTIONS) * _BINS_PER_STEP
        scratch = np.empty((3, NUM_KINDS), np.float32)
        for age_bin in range(first_bin, min(first_bin + _BINS_PER_STEP, state.num_fitted_bins)):
            _appraise(state, age_bin, scratch)
        if first_bin + _BINS_PER_STEP >= state.num_fitted_bins:
            state.next_step, state.has_learned, state.num_worth_bins = 0, 1, state.num_fitted_bins


@subroutine
def _start_round(state: Row) -> None:
    state.num_fitted_bins = min(NUM_BINS, bin_of(state.now, state.now) + 2)
    hits, time_waited, hazard = state.hits, state.time_waited, state.hazard
    for age_bin in range(state.num_fitted_bins):
        # Learning may start long after counting did, and must not then fade all that it has to go by.
        kept = math.exp(-min(1.0, (state.now - state.faded_at) / _LIFETIMES[age_bin]))
        for kind in range(NUM_KINDS):
            hits[age_bin, kind] *= kept
            # Only a stamp that has wrapped can make it negative.
            time_waited[age_bin, kind] = max(0.0, kept * time_waited[age_bin, kind])
            hazard[age_bin, kind] = 0.1 / (BIN_ENDS[age_bin] + 10)
    state.faded_at = state.now


@subroutine
def _correct(state: Row, correction: int, sums: Records) -> None:
    """`sums` is room for the actual and the expected hits, by age and group."""
    groups, borrowed, num_bins = _GROUPS[correction], _BORROWED[correction], state.num_fitted_bins
    hits, time_waited, hazard = state.hits, state.time_waited, state.hazard
    for age_bin in range(num_bins):
        for side in range(2):
            for group in range(_MAX_GROUPS):
                sums[side, age_bin, group] = borrowed * sums[side, age_bin - 1, group] if age_bin else 0.0
        for kind in range(NUM_KINDS):
            if time_waited[age_bin, kind] > 0 or hits[age_bin, kind] > 0:
                sums[0, age_bin, groups[kind]] += hits[age_bin, kind]
                sums[1, age_bin, groups[kind]] += time_waited[age_bin, kind] * hazard[age_bin, kind]
    for age_bin in range(num_bins - 2, -1, -1):
        for side in range(2):
            for group in range(_MAX_GROUPS):
                # With the pass above, this weighs a bin at distance d by borrowed ** d.
                sums[side, age_bin, group] *= 1 - borrowed * borrowed
                sums[side, age_bin, group] += borrowed * sums[side, age_bin + 1, group]
    doubt = _doubt(state, correction, sums)
    for age_bin in range(num_bins):
        for group in range(_MAX_GROUPS):
            sums[0, age_bin, group] = (sums[0, age_bin, group] + doubt) / (sums[1, age_bin, group] + doubt)
        for kind in range(NUM_KINDS):
            hazard[age_bin, kind] *= sums[0, age_bin, groups[kind]]


@subroutine
def _doubt(state: Row, correction: int, sums: Records) -> float:
    """In blocks. It grows if the groups differ no more than chance would have them, as when only recency matters."""
    # The blocks of a request are hit together, so they are one piece of evidence, not many.
    request_blocks = max(1.0, float(state.mean_chain_blocks))
    total = excess_spread = 0.0
    for age_bin in range(state.num_fitted_bins if _SPLITS[correction] else 0):
        for group in range(_MAX_GROUPS):
            actual, expected = sums[0, age_bin, group] / request_blocks, sums[1, age_bin, group] / request_blocks
            if expected > 1:
                total += expected
                excess_spread += (actual - expected) ** 2 / expected - 1
    return request_blocks * max(float(_DOUBTS[correction]), min(_MAX_DOUBT, total / max(excess_spread, 1e-9)))


@subroutine
def _appraise(state: Row, age_bin: int, scratch: Records) -> None:
    still_waiting, hits, ticks_kept = scratch[0], scratch[1], scratch[2]
    worth = state.worth[age_bin]
    for kind in range(NUM_KINDS):
        still_waiting[kind] = 1
        hits[kind] = ticks_kept[kind] = worth[kind] = 0
    for last_bin in range(age_bin, state.num_fitted_bins):
        hazard, width = state.hazard[last_bin], np.float32(BIN_WIDTHS[last_bin])
        for kind in range(NUM_KINDS):
            still_waiting[kind] /= np.float32(1) + hazard[kind] * width
            ticks_kept[kind] += still_waiting[kind] * width
            hits[kind] += still_waiting[kind] * width * hazard[kind]
            rate = hits[kind] / ticks_kept[kind]
            worth[kind] = rate if rate > worth[kind] else worth[kind]
