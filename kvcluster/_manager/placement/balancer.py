"""Bringing blocks to the nodes that use them. `_index.placement.room` makes the choices."""

import numpy as np

from kvcluster._core.kernels import bind
from kvcluster._core.types import Int32Array
from kvcluster._index.eviction import victims
from kvcluster._index.placement import moves, room
from kvcluster._index.table import MAX_SPARE_PARTS
from kvcluster._manager.consensus.lease import Lease
from kvcluster._manager.index import Index
from kvcluster._manager.placement.moves import free_bytes, may_move, move, num_fitting
from kvcluster._manager.pools.connections import Phase, PoolConnection, PoolConnections
from kvcluster._manager.tasks import Task, Tasks

_BATCH_PARTS = 4096
_BATCH_BYTES = 256 << 20
# One read brings at most this share of its reader's pool.
_SHARE_DIVISOR = 2
# The batches that one pool sends or receives at once. They share its network with the reads that engines wait for.
_MAX_BATCHES_PER_POOL = 3
# A block moves away for another only if it is worth at most this share as much. Equals would keep changing places.
_DISPLACED_WORTH = 0.5
# After a copy between two pools has failed, no other is tried for this long.
_BACKOFF_S = 5.0


class Balancer:
    """Copies the blocks in `table.wanted`. Where their pool is full, its coldest blocks are evicted or moved away."""

    def __init__(self, index: Index, pools: PoolConnections, lease: Lease, tasks: Tasks) -> None:
        self.num_copied_to_readers = self.num_moved_away = 0
        self._index, self._pools, self._lease, self._tasks = index, pools, lease, tasks
        self._plan_move_away = bind(room.plan_move_away, index.arrays)
        self._prospect = bind(victims.prospect, index.policy.arrays)
        totals = index.table.totals
        self._num_wanted, self._num_spare_parts = totals["num_wanted"], totals["num_spare_parts"]
        # The source and the target of each batch that is under way.
        self._routes: list[tuple[PoolConnection, PoolConnection]] = []
        self._backoff_until_s: dict[tuple[PoolConnection, PoolConnection], float] = {}
        self._receiving: set[PoolConnection] = set()

    def work(self) -> None:
        """What cannot begin now is forgotten. The next read asks again."""
        if not self._num_wanted[0]:
            return
        table = self._index.table
        wanted, self._num_wanted[0] = table.wanted[: self._num_wanted[0]], 0
        first_parts = table.tree.blocks["first_part"][wanted["block"]]
        wanted = wanted[table.parts["generation"][first_parts] == wanted["generation"]]
        for number in set(wanted["pool"].tolist()):
            if (pool := self._pools.by_number.get(number)) and pool not in self._receiving:
                blocks = dict.fromkeys(wanted["block"][wanted["pool"] == number].tolist())
                self._tasks.start(self._bring(np.fromiter(blocks, np.int32), pool, number))

    def on_tick(self) -> None:
        if self._backoff_until_s:
            now_s = self._tasks.now_s()
            self._backoff_until_s = {route: at_s for route, at_s in self._backoff_until_s.items() if at_s > now_s}
        if self._num_spare_parts[0] > MAX_SPARE_PARTS // 4:
            self._tasks.start_unless_running(self._drop_surplus_copies)

    def _drop_surplus_copies(self) -> Task[None]:
        """In a cache with room to spare, no write would drop them."""
        by_pool = self._index.table.pools["num_spare_parts"]
        while self._num_spare_parts[0] > MAX_SPARE_PARTS // 4 and self._index.drop_copies(int(by_pool.argmax())):
            yield None

    def _bring(self, blocks: Int32Array, pool: PoolConnection, number: int) -> Task[None]:
        index, rows = self._index, self._index.table.tree.blocks
        share_bytes = int(index.table.pools["limit_bytes"][number]) // _SHARE_DIVISOR
        blocks = blocks[: rows["num_bytes"][blocks].cumsum().searchsorted(share_bytes, "right")]
        keys, has_made_room = rows["key"][blocks], False
        self._receiving.add(pool)
        while not pool.is_closed and may_move(index, self._lease):
            # Blocks may have been evicted meanwhile, and their rows used again.
            now = rows[blocks]
            is_left = (now["key"] == keys) & (now["num_serving_specs"] > 0) & (now["home"] != number)
            blocks, keys, now = blocks[is_left], keys[is_left], now[is_left]
            if not len(blocks):
                break
            ends, part_ends = now["num_bytes"].cumsum(), now["num_serving_specs"].cumsum(dtype=np.int64)
            count = 1 + min(len(ends) - 1, ends.searchsorted(_BATCH_BYTES), part_ends.searchsorted(_BATCH_PARTS))
            needed_bytes, queue = int(ends[count - 1]), int(now["queue"][0])
            missing_bytes = needed_bytes - index.make_room_in(number, queue, needed_bytes)
            if missing_bytes > 0 and not has_made_room:
                has_made_room, max_worth = True, _DISPLACED_WORTH * self._prospect(int(blocks[0]))
                yield from self._move_away(queue, number, missing_bytes, max_worth)
                continue
            batch, homes = blocks[:count], now["home"][:count]
            for home in dict.fromkeys(homes.tolist()):
                self._tasks.start(self._copy_to_reader(batch[homes == home], home, number))
            yield lambda: not any(target is pool for _, target in self._routes)
            if missing_bytes > 0 or count == len(blocks):
                break
            blocks, keys, has_made_room = blocks[count:], keys[count:], False
        self._receiving.remove(pool)

    def _copy_to_reader(self, blocks: Int32Array, source: int, target: int) -> Task[None]:
        num_blocks = yield from self._copy(blocks, source, target)
        self.num_copied_to_readers += num_blocks

    def _move_away(self, queue: int, pool: int, num_bytes: int, max_worth: float) -> Task[None]:
        target, coldest = self._plan_move_away(queue, pool, num_bytes, max_worth)
        self._index.report_departures()
        if not len(blocks := coldest[::-1].copy()):
            return
        num_blocks = yield from self._copy(blocks, pool, target)
        self._index.policy.on_release(blocks)
        self.num_moved_away += num_blocks

    def _copy(self, blocks: Int32Array, source_number: int, target_number: int) -> Task[int]:
        """Copy one batch of the leading blocks, unless either pool is busy. Returns how many that were."""
        index, by_number = self._index, self._pools.by_number
        source, target = by_number.get(source_number), by_number.get(target_number)
        if source is None or target is None or not self._is_open(source, target):
            return 0
        parts, _ = moves.movable(index.table, blocks, source_number, True, _BATCH_PARTS, _BATCH_BYTES)
        if not len(parts := parts[: num_fitting(index, parts, target_number, free_bytes(index, target_number))]):
            return 0
        self._routes.append((source, target))
        moved = yield from move(index, self._pools, parts, source, target)
        self._routes.remove((source, target))
        if moved.problem:
            self._backoff_until_s[source, target] = self._tasks.now_s() + _BACKOFF_S
        return moved.num_blocks

    def _is_open(self, source: PoolConnection, target: PoolConnection) -> bool:
        return (source, target) not in self._backoff_until_s and all(
            pool.phase is Phase.SERVING and sum(pool in route for route in self._routes) < _MAX_BATCHES_PER_POOL
            for pool in (source, target)
        )
