"""A cache without data: the manager's block tree and policies, driven as the manager drives them.

It follows the rule of `_index/windows.py`, with a block's lack in place of its parts. Like the vLLM connector, a
request saves windows and state at its end, and where it parts from earlier prompts.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from kvcluster._core.definition import ENDLESS
from kvcluster._core.kernels import flag, i64, kernel, reserve, subroutine
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._index.eviction.declines import UNDECIDED, is_worth_taking
from kvcluster._index.eviction.lanes import UNKNOWN
from kvcluster._index.eviction.policy import Policy
from kvcluster._index.eviction.state import PolicyArrays
from kvcluster._index.eviction.victims import bytes_worth_less, forget
from kvcluster._index.tree import Tree, add_holds, attach, delete, find, find_or_add, is_evictable, new_tree
from kvcluster._optimizer.model.footprint import TOKENS, Footprint, Layout
from kvcluster._optimizer.workload import Workload

# Ids are already distinct across instances, and all share one quota.
_INSTANCE = 1
_QUEUE = _POOL = 0
_ONE_WRITER = np.ones(1, np.bool_)
# By block: the longest window among the specs that it lacks, and among all.
_WINDOWS = np.dtype([("lack", "i4"), ("longest", "i4")])


class SimulatedCache:
    """The capacity is in the footprint's bytes."""

    def __init__(
        self, make_policy: Callable[[Tree], Policy], capacity: int, max_blocks: int, footprint: Footprint = TOKENS
    ) -> None:
        self._tree, self._windows = new_tree(max_blocks), reserve(max_blocks + 1, _WINDOWS)
        self._policy = make_policy(self._tree)
        self._layout = functools.cache(footprint.layout)
        self._capacity = capacity
        self._used = 0

    @property
    def used(self) -> int:
        return self._used

    def look_up(self, ids: Int32Array, is_local: BoolArray, is_prefix_match: bool, block_size: int = 1) -> int:
        """The number of hits, local ones included."""
        chain, num_hits, _ = _match(self._tree, self._windows, self._layout(block_size), ids, is_local, is_prefix_match)
        self._policy.on_lookup(chain)
        return num_hits

    def write(self, ids: Int32Array, block_size: int = 1) -> None:
        """Of a chain that is larger than the cache, the front is kept. The policy may decline it."""
        tree, policy, layout = self._tree, self._policy, self._layout(block_size)
        lacks = _plan(tree, self._windows, layout, ids, self._capacity)
        ids = ids[: len(lacks)]
        first_new, verdict = policy.find_new_part(_INSTANCE, ids.astype(np.int64), 0, len(ids), _ONE_WRITER)
        chain, held, num_old, num_bytes = _add(tree, self._windows, layout, ids, lacks, first_new)
        policy.on_write(chain)
        self._used += num_bytes
        is_judged = verdict == UNDECIDED and self._used > self._capacity and num_old < len(held)
        if is_judged and (num_bytes := _decline(policy.arrays, held[num_old:], self._used - self._capacity)):
            held, self._used = held[:num_old], self._used - num_bytes
        self._make_room()
        _let_go(tree, held)
        policy.on_release(held)
        # Only where keys do not stand for prefixes can the new blocks' ancestors have filled the cache.
        self._make_room()

    def _make_room(self) -> None:
        while self._used > self._capacity:
            victims = self._policy.evict(_QUEUE, _POOL, self._used - self._capacity, 0, math.inf, False)
            if len(victims) == 0:
                return
            self._used -= _remove(self._policy.arrays, self._windows, victims)


def simulate(workload: Workload, cache: SimulatedCache) -> float:
    """The token hit rate."""
    hit_tokens = 0
    for step in workload.steps:
        start, stop, written_stop, block_size, _, is_query, is_prefix_match = step.item()
        is_local = workload.is_local[start:stop]
        num_hits = cache.look_up(workload.ids[start:stop], is_local, is_prefix_match, block_size) if is_query else 0
        hit_tokens += num_hits * block_size
        # Like an engine, do not write what was just found whole.
        if written_stop > start and (num_hits < stop - start or is_local.any()):
            cache.write(workload.ids[start:written_stop], block_size)
    return hit_tokens / workload.num_tokens


def simulated_hit_rate(
    workload: Workload, make_policy: Callable[[Tree], Policy], capacity_blocks: int, footprint: Footprint = TOKENS
) -> float:
    return simulate(workload, cache_for(workload, make_policy, capacity_blocks, footprint))


def cache_for(
    workload: Workload, make_policy: Callable[[Tree], Policy], capacity_blocks: int, footprint: Footprint = TOKENS
) -> SimulatedCache:
    capacity = min(capacity_blocks * footprint.layout(workload.block_size).block_bytes, 1 << 62)
    return SimulatedCache(make_policy, capacity, workload.num_ids, footprint)


@subroutine
def _lack_at(layout: Layout, distance: int) -> int:
    """That of a block which is written so many blocks from an end, itself included."""
    lack = 0
    for window in layout.windows:
        lack = max(lack, window if window < distance else 0)
    return lack


@subroutine
def _bytes_with(layout: Layout, lack: int) -> int:
    num_bytes = 0 if lack == ENDLESS else layout.dense_bytes
    for spec in range(len(layout.windows)):
        num_bytes += layout.window_bytes[spec] if layout.windows[spec] > lack else 0
    return num_bytes


