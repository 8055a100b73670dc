"""Keeping blocks where they are read. docs/placement.md has the rules, and `_index.room` makes the choices."""

import numpy as np

from kvcluster._core.kernels import bind
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import Int32Array
from kvcluster._index import moves, room
from kvcluster._index.table import MAX_SPARE_PARTS
from kvcluster._manager.consensus.lease import Lease
from kvcluster._manager.index import Index
from kvcluster._manager.placement.moves import free_bytes, move, num_fitting, sizes_in
from kvcluster._manager.pools.connections import Phase, PoolConnection, PoolConnections
from kvcluster._manager.tasks import Task, Tasks

_BATCH_PARTS = 2048
_BATCH_BYTES = 256 << 20
# The batches that one pool sends or receives at once. They share its network with the reads that engines wait for.
_MAX_BATCHES_PER_POOL = 3
# After a copy between two pools has failed, no other is tried for this long.
_BACKOFF_S = 5.0


class Balancer:
    """It moves a full pool's coldest blocks away, so that writes stay on their node, and copies blocks to readers."""

    def __init__(self, index: Index, pools: PoolConnections, lease: Lease, tasks: Tasks) -> None:
        # By what they were for, the blocks that have been copied.
        self.num_blocks = {"away": 0, "to_reader": 0}
        self._index, self._pools, self._lease, self._tasks = index, pools, lease, tasks
        self._plan_move_away = bind(room.plan_move_away, index.arrays)
        totals = index.table.totals
        self._num_wanted, self._num_spare_parts = totals["num_wanted"], totals["num_spare_parts"]
        # The source and the target of each batch that is under way.
        self._routes: list[tuple[PoolConnection, PoolConnection]] = []
        self._making_room: set[int] = set()
        self._backoff_until_s: dict[tuple[PoolConnection, PoolConnection], float] = {}

    def on_write(self, pool: int) -> None:
        """The node of this pool has begun a write."""
        if len(self._pools.by_number) == 1 or not self._may_begin():
            return
        if self._num_wanted[0]:
            self._copy_to_readers()
        if pool != NO_POOL:
            self._move_away(pool)

    def on_tick(self) -> None:
        self.on_write(NO_POOL)
        if self._backoff_until_s:
            now_s = self._tasks.now_s()
            self._backoff_until_s = {route: at_s for route, at_s in self._backoff_until_s.items() if at_s > now_s}
        if self._num_spare_parts[0] > MAX_SPARE_PARTS // 4:
            self._tasks.start_unless_running(self._drop_surplus_copies)

    def _may_begin(self) -> bool:
        return not self._index.num_sweeps and self._num_spare_parts[0] < MAX_SPARE_PARTS // 2 and self._lease.is_valid()

    def _drop_surplus_copies(self) -> Task[None]:
        """In a cache with room to spare, no write would drop them."""
        by_pool = self._index.table.pools["num_spare_parts"]
        while self._num_spare_parts[0] > MAX_SPARE_PARTS // 4 and self._index.drop_copies(int(by_pool.argmax())):
            yield None

    def _move_away(self, pool: int) -> None:
        if pool in self._making_room:
            return
        index = self._index
        target, blocks = self._plan_move_away(pool, _BATCH_BYTES)
        index.report_departures()
        if len(blocks):
            self._tasks.start(self._make_room(blocks[::-1].copy(), pool, target))

    def _make_room(self, blocks: Int32Array, pool: int, target: int) -> Task[None]:
        self._making_room.add(pool)
        has_moved = yield from self._copy(blocks, pool, target, "away")
        self._making_room.remove(pool)
        self._index.policy.on_release(blocks)
        if has_moved:
            self.on_write(pool)

    def _copy_to_readers(self) -> None:
        table = self._index.table
        wanted, self._num_wanted[0] = table.wanted[: self._num_wanted[0]], 0
        blocks = table.tree.blocks[wanted["block"]]
        is_current = table.parts["generation"][blocks["first_part"]] == wanted["generation"]
        wanted, homes = wanted[is_current], blocks["home"][is_current]
        routes = zip(homes.tolist(), wanted["pool"].tolist(), strict=True)
        by_route: dict[tuple[int, int], dict[int, None]] = {}
        for route, block in zip(routes, wanted["block"].tolist(), strict=True):
            by_route.setdefault(route, {})[block] = None
        for (source, target), chosen in by_route.items():
            if source != target:
                self._tasks.start(self._copy(np.array(list(chosen), np.int32), source, target, "to_reader"))

    def _copy(self, blocks: Int32Array, source_number: int, target_number: int, purpose: str) -> Task[bool]:
        """Copy one batch of the leading blocks, unless either pool is busy. Readers will ask again for the rest."""
        index = self._index
        source, target = self._pools.by_number.get(source_number), self._pools.by_number.get(target_number)
        if source is None or target is None or not self._is_open(source, target):
            return False
        parts, _ = moves.movable(index.table, blocks, source_number, True, _BATCH_PARTS, _BATCH_BYTES)
        if len(parts) and purpose == "to_reader":
            queue = int(index.table.tree.blocks["queue"][parts["block"][0]])
            index.make_room_in(target_number, queue, int(sizes_in(index, parts, target_number).sum()))
            # That may have evicted some of these.
            parts, _ = moves.movable(index.table, blocks, source_number, True, _BATCH_PARTS, _BATCH_BYTES)
        if not len(parts := parts[: num_fitting(index, parts, target_number, free_bytes(index, target_number))]):
            return False
        self._routes.append((source, target))
        moved = yield from move(index, self._pools, parts, source, target)
        self._routes.remove((source, target))
        self.num_blocks[purpose] += moved.num_blocks
        if moved.problem:
            self._backoff_until_s[source, target] = self._tasks.now_s() + _BACKOFF_S
        return moved.num_parts > 0

    def _is_open(self, source: PoolConnection, target: PoolConnection) -> bool:
        return (source, target) not in self._backoff_until_s and all(
            pool.phase is Phase.SERVING and sum(pool in route for route in self._routes) < _MAX_BATCHES_PER_POOL
            for pool in (source, target)
        )
