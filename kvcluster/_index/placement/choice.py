"""Giving the parts of a write their pools."""

import math
from typing import NamedTuple

import numpy as np

from kvcluster._core.kernels import flag, i64, kernel, subroutine
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._index.placement.admission import bytes_in, end_of_block
from kvcluster._index.placement.room import (
    NEARLY,
    IndexArrays,
    choose,
    drop_copies,
    evict_from,
    free_bytes,
    group_bytes,
    has_expendable_copy,
    reserve_bytes,
    roomiest,
)
from kvcluster._index.table import Table, put_in_pool, take_slot
from kvcluster._index.tree import set_home
from kvcluster._index.write_rules import SLICE_PARTS

# What `place` found. After an interruption, a later slice can go on.
PLACED, NO_ROOM, INTERRUPTED = range(3)
# A round of making room counts as freeing this many parts, besides one for each pool that it looks at.
_PARTS_PER_ROUND = 16
# That a write has found a pool or the cluster full holds while this share of the cluster is written anew.
_MEMORY_DIVISOR = 4
_NO_ROOM_ANYWHERE = -2


class _Need(NamedTuple):
    """The block in rows `start` to `stop`, which takes at least `least_bytes`, and the bytes that follow it."""

    start: int
    stop: int
    least_bytes: int
    later_bytes: int
    has_other_parts: bool


@subroutine
def _is_interrupted(table: Table, num_rounds: int) -> bool:
    totals = table.totals[0]
    return bool(totals.num_freed + num_rounds * (_PARTS_PER_ROUND + totals.num_pools) > 2 * SLICE_PARTS)


@subroutine
def _block_bytes(table: Table, pool: int, rows: Records, need: _Need) -> int:
    return max(need.least_bytes, bytes_in(table, pool, rows, need.start, need.stop))


@subroutine
def _missing_bytes(table: Table, pool: int, rows: Records, need: _Need, promised_bytes: Int64Array) -> int:
    return int(_block_bytes(table, pool, rows, need) + promised_bytes[pool] - free_bytes(table, pool))


