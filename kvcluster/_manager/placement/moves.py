"""Moving one batch of parts between two pools. `_index.moves` has the steps in the table."""

from typing import NamedTuple

import numpy as np

from kvcluster._core.errors import KVClusterError
from kvcluster._core.types import BoolArray, Records
from kvcluster._index import moves
from kvcluster._index.moves import LOCATION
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


def move(
    index: Index, pools: PoolConnections, parts: Records, source: PoolConnection, target: PoolConnection
) -> Task[Moved]:
    """Copy whole locations, given as `MOVABLE`s that fit in the target. No sweep may be under way at the start."""
    table = index.table
    assert target.number is not None
    # Twins are in different pools.
    if table.pools["num_spare_parts"][target.number]:
        index.drop_spare(parts["block"].copy(), target.number)
    old_generations = table.parts["generation"][parts["part"]]
    is_first = np.diff(old_generations, prepend=0) != 0
    location_of = is_first.cumsum() - 1
    generations = index.next_generation + location_of
    index.next_generation += int(location_of[-1]) + 1
    originals, copies = np.zeros((2, int(location_of[-1]) + 1), LOCATION)
    originals["block"] = copies["block"] = parts["block"][is_first]
    originals["generation"], copies["generation"] = old_generations[is_first], generations[is_first]

    rows, new_rows, entries = moves.add_copies(table, parts, generations, target.number)
    numbers = table.tree.blocks["instance"][parts["block"]]
    for number in set(numbers.tolist()):
        instance = index.catalog.by_number.get(number)
        entries["instance_uid"][numbers == number] = 0 if instance is None else instance.uid
    pools.flush(new_rows, entries)

    def locations_with(is_chosen: BoolArray) -> BoolArray:
        has_some: BoolArray = np.bincount(location_of[is_chosen], minlength=len(copies)) > 0
        return has_some

    is_stored, num_damaged = np.zeros(len(copies), np.bool_), 0
    try:
        reply = yield from pools.copy(source, rows, target, new_rows)
        outcomes, problem = array(reply.outcomes, np.uint8), reply.problem
        num_damaged = index.drop_locations(originals[locations_with(outcomes == DAMAGED)])
        index.drop_locations(copies[locations_with(outcomes == DAMAGED)])
        is_copied = ~locations_with(outcomes != COPIED)
        # A copy that was removed meanwhile has been freed ahead of this, and is not stored.
        missing = yield from pools.commit({target.number: target}, new_rows[is_copied[location_of]])
        is_stored = is_copied & ~np.isin(copies["generation"], missing["generation"])
    except KVClusterError as error:
        problem = str(error)
    num_failed = index.drop_locations(copies[~is_stored])
    num_parts, num_bytes = index.switch(copies[is_stored])
    problem = f"copying to pool {target.pool_id} failed: {problem or 'it lost some parts'}" if num_failed else ""
    return Moved(int(is_stored.sum()), num_parts, num_bytes, num_damaged, problem)
