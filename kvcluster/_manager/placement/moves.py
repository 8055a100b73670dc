"""Moving one batch of parts between two pools. `_index.placement.moves` has the steps in the table."""

from typing import NamedTuple

import numpy as np

from kvcluster._core.errors import KVClusterError
from kvcluster._core.types import Records
from kvcluster._index.placement import moves
from kvcluster._index.table import MAX_SPARE_PARTS
from kvcluster._manager.consensus.lease import Lease
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import PoolConnection, PoolConnections
from kvcluster._manager.tasks import Task
from kvcluster._protocol.drain_messages import COPIED, DAMAGED
from kvcluster._protocol.messages import array


class Moved(NamedTuple):
    """If `problem` is set, some parts are still to be moved."""

    num_blocks: int = 0
    num_parts: int = 0
    num_bytes: int = 0
    num_damaged: int = 0
    problem: str = ""


def free_bytes(index: Index, pool: int) -> int:
    space = index.table.pools[pool]
    return int(space["limit_bytes"] - space["used_bytes"])


def sizes_in(index: Index, parts: Records, pool: int) -> Records:
    granule_bytes = index.table.pools["granule_bytes"][pool]
    sizes: Records = -(-parts["num_bytes"] // granule_bytes) * granule_bytes
    return sizes


def num_fitting(index: Index, parts: Records, pool: int, room_bytes: int) -> int:
    """How many leading parts fit in so much of a pool, in whole blocks."""
    count = int(sizes_in(index, parts, pool).cumsum().searchsorted(room_bytes, "right"))
    return count if count == len(parts) else int(parts["position"].searchsorted(parts["position"][count]))


def may_move(index: Index, lease: Lease) -> bool:
    """A batch needs rows for its copies, and its new generations could escape a sweep that is under way."""
    has_rows = index.table.totals["num_spare_parts"][0] < MAX_SPARE_PARTS // 2
    return bool(has_rows) and not index.num_sweeps and lease.is_valid()


def move(
    index: Index, pools: PoolConnections, parts: Records, source: PoolConnection, target: PoolConnection
) -> Task[Moved]:
    """Copy whole locations, given as `MOVABLE`s that fit in the target. `may_move` must hold at the start."""
    table = index.table
    assert target.number is not None
    # Twins are in different pools.
    if table.pools["num_spare_parts"][target.number]:
        index.drop_spare(parts["block"].copy(), target.number)
    rows, new_rows, entries, copies = moves.add_copies(table, parts, index.next_generation, target.number)
    index.next_generation = int(copies["generation"][-1]) + 1
    uids, by_number = entries["instance_uid"], index.catalog.by_number
    numbers = uids.copy()
    for number in set(numbers.tolist()):
        uids[numbers == number] = by_number[number].uid if number in by_number else 0
    pools.flush(new_rows, entries)

    # Dropping one part's location drops the whole of it, which is then neither stored nor served.
    num_damaged = num_failed = 0
    try:
        reply = yield from pools.copy(source, rows, target, new_rows)
        problem, copied = reply.problem, new_rows
        if reply.outcomes.count(COPIED) < len(rows):
            outcomes, originals = array(reply.outcomes, np.uint8), copies.copy()
            originals["generation"] = rows["generation"]
            num_damaged = index.drop_locations(originals[outcomes == DAMAGED])
            index.drop_locations(copies[outcomes == DAMAGED])
            num_failed, copied = index.drop_locations(copies[outcomes != COPIED]), new_rows[outcomes == COPIED]
        # A copy that was removed meanwhile has been freed ahead of this, and is not stored.
        if len(missing := (yield from pools.commit({target.number: target}, copied))):
            num_failed += index.drop_locations(copies[missing["position"]])
    except KVClusterError as error:
        problem = str(error)
        num_failed += index.drop_locations(copies)
    num_parts, num_bytes = index.switch(copies)
    problem = f"copying to pool {target.pool_id} failed: {problem or 'it lost some parts'}" if num_failed else ""
    num_blocks = len(set(parts["block"].tolist())) * num_parts // len(parts)
    return Moved(num_blocks, num_parts, num_bytes, num_damaged, problem)
