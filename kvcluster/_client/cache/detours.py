"""Other copies of parts whose pool a reader cannot reach. It is rare, so a look-up does not name the pools to avoid."""

import numpy as np

from kvcluster._client.cache.link import Link
from kvcluster._client.cache.plans import Parts
from kvcluster._core.errors import KVClusterError
from kvcluster._core.types import Records
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import blob

# Inspecting costs the leader more than a look-up does, and most blocks have no copy. So the first call asks for few.
_BLOCKS_PER_CALL = (8, 64, 512)


def take_detours(link: Link, parts: Parts, avoided: list[m.PoolAddress], deadline_s: float) -> int:
    """Point rows of the avoided pools to copies elsewhere. Returns how many leading rows can then be read."""
    rows = parts.rows
    pending = np.flatnonzero(np.isin(rows["pool"], [pool.number for pool in avoided]))
    number_of = {pool.pool_id: number for number, pool in parts.pools.items() if pool not in avoided}
    for num_blocks in _BLOCKS_PER_CALL:
        if not len(pending) or not number_of:
            break
        keys = list(dict.fromkeys(rows["key"][pending].tolist()))[:num_blocks]
        request = m.Inspect(keys=blob(np.array(keys, np.int64)))
        try:
            blocks = link.call(request, m.Inspected, deadline_s).blocks
        except KVClusterError:
            break
        locations = {keys[position]: listed for position, listed in blocks} if request.uid == parts.uid else {}
        for num_done, index in enumerate(pending.tolist()):
            if (listed := locations.get(int(rows["key"][index]))) is None:
                pending = pending[num_done:]
                break
            if not _point_to_copy(rows[index], listed, number_of):
                return int(index)
        else:
            return len(rows)
    return int(pending[0]) if len(pending) else len(rows)


def _point_to_copy(row: Records, locations: list[m.InspectedLocation], number_of: dict[str, int]) -> bool:
    """A copy has its original's time of writing. Any other location is of an earlier or a later write."""
    written_us = [location.created_us for location in locations if location.generation == row["generation"]]
    for location in locations:
        slot = dict(location.parts).get(int(row["spec"]))
        is_copy = location.is_serving and location.created_us in written_us
        if is_copy and slot is not None and location.pool_id in number_of:
            row["generation"], row["slot"], row["pool"] = location.generation, slot, number_of[location.pool_id]
            return True
    return False
