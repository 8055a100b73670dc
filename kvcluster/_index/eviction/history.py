"""What is remembered of evicted blocks. Without it, no wait longer than the cache's own could be seen to end.

The table has room for about half as many blocks as are cached. To reach much further back than that, it keeps only a
sample of the keys, each standing for `weight` blocks. It also keeps the last block of every chain, which tells of all
before it.
"""

import numpy as np

from kvcluster._core.kernels import i64, prefetch, reserve, subroutine
from kvcluster._core.types import Records
from kvcluster._index.eviction.state import Row
from kvcluster._index.eviction.waits import age_of, bin_of, end_wait

MIN_ENTRIES = 1 << 18
# An entry with no uses is free.
_ENTRY = np.dtype(
    [
        ("stamp", "u4"),
        ("fingerprint", "u2"),
        ("kind", "u2"),
        ("num_uses", "u1"),
        ("gap_bin", "u1"),
        ("is_tail", "u1"),
        ("weight", "u1"),
    ],
    align=True,
)
_BUCKET_ENTRIES = 4
_BLOCKS_PER_BUCKET = 7
# The sample should cover this many times the cached blocks.
_REACH = 8


def new_history(states: Records, max_blocks: int, min_entries: int) -> Records:
    states["num_buckets"] = min_buckets = max(1, min_entries // _BUCKET_ENTRIES)
    return reserve(_BUCKET_ENTRIES * max(min_buckets, max_blocks // _BLOCKS_PER_BUCKET), _ENTRY)


@subroutine
def fit_history(state: Row) -> None:
    """Follow the cache's size. Growing moves every key, so the entries made until then are as good as lost."""
    if state.num_blocks // _BLOCKS_PER_BUCKET >= 2 * state.num_buckets:
        state.num_buckets = state.num_blocks // _BLOCKS_PER_BUCKET
    state.sample_stride = 1
    while state.sample_stride * state.num_buckets * _BUCKET_ENTRIES < _REACH * state.num_blocks:
        state.sample_stride *= 2


@subroutine
def hash_of(row: Row) -> np.uint64:
    hashed: np.uint64 = hash_key(i64(row.instance), i64(row.key))
    return hashed


@subroutine
def hash_key(instance: int, key: int) -> np.uint64:
    """Bits 0-15 are the fingerprint, 16-23 decide the sample, and 32-63 the bucket."""
    mixed = (np.uint64(key) + np.uint64(instance) * np.uint64(0xD1B54A32D192ED03)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    hashed: np.uint64 = mixed ^ (mixed >> np.uint64(32))
    return hashed


@subroutine
def _first_slot(state: Row, hashed: np.uint64) -> int:
    return _BUCKET_ENTRIES * int(np.int64((hashed >> np.uint64(32)) * np.uint64(state.num_buckets) >> np.uint64(32)))


@subroutine
def expect(history: Records, state: Row, hashed: np.uint64) -> None:
    prefetch(history, _first_slot(state, hashed))


@subroutine
def remember(history: Records, state: Row, hashed: np.uint64, link: Row) -> None:
    """Take over the wait of an evicted block, or end it."""
    weight = state.sample_stride * (np.int64(hashed >> np.uint64(16)) & (state.sample_stride - 1) == 0)
    state.waiting[bin_of(state.now, age_of(state, link.stamp)), link.kind] += weight - 1
    if weight or link.is_tail:
        entry = history[claim(history, state, hashed)]
        entry.weight, entry.stamp, entry.kind, entry.is_tail = weight, link.stamp, link.kind, link.is_tail
        entry.num_uses, entry.gap_bin = link.num_uses, link.gap_bin


@subroutine
def claim(history: Records, state: Row, hashed: np.uint64) -> int:
    """A slot for this key, which the caller fills. The oldest entry of a full bucket makes way."""
    chosen = first = _first_slot(state, hashed)
    for slot in range(first, first + _BUCKET_ENTRIES):
        if history[slot].num_uses == 0 or history[slot].fingerprint == np.uint16(hashed):
            chosen = slot
            break
        if age_of(state, history[slot].stamp) > age_of(state, history[chosen].stamp):
            chosen = slot
    entry = history[chosen]
    if entry.num_uses:
        end_wait(state, entry.stamp, entry.kind, i64(entry.weight), np.bool_(False))
    entry.fingerprint = np.uint16(hashed)
    return int(chosen)


@subroutine
def recall(history: Records, state: Row, hashed: np.uint64, link: Row) -> int:
    """Give a returning block its past, and count the hit that it would have been. Returns its age's bin, or -1."""
    first = _first_slot(state, hashed)
    for slot in range(first, first + _BUCKET_ENTRIES):
        entry = history[slot]
        if entry.num_uses and entry.fingerprint == np.uint16(hashed):
            link.num_uses, link.gap_bin, link.is_tail = entry.num_uses, entry.gap_bin, entry.is_tail
            entry.num_uses = 0
            return end_wait(state, entry.stamp, entry.kind, i64(entry.weight), np.bool_(True))
    return -1