@kernel
def _keep_to_limits(index: IndexArrays, queue: int, writer_pool: int, rows: Records, max_parts: int) -> int:
    """Evict what the quota and the index's size demand."""
    table, totals, quota_bytes = index.table, index.table.totals[0], index.quotas[queue]
    new_bytes = num_blocks = num_rounds = 0
    for place in range(len(rows)):
        new_bytes += rows[place].num_bytes
        num_blocks += place == 0 or rows[place].position != rows[place - 1].position
    # A write makes room only for itself. `Index.reclaim` deals with a quota that was lowered.
    max_bytes = max(quota_bytes, group_bytes(table, queue) - new_bytes)
    while True:
        excess_bytes = max(0, group_bytes(table, queue) - max_bytes) if quota_bytes >= 0 else 0
        if not excess_bytes and totals.num_parts <= max_parts:
            return PLACED
        everywhere = np.ones(totals.num_pools, np.bool_)
        chosen = choose(index, queue, excess_bytes > 0, everywhere, writer_pool, np.float64(NEARLY))
        if chosen.pool == NO_POOL or _is_interrupted(table, num_rounds):
            return NO_ROOM if chosen.pool == NO_POOL else INTERRUPTED
        excess_blocks = 0 if excess_bytes else max(1, (totals.num_parts - max_parts) * num_blocks // len(rows))
        evict_from(index, queue, chosen, excess_bytes, excess_blocks)
        num_rounds += 1


@kernel
def _seek_room(
    index: IndexArrays,
    queue: int,
    avoided: BoolArray,
    writer_pool: int,
    pool: int,
    rows: Records,
    need: _Need,
    promised_bytes: Int64Array,
) -> int:
    """Take one step towards room for a block that does not fit in `pool`. Returns the pool to try next."""
    table, totals = index.table, index.table.totals[0]
    usable, capacity_bytes, with_copies = np.empty(totals.num_pools, np.bool_), 0, i64(NO_POOL)
    is_full = totals.placed_bytes < totals.full_until_bytes
    for other in range(len(usable)):
        limit_bytes = 0 if avoided[other] else table.pools[other].limit_bytes
        usable[other] = limit_bytes > 0 and limit_bytes >= _block_bytes(table, other, rows, need)
        capacity_bytes += limit_bytes
        # In a full cache, a pool with a writer drops its own. A reader then has time to finish with an original.
        is_idle = not (is_full and reserve_bytes(table, other))
        may_drop = usable[other] and (other == pool or (with_copies == NO_POOL and is_idle))
        if may_drop and has_expendable_copy(table, other):
            with_copies = other
    until_bytes = totals.placed_bytes + capacity_bytes // _MEMORY_DIVISOR
    if pool != NO_POOL and pool == writer_pool:
        table.pools[pool].reserved_until_bytes = until_bytes
    if with_copies != NO_POOL:
        drop_copies(table, with_copies, flag(False))
        return pool

    other, room_bytes = roomiest(table, usable, promised_bytes, flag(True))
    must_stay = need.has_other_parts and is_full
    if other != NO_POOL and not must_stay and room_bytes >= _block_bytes(table, other, rows, need):
        return other
    chosen = choose(index, queue, flag(False), usable, pool, math.inf if need.has_other_parts else NEARLY)
    if chosen.pool != NO_POOL:
        totals.full_until_bytes = until_bytes
        missing_bytes = _missing_bytes(table, chosen.pool, rows, need, promised_bytes)
        if missing_bytes > 0 and not drop_copies(table, chosen.pool, flag(False)):
            evict_from(index, queue, chosen, missing_bytes + need.later_bytes, i64(0))
        return chosen.pool

    # The last resorts are the pools' reserves, copies that are being read, and children in pools that take no writes.
    other = roomiest(table, usable, promised_bytes, flag(False))[0]
    if other != NO_POOL and _missing_bytes(table, other, rows, need, promised_bytes) <= 0:
        return other
    for other in range(len(usable)):
        if usable[other] and drop_copies(table, other, flag(True)):
            return other
    everywhere = np.ones(len(usable), np.bool_)
    chosen = choose(index, queue, flag(False), everywhere, i64(NO_POOL), np.float64(1))
    if chosen.pool == NO_POOL or not usable.any():
        return _NO_ROOM_ANYWHERE
    evict_from(index, queue, chosen, 1 + need.later_bytes, i64(0))
    return pool


@kernel
def place(
    index: IndexArrays,
    queue: int,
    avoided: BoolArray,
    writer_pool: int,
    chain: Int32Array,
    first_position: int,
    rows: Records,
    entries: Records,
    part_ids: Int32Array,
    whole_bytes: int,
    max_parts: int,
) -> tuple[int, int]:
    """Evict as needed, and give the rows pools and slots. Returns how many it placed, and the outcome.

    A block goes to its other parts, or else to the writer's pool. Where that has no room and no block that is nearly
    as cold as the cluster's coldest, the rest of the write goes to another pool, in one piece if it can. The first
    rank to write a block makes room for all of its `whole_bytes`.
    """
    table, blocks = index.table, index.table.tree.blocks
    outcome = _keep_to_limits(index, queue, writer_pool, rows, max_parts)
    if outcome != PLACED:
        return 0, outcome
    promised_bytes = np.zeros(table.totals[0].num_pools, np.int64)
    start, num_rounds, run_pool = 0, 0, writer_pool
    parent = blocks[blocks[chain[rows[0].position - first_position]].parent]
    if writer_pool == NO_POOL and parent.num_bytes and parent.num_children == 1:
        run_pool = i64(parent.home)
    while start < len(rows):
        stop, block = end_of_block(rows, start), i64(chain[rows[start].position - first_position])
        older = i64(table.parts[part_ids[start]].next)
        has_other_parts = older != 0 and not table.parts[older].is_held_back
        pool, least_bytes = (i64(blocks[block].home), 0) if has_other_parts else (run_pool, whole_bytes)
        own_bytes = 0
        for place in range(start, stop):
            own_bytes += rows[place].num_bytes
        later_bytes = max(least_bytes, own_bytes) * ((len(rows) - stop) // (stop - start))
        need = _Need(start, stop, least_bytes, later_bytes, has_other_parts)
        while (
            pool == NO_POOL
            or avoided[pool]
            or not table.pools[pool].limit_bytes
            or _missing_bytes(table, pool, rows, need, promised_bytes) > 0
        ):
            if _is_interrupted(table, num_rounds):
                return start, INTERRUPTED
            num_rounds += 1
            pool = _seek_room(index, queue, avoided, writer_pool, pool, rows, need, promised_bytes)
            if pool == _NO_ROOM_ANYWHERE:
                return start, NO_ROOM
        for place in range(start, stop):
            slot = take_slot(table, pool)
            rows[place].pool, rows[place].slot, entries[place].slot = pool, slot, slot
            put_in_pool(table, i64(part_ids[place]), pool, slot, np.int64(rows[place].num_bytes))
        promised_bytes[pool] += max(0, least_bytes - own_bytes)
        set_home(table.tree, block, pool)
        start, run_pool = stop, run_pool if has_other_parts else pool
    return start, PLACED
