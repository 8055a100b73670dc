"""Moving one batch of parts between two pools. `_index.moves` has the steps in the table."""

from collections import deque
from typing import NamedTuple

import numpy as np

from kvcluster._core.errors import KVClusterError
from kvcluster._core.types import BoolArray, Records
from kvcluster._index import moves
from kvcluster._index.moves import LOCATION
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import PoolConnection, PoolConnections
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._protocol.drain_messages import COPIED, DAMAGED
from kvcluster._protocol.messages import array

# An original is kept this long, for the readers that found it just before the switch.
GRACE_S = 2.0
_RETIRE_SLICE_LOCATIONS = 2048


class Moved(NamedTuple):
    """If `problem` is set, some parts are still to be moved."""

    num_parts: int = 0
    num_bytes: int = 0
    num_damaged: int = 0
    problem: str = ""


class Moves:
    def __init__(self, index: Index, pools: PoolConnections, tasks: Tasks) -> None:
        self._index, self._pools, self._tasks, self._now_s = index, pools, tasks, tasks.now_s
        self._superseded: deque[tuple[float, Records]] = deque()

    def move(self, parts: Records, source: PoolConnection, target: PoolConnection) -> Task[Moved]:
        """Move whole locations, given as `MOVABLE`s that fit in the target. No sweep may be under way at the start."""
        index, table = self._index, self._index.table
        assert target.number is not None
        uid_of = {instance.number: uid for uid, instance in index.catalog.by_uid.items()}
        # A pool expects rising generations, and a block's newer location must stay the newer one.
        parts = parts[np.lexsort((table.parts["generation"][parts["part"]], parts["position"]))]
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
        entries["instance_uid"] = [uid_of.get(number, 0) for number in numbers.tolist()]
        self._pools.flush(new_rows, entries)

        def locations_with(is_chosen: BoolArray) -> BoolArray:
            has_some: BoolArray = np.bincount(location_of[is_chosen], minlength=len(copies)) > 0
            return has_some

        is_stored, num_damaged = np.zeros(len(copies), np.bool_), 0
        try:
            reply = yield from self._pools.copy(source, rows, target, new_rows)
            outcomes, problem = array(reply.outcomes, np.uint8), reply.problem
            num_damaged = index.drop_locations(originals[locations_with(outcomes == DAMAGED)])
            index.drop_locations(copies[locations_with(outcomes == DAMAGED)])
            is_copied = ~locations_with(outcomes != COPIED)
            # A copy that was removed meanwhile has been freed ahead of this, and is not stored.
            missing = yield from self._pools.commit({target.number: target}, new_rows[is_copied[location_of]])
            is_stored = is_copied & ~np.isin(copies["generation"], missing["generation"])
        except KVClusterError as error:
            problem = str(error)
        num_failed = index.drop_locations(copies[~is_stored])
        num_parts, num_bytes = index.switch(originals[is_stored], copies[is_stored])
        self._supersede(originals[is_stored])
        problem = f"copying to pool {target.pool_id} failed: {problem or 'it lost some parts'}" if num_failed else ""
        return Moved(num_parts, num_bytes, num_damaged, problem)

    def on_tick(self) -> None:
        while self._index.found_twice:
            self._supersede(self._index.found_twice.pop())
        if self._is_due():
            self._tasks.start_unless_running(self._retire)

    def _supersede(self, originals: Records) -> None:
        for start in range(0, len(originals), _RETIRE_SLICE_LOCATIONS):
            self._superseded.append((self._now_s() + GRACE_S, originals[start : start + _RETIRE_SLICE_LOCATIONS]))

    def _is_due(self) -> bool:
        return bool(self._superseded) and self._superseded[0][0] <= self._now_s()

    def _retire(self) -> Task[None]:
        while self._is_due():
            originals = self._superseded.popleft()[1]
            self._index.drop_locations(originals[moves.retirable(self._index.table, originals)])
            yield None


def compile_moves(index: Index) -> None:
    """Compiling on first use would stall heartbeats for seconds."""
    table, locations = index.table, np.zeros(0, LOCATION)
    blocks = moves.parents_first(table.tree.blocks, moves.blocks_in(table, 0, 0, 0), np.zeros(0, np.bool_))
    index.heat(blocks)
    moves.add_copies(table, moves.movable(table, blocks, 0, 0, 0)[0], np.zeros(0, np.int64), 0)
    index.switch(locations, locations)
    moves.retirable(table, locations)
