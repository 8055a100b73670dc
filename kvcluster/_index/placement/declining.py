"""Whether the new part of a write is worth its room. This too is known before anything is evicted."""

from kvcluster._core.kernels import i64, kernel, subroutine
from kvcluster._core.types import BoolArray, Records
from kvcluster._index.eviction.declines import is_worth_taking
from kvcluster._index.eviction.victims import bytes_worth_less
from kvcluster._index.placement.admission import bytes_in, end_of_block
from kvcluster._index.placement.room import (
    IndexArrays,
    excess_bytes_of,
    free_bytes,
    group_bytes,
    has_expendable_copy,
    reserve_bytes,
)
from kvcluster._index.table import Table


@subroutine
def _unused_bytes(table: Table, avoided: BoolArray, writer_pool: int, block: Records, whole_bytes: int) -> int:
    """How much the pools take of blocks like this one without evicting."""
    own_bytes = num_blocks = 0
    for row in block:
        own_bytes += row.num_bytes
    for pool in range(table.totals[0].num_pools):
        if table.pools[pool].limit_bytes and not avoided[pool]:
            room_bytes = free_bytes(table, pool) - (pool != writer_pool) * reserve_bytes(table, pool)
            room_bytes += table.pools[pool].spare_bytes if has_expendable_copy(table, pool) else 0
            num_blocks += max(0, room_bytes) // max(whole_bytes, bytes_in(table, pool, block, i64(0), len(block)))
    return num_blocks * max(whole_bytes, own_bytes)


@kernel
def is_worth_room(
    index: IndexArrays,
    queue: int,
    avoided: BoolArray,
    writer_pool: int,
    first_block: int,
    rows: Records,
    num_fitting: int,
    whole_bytes: int,
    max_parts: int,
) -> bool:
    """`rows` are those of the new part, listed but not placed. There can be room for `num_fitting` of them.

    It weighs them against what `place` would evict: the group's own blocks at its quota, and otherwise any that no
    group has a claim to. Each block counts as at least `whole_bytes`, since other ranks will add theirs.
    """
    table, totals, quota_bytes = index.table, index.table.totals[0], index.quotas[queue]
    listed_bytes = new_bytes = own_bytes = 0
    for number in range(len(rows)):
        listed_bytes, own_bytes = listed_bytes + rows[number].num_bytes, own_bytes + rows[number].num_bytes
        if number + 1 == len(rows) or rows[number + 1].position != rows[number].position:
            new_bytes, own_bytes = new_bytes + (number < num_fitting) * max(whole_bytes, own_bytes), 0
    unused_bytes = _unused_bytes(table, avoided, writer_pool, rows[: end_of_block(rows, i64(0))], whole_bytes)
    missing_bytes = max(
        new_bytes - unused_bytes,
        int(new_bytes / num_fitting * (totals.num_parts - len(rows) + num_fitting - max_parts)),
    )
    over_quota_bytes = group_bytes(table, queue) - listed_bytes + new_bytes - quota_bytes if quota_bytes >= 0 else 0
    missing_bytes, cheap_bytes = min(new_bytes, over_quota_bytes if over_quota_bytes > 0 else missing_bytes), 0
    for other in range(totals.num_queues):
        excess_bytes = 0 if over_quota_bytes > 0 else max(0, excess_bytes_of(index, other))
        if other != queue and quota_bytes >= 0:
            cheap_bytes += excess_bytes  # Within its quota, a group has a claim to that space.
            continue
        until_bytes = missing_bytes if other == queue else min(missing_bytes, cheap_bytes + excess_bytes)
        for pool in range(totals.num_pools):
            if is_worth_taking(missing_bytes, cheap_bytes):
                return True
            if over_quota_bytes > 0 or (table.pools[pool].limit_bytes and not avoided[pool]):
                max_bytes, num_ticks = until_bytes - cheap_bytes, i64(totals.num_pools) // 2
                cheap_bytes += bytes_worth_less(index.policy, other, pool, first_block, max_bytes, num_ticks)
    return bool(is_worth_taking(missing_bytes, cheap_bytes))