@kernel
def _match(
    tree: Tree, windows: Records, layout: Layout, ids: Int32Array, is_local: BoolArray, is_prefix_match: bool
) -> tuple[Int32Array, int, int]:
    """The blocks that hit, the number of hits, and how far the prefix is shared with earlier ones."""
    chain, lack_if_absent = np.zeros(len(ids), np.int32), ENDLESS if layout.dense_bytes else _lack_at(layout, ENDLESS)
    num_hits = first_end = 0
    for position in range(len(ids)):
        block = 0 if is_local[position] else find(tree, np.int64(_INSTANCE), i64(ids[position]))
        chain[position] = block if tree.blocks[block].num_bytes else 0
        lack = 0 if is_local[position] else windows[block].lack if chain[position] else lack_if_absent
        if not is_prefix_match:
            num_hits += is_local[position] or chain[position] != 0
        elif lack == ENDLESS:
            return chain[:num_hits], num_hits, position
        else:
            first_end = max(first_end, position + 1 + lack)
            num_hits = position + 1 if position + 1 >= first_end else num_hits
    return chain[:num_hits] if is_prefix_match else chain, num_hits, len(ids) if layout.dense_bytes else num_hits


@kernel
def _plan(tree: Tree, windows: Records, layout: Layout, ids: Int32Array, capacity: int) -> Int64Array:
    """The lack with which each block is written, up to the last end that fits."""
    if not len(layout.windows):
        return np.zeros(min(len(ids), capacity // layout.dense_bytes), np.int64)
    _, num_hits, num_shared = _match(tree, windows, layout, ids, np.zeros(len(ids), np.bool_), flag(True))
    branch, lacks, num_bytes = num_shared if num_shared > num_hits else 0, np.empty(len(ids), np.int64), 0
    for position in range(len(ids)):
        lacks[position] = _lack_at(layout, (branch if position < branch else len(ids)) - position)
        cached = tree.blocks[find(tree, np.int64(_INSTANCE), i64(ids[position]))]
        num_bytes += max(cached.num_bytes, _bytes_with(layout, lacks[position]))
        if num_bytes > capacity:
            return lacks[: branch if position >= branch else 0]
    return lacks


@kernel
def _add(
    tree: Tree, windows: Records, layout: Layout, ids: Int32Array, lacks: Int64Array, first_new: int
) -> tuple[Int32Array, Int32Array, int, int]:
    """The chain's live blocks; those that grew, which are held; how many of them precede `first_new`; the growth."""
    chain, held = np.zeros(len(ids), np.int32), np.empty(len(ids), np.int32)
    num_held = num_old = num_added_bytes = 0
    for position in range(len(ids)):
        key, num_bytes = i64(ids[position]), _bytes_with(layout, lacks[position])
        block = find(tree, np.int64(_INSTANCE), key)
        if num_bytes > tree.blocks[block].num_bytes:
            block = find_or_add(tree, np.int64(_INSTANCE), np.int64(_QUEUE), key)
            num_added_bytes += num_bytes - tree.blocks[block].num_bytes
            tree.blocks[block].num_bytes = num_bytes
            windows[block].lack, windows[block].longest = lacks[position], _lack_at(layout, ENDLESS)
            add_holds(tree, block, np.int64(1))
            held[num_held] = block
            num_held, num_old = num_held + 1, num_old + (position < first_new)
        chain[position] = block if tree.blocks[block].num_bytes else 0
        if position and chain[position] and not tree.blocks[block].parent:
            attach(tree, block, find_or_add(tree, np.int64(_INSTANCE), np.int64(_QUEUE), i64(ids[position - 1])))
    return chain, held[:num_held], num_old, num_added_bytes


@kernel
def _decline(policy: PolicyArrays, new: Int32Array, missing_bytes: int) -> int:
    """Remove a write's new blocks again, unless they are worth their room. Returns the bytes removed."""
    num_bytes = 0
    for block in new:
        num_bytes += policy.tree.blocks[block].num_bytes
    missing_bytes = min(missing_bytes, num_bytes)
    cheap_bytes = bytes_worth_less(policy, i64(_QUEUE), i64(_POOL), i64(new[0]), missing_bytes, i64(0))
    if is_worth_taking(missing_bytes, cheap_bytes):
        return 0
    _let_go(policy.tree, new)
    forget(policy, new, flag(True))
    delete(policy.tree, new)
    return num_bytes


@kernel
def _let_go(tree: Tree, held: Int32Array) -> None:
    for block in held:
        add_holds(tree, i64(block), np.int64(-1))


@subroutine
def _is_stranded(blocks: Records, windows: Records, block: int) -> bool:
    """Whether no prefix that ends with this block can be restored."""
    for distance in range(windows[block].longest):
        if not blocks[block].num_bytes or windows[block].lack > distance:
            return True
        block = i64(blocks[block].parent)
        if not block:
            break
    return False


@kernel
def _remove(policy: PolicyArrays, windows: Records, victims: Int32Array) -> int:
    """Delete the victims, and the blocks before them that nothing can hit without them. Returns their size."""
    tree, blocks, num_bytes = policy.tree, policy.tree.blocks, 0
    stranded = [np.int32(0)][:0]
    for victim in victims:
        num_bytes += blocks[victim].num_bytes
        block = -i64(blocks[victim].parent)
        while policy.links[block].place != UNKNOWN and is_evictable(blocks, block):
            if not _is_stranded(blocks, windows, block):
                break
            stranded.append(np.int32(block))
            num_bytes += blocks[block].num_bytes
            forget(policy, np.full(1, block, np.int32), flag(True))
            block = -i64(blocks[block].parent)
    delete(tree, victims)
    delete(tree, np.array(stranded, np.int32))
    return num_bytes
