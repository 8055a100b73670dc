"""Making room: which group and which pool give up blocks.

Evicting the cluster's coldest block earns the most hits, but its room is seldom where the writer is. So a pool's own
coldest block goes instead, if it is *nearly as cold*.
"""

import math
from typing import NamedTuple

import numpy as np

from kvcluster._core.kernels import flag, i64, kernel, subroutine
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import BoolArray, Int32Array, Int64Array
from kvcluster._index.copies import expendable_copy
from kvcluster._index.eviction.state import PolicyArrays
from kvcluster._index.eviction.victims import evict, worth_in
from kvcluster._index.removal import EVERY_PART, SPARE_PARTS, drop
from kvcluster._index.table import FIRST_QUEUE_USAGE, Table
from kvcluster._index.tree import delete
from kvcluster._index.windows import with_stranded
from kvcluster._index.write_rules import SLICE_PARTS

# A block is nearly as cold as another if it is worth at most this many times as much. For LRU it is 0.4 times as old.
NEARLY = 2.5
# Pools with writers take turns at being the coldest. One without would stay so, and keep stale blocks for good.
_NEARLY_WITHOUT_WRITER = 1 / 0.7
# A pool that its own node has found full keeps up to this share free for that node.
_RESERVE_DIVISOR = 16
_COPIES_PER_SLICE = 2048
_MAX_ROUNDS = 16


class IndexArrays(NamedTuple):
    table: Table
    policy: PolicyArrays
    # By queue, and negative for a group without one.
    quotas: Int64Array


class Victims(NamedTuple):
    """A shard to evict from, up to a worth. The pool is NO_POOL if nothing can go."""

    queue: int
    pool: int
    max_worth: float


@subroutine
def group_bytes(table: Table, queue: int) -> int:
    return int(table.usage[FIRST_QUEUE_USAGE + queue].used_bytes)


@subroutine
def free_bytes(table: Table, pool: int) -> int:
    return int(table.pools[pool].limit_bytes - table.pools[pool].used_bytes)


@subroutine
def reserve_bytes(table: Table, pool: int) -> int:
    space = table.pools[pool]
    return int(
        space.limit_bytes // _RESERVE_DIVISOR if table.totals[0].placed_bytes < space.reserved_until_bytes else 0
    )


@subroutine
def excess_bytes_of(index: IndexArrays, queue: int) -> int:
    """What the group holds and has no claim to."""
    return group_bytes(index.table, queue) - max(0, int(index.quotas[queue]))


@kernel
def choose(
    index: IndexArrays, own_queue: int, only_own: bool, pools: BoolArray, near: int, tolerance: float
) -> Victims:
    """The coldest shard in these pools, or that of the pool `near` if it is within the tolerance.

    It is of a group that has no claim to its space, and failing that of `own_queue`.
    """
    totals = index.table.totals[0]
    # About two shards are searched for each write, however many pools there are.
    num_ticks = i64(totals.num_pools) // 2
    coldest, nearest, runner_up = Victims(own_queue, NO_POOL, math.inf), Victims(own_queue, NO_POOL, math.inf), math.inf
    for attempt in range(int(only_own), 2):
        for queue in range(totals.num_queues):
            if queue != own_queue if attempt else excess_bytes_of(index, queue) <= 0:
                continue
            for pool in range(totals.num_pools):
                worth = worth_in(index.policy, queue, pool, num_ticks) if pools[pool] else math.inf
                if pool == near and worth < nearest.max_worth:
                    nearest = Victims(queue, pool, worth)
                if worth < coldest.max_worth:
                    runner_up = coldest.max_worth if queue == coldest.queue else math.inf
                    coldest = Victims(queue, pool, worth)
                elif queue == coldest.queue:
                    runner_up = min(runner_up, worth)
        if coldest.pool != NO_POOL:
            break
    if tolerance == NEARLY and coldest.pool != NO_POOL and not reserve_bytes(index.table, coldest.pool):
        tolerance = _NEARLY_WITHOUT_WRITER
    max_worth = tolerance * coldest.max_worth if tolerance < math.inf else math.inf
    if nearest.pool != NO_POOL and nearest.pool != coldest.pool and nearest.max_worth <= max_worth:
        return Victims(nearest.queue, nearest.pool, max_worth)
    return Victims(coldest.queue, coldest.pool, max(max_worth, runner_up))


