"""How much of a write there can be room for. This is known before anything is evicted, so a refusal costs nothing."""

import numpy as np

from kvcluster._core.kernels import i64, kernel, subroutine
from kvcluster._core.types import BoolArray, Int32Array, Records
from kvcluster._index.placement.room import IndexArrays, free_bytes, group_bytes
from kvcluster._index.table import FIRST_QUEUE_USAGE, Table, round_up


@subroutine
def end_of_block(rows: Records, start: int) -> int:
    stop = start + 1
    while stop < len(rows) and rows[stop].position == rows[start].position:
        stop += 1
    return stop


@subroutine
def bytes_in(table: Table, pool: int, rows: Records, start: int, stop: int) -> int:
    num_bytes = 0
    for index in range(start, stop):
        num_bytes += round_up(np.int64(rows[index].num_bytes), table.pools[pool].granule_bytes)
    return num_bytes


@kernel
def room_for(index: IndexArrays, queue: int, avoided: BoolArray, own_bytes: int, unplaced_bytes: int) -> int:
    """The most that a write's blocks can have, by evicting. They hold `own_bytes` so far, some of them unplaced."""
    table, held_bytes = index.table, index.table.tree.totals[0].held_bytes_by_queue
    capacity_bytes = unused_bytes = 0
    for pool in range(table.totals[0].num_pools):
        if table.pools[pool].limit_bytes and not avoided[pool]:
            capacity_bytes += table.pools[pool].limit_bytes
            unused_bytes += max(0, free_bytes(table, pool) + table.pools[pool].spare_bytes)
    for other in range(table.totals[0].num_queues):
        claim_bytes = 0 if other == queue else min(index.quotas[other], group_bytes(table, other))
        capacity_bytes -= max(held_bytes[other], claim_bytes)
    # What must stay may lie in pools that take no writes, so there is at least the unused space.
    room_bytes = own_bytes + max(capacity_bytes, unused_bytes - unplaced_bytes)
    if index.quotas[queue] >= 0:
        room_bytes = min(room_bytes, own_bytes + index.quotas[queue] - held_bytes[queue])
    return room_bytes


@kernel
def room_for_parts(index: IndexArrays, queue: int, max_parts: int) -> int:
    """How many more parts the index can take, by evicting. All parts of another group with a quota must stay."""
    table, num_parts = index.table, max_parts
    for other in range(table.totals[0].num_queues):
        if other != queue and index.quotas[other] > 0:
            num_parts -= table.usage[FIRST_QUEUE_USAGE + other].num_parts
        else:
            num_parts -= table.tree.totals[0].held_parts_by_queue[other]
    return num_parts


@kernel
def count_fitting(
    index: IndexArrays,
    queue: int,
    avoided: BoolArray,
    chain: Int32Array,
    first_position: int,
    rows: Records,
    whole_bytes: int,
    room_bytes: int,
) -> tuple[int, int, int]:
    """How many leading rows of a slice there can be room for, and the room before and after. It evicts nothing.

    Each block counts as at least `whole_bytes`, since other ranks will add theirs. `room_bytes` is what the slice
    before has left, or negative for the first.
    """
    table, blocks = index.table, index.table.tree.blocks
    num_pools, own_bytes, new_bytes = table.totals[0].num_pools, 0, 0
    for block in chain:
        own_bytes += blocks[block].num_bytes if blocks[block].num_holds and not blocks[block].is_counted else 0
        blocks[block].is_counted = True
    kept_bytes = table.tree.totals[0].held_bytes_by_home[: max(1, num_pools)].copy()
    for row in rows:
        new_bytes += row.num_bytes
        kept_bytes[blocks[chain[row.position - first_position]].home] -= row.num_bytes
    if whole_bytes:
        kept_bytes[:] = 0  # A put keeps what it gets, and its blocks may have parts outside their homes.
    if room_bytes < 0:
        room_bytes = room_for(index, queue, avoided, i64(own_bytes), i64(new_bytes))
    stop_position, room_before = first_position, max(0, room_bytes)
    for block in chain:
        if block and blocks[block].is_counted:
            room_bytes -= max(blocks[block].num_bytes, whole_bytes)
        blocks[block].is_counted = False
        stop_position += room_bytes >= 0
    # A block cannot be split among pools, so each leaves a gap. Blocks of several sizes count as the smallest.
    num_rows = num_blocks = max_blocks = max_bytes = 0
    least_bytes = largest_bytes = 0
    while num_rows < len(rows) and rows[num_rows].position < stop_position:
        stop, num_bytes = end_of_block(rows, num_rows), 0
        for place in range(num_rows, stop):
            num_bytes += rows[place].num_bytes
        if not least_bytes <= num_bytes <= largest_bytes:
            is_smallest, max_bytes = not least_bytes or num_bytes < least_bytes, -1
            max_blocks = 0 if is_smallest else max_blocks
            for pool in range(num_pools):
                pool_bytes = 0 if avoided[pool] else max(0, table.pools[pool].limit_bytes - kept_bytes[pool])
                if pool_bytes:
                    block_bytes = bytes_in(table, pool, rows, num_rows, stop)
                    max_bytes = max(max_bytes, pool_bytes - block_bytes)
                    max_blocks += pool_bytes // block_bytes if is_smallest else 0
            least_bytes, largest_bytes = num_bytes if is_smallest else least_bytes, max(largest_bytes, num_bytes)
        if max_bytes < 0 or num_blocks == max_blocks:
            break
        num_rows, num_blocks = stop, num_blocks + 1
    # Blocks of several sizes may leave a gap of nearly the largest in each pool but the last.
    if least_bytes < largest_bytes and not whole_bytes:
        sure_bytes = largest_bytes - 1
        for pool in range(num_pools):
            pool_bytes = 0 if avoided[pool] else table.pools[pool].limit_bytes - kept_bytes[pool]
            sure_bytes += max(0, pool_bytes - largest_bytes + 1)
        num_rows = num_rows if new_bytes <= sure_bytes else 0
    return num_rows, room_before, max(0, room_bytes)
