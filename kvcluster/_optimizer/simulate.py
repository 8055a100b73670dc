"""A cache without data: the manager's block tree and policies, driven as the manager drives them."""

import math
from collections.abc import Callable

import numpy as np

from kvcluster._core.kernels import i64, kernel
from kvcluster._core.types import BoolArray, Int32Array, Records
from kvcluster._index.eviction.policy import Policy
from kvcluster._index.tree import Tree, add_holds, attach, delete, find, find_or_add, new_tree
from kvcluster._optimizer.workload import Workload

# Ids are already distinct across instances, and all share one quota.
_INSTANCE = 1
_QUEUE = _POOL = 0


class SimulatedCache:
    """Sizes are in any one unit."""

    def __init__(self, make_policy: Callable[[Tree], Policy], capacity: int, max_blocks: int) -> None:
        self._tree = new_tree(max_blocks)
        self._policy = make_policy(self._tree)
        self._capacity = capacity
        self._used = 0

    def look_up(self, ids: Int32Array, is_local: BoolArray, is_prefix_match: bool) -> int:
        """The number of hits, local ones included."""
        chain, num_hits = _match(self._tree, ids, is_local, is_prefix_match)
        self._policy.on_lookup(chain)
        return num_hits

    def write(self, ids: Int32Array, block_size: int) -> None:
        """Of a chain that is larger than the cache, the front is kept."""
        chain, added = _add(self._tree, ids[: self._capacity // block_size], block_size)
        self._policy.on_write(chain)
        self._used += len(added) * block_size
        self._make_room()
        _let_go(self._tree, added)
        self._policy.on_release(added)
        # Only where keys do not stand for prefixes can the new blocks' ancestors have filled the cache.
        self._make_room()

    def _make_room(self) -> None:
        while self._used > self._capacity:
            victims = self._policy.evict(_QUEUE, _POOL, self._used - self._capacity, 0, math.inf, False)
            if len(victims) == 0:
                return
            self._used -= _size_of(self._tree.blocks, victims)
            delete(self._tree, victims)


def simulated_hit_rate(workload: Workload, make_policy: Callable[[Tree], Policy], capacity_blocks: int) -> float:
    cache = SimulatedCache(make_policy, capacity_blocks * workload.block_size, workload.num_ids)
    hit_tokens = 0
    for step in workload.steps:
        start, stop, written_stop, block_size, is_query, is_prefix_match = step.item()
        is_local = workload.is_local[start:stop]
        num_hits = cache.look_up(workload.ids[start:stop], is_local, is_prefix_match) if is_query else 0
        hit_tokens += num_hits * block_size
        # Like an engine, do not write what was just found whole.
        if written_stop > start and (num_hits < stop - start or is_local.any()):
            cache.write(workload.ids[start:written_stop], block_size)
    return hit_tokens / workload.num_tokens


@kernel
def _match(tree: Tree, ids: Int32Array, is_local: BoolArray, is_prefix_match: bool) -> tuple[Int32Array, int]:
    chain = np.zeros(len(ids), np.int32)
    num_hits = 0
    for position in range(len(ids)):
        block = 0 if is_local[position] else find(tree, np.int64(_INSTANCE), i64(ids[position]))
        if tree.blocks[block].num_bytes:
            chain[position] = block
        elif not is_local[position]:
            if is_prefix_match:
                return chain[:position], num_hits
            continue
        num_hits += 1
    return chain, num_hits


@kernel
def _add(tree: Tree, ids: Int32Array, block_size: int) -> tuple[Int32Array, Int32Array]:
    """The blocks of the whole chain, and those that are new, which are held."""
    chain, added = np.empty(len(ids), np.int32), np.empty(len(ids), np.int32)
    num_added = 0
    for position in range(len(ids)):
        block = find_or_add(tree, np.int64(_INSTANCE), np.int64(_QUEUE), i64(ids[position]))
        chain[position] = block
        if tree.blocks[block].num_bytes == 0:
            tree.blocks[block].num_bytes = block_size
            add_holds(tree, block, np.int64(1))
            added[num_added] = block
            num_added += 1
        if position:
            attach(tree, block, i64(chain[position - 1]))
    return chain, added[:num_added]


@kernel
def _let_go(tree: Tree, held: Int32Array) -> None:
    for block in held:
        add_holds(tree, i64(block), np.int64(-1))


@kernel
def _size_of(blocks: Records, members: Int32Array) -> int:
    total = 0
    for block in members:
        total += blocks[block].num_bytes
    return total