@kernel
def evict_from(index: IndexArrays, own_queue: int, chosen: Victims, num_bytes: int, num_blocks: int) -> None:
    """Evict until both amounts are reached, or some of that. The victims are added to `table.victims`."""
    table, totals, excess_bytes = index.table, index.table.totals[0], excess_bytes_of(index, chosen.queue)
    usage = table.usage[FIRST_QUEUE_USAGE + chosen.queue]
    if (chosen.queue != own_queue or excess_bytes > 0) and excess_bytes < usage.used_bytes:
        # Asked for in bytes, the blocks stop at the group's quota.
        num_bytes, num_blocks = min(max(num_bytes, num_blocks * usage.used_bytes // usage.num_blocks), excess_bytes), 0
    victims = evict(index.policy, chosen.queue, chosen.pool, num_bytes, num_blocks, chosen.max_worth, flag(False))
    victims = with_stranded(table, index.policy, victims)
    for block in victims:
        victim, row = table.victims[totals.num_victims], table.tree.blocks[block]
        victim.key, victim.owner = row.key, (i64(row.queue) << 16) + i64(row.instance)
        totals.num_victims += 1
    drop(table, victims, np.empty(0, np.int64), EVERY_PART)
    delete(table.tree, victims)


@subroutine
def roomiest(table: Table, pools: BoolArray, promised_bytes: Int64Array, keeps_reserves: bool) -> tuple[int, int]:
    """Which of these pools has the most room for another node's blocks, and that room."""
    found, most_bytes = i64(NO_POOL), 0
    for pool in range(len(pools)):
        room_bytes = free_bytes(table, pool) - promised_bytes[pool] - keeps_reserves * reserve_bytes(table, pool)
        if pools[pool] and room_bytes > most_bytes:
            found, most_bytes = pool, room_bytes
    return found, most_bytes


@subroutine
def has_expendable_copy(table: Table, pool: int) -> bool:
    return expendable_copy(table, pool, flag(False)) != 0


@kernel
def drop_copies(table: Table, pool: int, is_any: bool) -> bool:
    """Drop a slice of a pool's expendable copies, or with `is_any` of all. Returns whether there were any."""
    blocks, generations = np.empty(1, np.int32), np.empty(1, np.int64)
    num_dropped = 0
    while num_dropped < _COPIES_PER_SLICE:
        part = expendable_copy(table, pool, is_any)
        if not part:
            break
        blocks[0], generations[0] = table.copies[part].block, table.parts[part].generation
        num_dropped += drop(table, blocks, generations, SPARE_PARTS)[0]
    return num_dropped > 0


@kernel
def evict_coldest(index: IndexArrays, queue: int, only_own: bool, num_bytes: int, num_blocks: int) -> bool:
    """Evict some of these amounts, wherever the coldest blocks are. Returns whether anything could go."""
    totals = index.table.totals[0]
    everywhere, num_earlier = np.ones(totals.num_pools, np.bool_), totals.num_victims
    while totals.num_victims == num_earlier:
        chosen = choose(index, queue, only_own, everywhere, i64(NO_POOL), np.float64(1))
        if chosen.pool == NO_POOL:
            return False
        evict_from(index, queue, chosen, num_bytes, num_blocks)
    return True


@kernel
def make_room_in(index: IndexArrays, queue: int, pool: int, num_bytes: int) -> int:
    """Free up to so much of a pool for copies, of what is nearly as cold as anything. Returns what is free."""
    table, totals = index.table, index.table.totals[0]
    usable = np.empty(totals.num_pools, np.bool_)
    for other in range(len(usable)):
        usable[other] = table.pools[other].limit_bytes > 0
    if free_bytes(table, pool) < num_bytes:
        drop_copies(table, pool, flag(False))
    # Until a write has had to evict, there is room somewhere, and no block is lost for the sake of a move.
    for _ in range(_MAX_ROUNDS if totals.placed_bytes < totals.full_until_bytes else 0):
        missing_bytes = num_bytes - free_bytes(table, pool)
        if missing_bytes <= 0 or totals.num_freed > SLICE_PARTS:
            break
        chosen = choose(index, queue, flag(False), usable, pool, np.float64(NEARLY))
        if chosen.pool != pool:
            break
        evict_from(index, queue, chosen, missing_bytes, i64(0))
    return free_bytes(table, pool)


@kernel
def plan_move_away(
    index: IndexArrays, own_queue: int, pool: int, num_bytes: int, max_worth: float
) -> tuple[int, Int32Array]:
    """Choose up to so much of a pool's coldest blocks, and another pool that has room for them, or makes it.

    The move is for blocks of `own_queue`, so it evicts as a write of that group would, whoever's blocks move. They are
    parked, so the caller must release them.
    """
    table, totals, nothing = index.table, index.table.totals[0], np.empty(0, np.int32)
    queue, worth = i64(0), math.inf
    for other in range(totals.num_queues):
        other_worth = worth_in(index.policy, other, pool, np.int64(1))
        queue, worth = (other, other_worth) if other_worth < worth else (queue, worth)
    if worth > max_worth:
        return NO_POOL, nothing
    others = np.empty(totals.num_pools, np.bool_)
    for other in range(len(others)):
        others[other] = other != pool and table.pools[other].limit_bytes > 0
    target, room_bytes = roomiest(table, others, np.zeros(len(others), np.int64), flag(True))
    if 2 * room_bytes < num_bytes and totals.placed_bytes < totals.full_until_bytes:
        coldest = choose(index, own_queue, flag(False), others, i64(NO_POOL), np.float64(1))
        if coldest.pool == NO_POOL or worth_in(index.policy, coldest.queue, coldest.pool, np.int64(1)) > max_worth:
            return NO_POOL, nothing
        target, room_bytes = coldest.pool, make_room_in(index, own_queue, coldest.pool, num_bytes)
    if target == NO_POOL:
        return NO_POOL, nothing
    return target, evict(index.policy, queue, pool, min(num_bytes, room_bytes), i64(0), max_worth, flag(True))
