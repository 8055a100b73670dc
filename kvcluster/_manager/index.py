"""The leader's index: the block table and the eviction policy, kept in step. It does no I/O."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.kernels import bind
from kvcluster._core.records import ENTRY, NO_POOL
from kvcluster._core.settings.config import PolicyName
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._index import moves, queries, removal, tree, writes
from kvcluster._index.eviction import new_policy
from kvcluster._index.eviction.policy import Policy
from kvcluster._index.removal import PartFilter
from kvcluster._index.table import FIRST_QUEUE_USAGE, Table, new_table
from kvcluster._manager.catalog import Catalog, ListedInstance

_EVERY_PART = PartFilter()
_HELD_BACK_PARTS = PartFilter(only_held_back=1)
_ANY_GENERATION = np.empty(0, np.int64)
_SWEEP_SLICE_BLOCKS = 2048
_RECLAIM_SLICE_BYTES = 1 << 20
_SLOTS_PER_SLICE = 1 << 15


class WriteRequest(NamedTuple):
    """Key i takes the specs in `spec_sets[set_of_key[i]]`. `_index.write_rules` explains the rest."""

    keys: Int64Array
    spec_sets: BoolArray
    set_of_key: Int32Array
    skip_rule: int
    max_parts: int
    preferred_pool: int
    takes_any_prefix: bool


class Allocation(NamedTuple):
    """The parts that a write got, and how many of its blocks there was no room for."""

    rows: Records
    entries: Records
    num_unplaced: int = 0


class IndexMemory(NamedTuple):
    """The large arrays of an empty index, which a standby can prepare before its term."""

    table: Table
    policy: Policy
    max_parts: int

    @classmethod
    def reserve(cls, policy: PolicyName, max_parts: int) -> "IndexMemory":
        table = new_table(max_parts)
        return cls(table, new_policy(policy, table.tree.blocks), max_parts)


class Index:
    """Parts that leave the index go to `on_freed` as rows. Before that, `on_evicted` gets the keys of any victims."""

    def __init__(
        self,
        memory: IndexMemory,
        first_generation: int,
        on_freed: Callable[[Records], None] = lambda rows: None,
        on_evicted: Callable[[ListedInstance, Int64Array], None] = lambda instance, keys: None,
    ) -> None:
        self.table, self._policy, self._max_parts = memory
        self.catalog = Catalog(self.table)
        self.next_generation = first_generation
        self._on_freed, self._on_evicted = on_freed, on_evicted
        # Pool numbers are below `num_pools`, and their limits add up to `capacity_bytes`.
        self.num_pools = self.capacity_bytes = 0
        # A part that moves gets a new generation, and so could escape a sweep that is under way.
        self.num_sweeps = 0
        # Locations that have been superseded by a copy, found while loading: a `moves.LOCATION` each.
        self.found_twice: list[Records] = []
        self._has_held_back = False
        self._tree = self.table.tree
        self._block_keys, self._block_owners = self._tree.blocks["key"], self._tree.blocks["instance"]
        # The kernels that look-ups and writes wait for.
        self.locate, self.match = bind(queries.locate, self.table), bind(queries.match, self._tree)
        self._begin, self._place = bind(writes.begin, self.table), bind(writes.place, self.table)
        self._serve, self._drop_parts = bind(writes.serve, self.table), bind(removal.drop, self.table)
        self._delete_blocks = bind(tree.delete, self._tree)
        self._used_bytes = self.table.usage["used_bytes"]
        self._num_parts = self.table.totals["num_parts"]
        self._template = np.zeros(1, ENTRY)
        self._template_fields = tuple(self._template[name] for name in ("generation", "instance_uid", "created_us"))

    @property
    def num_parts(self) -> int:
        return int(self._num_parts[0])

    def group_bytes(self, queue: int) -> int:
        return int(self._used_bytes[FIRST_QUEUE_USAGE + queue])

    def note_uses(self, chain: Int32Array) -> None:
        """Tell the policy of the blocks that `match` has returned. Call it before the index next changes."""
        self._policy.on_lookup(chain)

    def find(self, instance: ListedInstance, keys: Int64Array) -> Int32Array:
        return tree.find_all(self._tree, instance.number, keys)

    def parts_of(self, block: int) -> Iterator[int]:
        """A block's rows in `table.parts`, except for those that are held back."""
        part = int(self._tree.blocks["first_part"][block])
        while part:
            if not self.table.parts["is_held_back"][part]:
                yield part
            part = int(self.table.parts["next"][part])

    def allocate(self, instance: ListedInstance, request: WriteRequest, wall_s: float) -> Allocation:
        """List and place the parts that a write must make, evicting as needed. They are held until `serve`.

        Where there is no room for all, the write gets the leading blocks that fit if it `takes_any_prefix`, and
        otherwise none.
        """
        keys, spec_sets, set_of_key, skip_rule, max_parts, preferred_pool, takes_any_prefix = request
        generation, uid, created_us = self._template_fields
        generation[0], uid[0], created_us[0] = self.next_generation, instance.uid, int(wall_s * 1e6)
        self.next_generation += len(keys)
        queue = instance.group.queue
        chain, rows, entries, part_ids = self._begin(
            instance.number, queue, keys, spec_sets, set_of_key, skip_rule, self._template, max_parts
        )
        self._policy.on_write(chain)
        num_rows = self._fit_limits(instance, rows, takes_any_prefix) if len(rows) else 0
        num_placed = num_rounds = 0
        while num_placed < num_rows:
            num_placed, missing_bytes = self._place(
                rows[:num_rows], entries, part_ids, num_placed, preferred_pool, self.num_pools
            )
            if not missing_bytes or not self.make_room(queue, missing_bytes, num_rounds):
                break
            num_rounds += 1
        if num_placed == len(rows):
            return Allocation(rows, entries)
        num_kept = num_placed if takes_any_prefix else 0
        self.drop_generations(instance, rows[num_kept:])
        return Allocation(rows[:num_kept], entries[:num_kept], len(np.unique(rows["position"][num_kept:])))

    def make_room(self, queue: int, missing_bytes: int, num_earlier_rounds: int) -> bool:
        """Evict for blocks of this queue that fit in no pool. Returns whether anything could go.

        Victims in a pool that is being drained make no room, and a long run of them would take a round each. So later
        rounds take more, but only while the cache holds more than the other pools can.
        """
        if num_earlier_rounds:
            surplus_bytes = int(self._used_bytes[FIRST_QUEUE_USAGE:].sum()) - self.capacity_bytes
            missing_bytes = max(missing_bytes, min(surplus_bytes, missing_bytes << min(num_earlier_rounds, 40)))
        return self._evict_for(queue, missing_bytes, 0)

    def heat(self, blocks: Int32Array) -> NDArray[np.float64]:
        """Higher for the blocks that are more worth keeping, and highest for pinned ones."""
        return np.where(self._tree.blocks["num_holds"][blocks] > 0, np.inf, self._policy.heat(blocks))

    def _fit_limits(self, instance: ListedInstance, rows: Records, takes_any_prefix: bool) -> int:
        """Evict what the quota and the index's size demand. Returns how many of the rows fit."""
        queue, quota_bytes = instance.group.queue, instance.group.quota_bytes
        limit_bytes = self.capacity_bytes if quota_bytes is None else min(quota_bytes, self.capacity_bytes)
        num_rows = len(rows)
        if num_rows * instance.max_spec_bytes > limit_bytes or num_rows > self._max_parts:
            num_rows = _whole_blocks(rows, min(self._max_parts, _rows_within(rows, limit_bytes)))
            if num_rows < len(rows) and not takes_any_prefix:
                return 0
        if quota_bytes is not None and self.group_bytes(queue) > quota_bytes:
            sizes = rows["num_bytes"]
            new_bytes, surplus_bytes = int(sizes[:num_rows].sum()), int(sizes[num_rows:].sum())
            # A write makes room only for itself. `reclaim` deals with a quota that was lowered.
            target_bytes = max(quota_bytes + surplus_bytes, self.group_bytes(queue) - new_bytes)
            while (excess_bytes := self.group_bytes(queue) - target_bytes) > 0:
                if not self._evict(queue, excess_bytes, 0):
                    num_rows = _whole_blocks(rows, _rows_within(rows, new_bytes - excess_bytes))
                    break
        while (excess_parts := self.num_parts - (len(rows) - num_rows) - self._max_parts) > 0:
            if not self._evict_for(queue, 0, max(1, excess_parts // instance.num_specs)):
                return _whole_blocks(rows, max(0, num_rows - excess_parts))
        return num_rows

    def _evict_for(self, writer: int, num_bytes: int, num_blocks: int) -> bool:
        """Evict from the groups that have no claim to their space, and failing that from the writer's own."""
        groups = self.catalog.groups
        if len(groups) > 1:
            candidates = []
            for group in groups.values():
                excess_bytes = self.group_bytes(group.queue) - (group.quota_bytes or 0)
                if excess_bytes > 0:
                    candidates.append((self._policy.worth(group.queue), group.queue, excess_bytes))
            for _, queue, excess_bytes in sorted(candidates):
                used_bytes, num_cached = self.table.usage[FIRST_QUEUE_USAGE + queue].item()
                amounts = min(num_bytes, excess_bytes), num_blocks
                if num_blocks and excess_bytes < used_bytes:
                    # Asked for in bytes, the blocks stop at the group's quota.
                    amounts = min(num_blocks * used_bytes // num_cached, excess_bytes), 0
                if self._evict(queue, *amounts):
                    return True
        return self._evict(writer, num_bytes, num_blocks)

    def _evict(self, queue: int, num_bytes: int, num_blocks: int) -> bool:
        victims = self._policy.evict(queue, num_bytes, num_blocks)
        if not len(victims):
            return False
        keys, owners = self._block_keys[victims], self._block_owners[victims]
        numbers = set(owners.tolist())
        for number in sorted(numbers):
            if instance := self.catalog.by_number.get(number):
                self._on_evicted(instance, keys if len(numbers) == 1 else keys[owners == number])
        rows, _ = self._drop_parts(victims, _ANY_GENERATION, _EVERY_PART)
        self._delete_blocks(victims)
        self.catalog.num_evicted[queue] += len(victims)
        self._on_freed(rows)
        return True

    def reclaim(self) -> Iterator[None]:
        """Bring each group within its quota, a slice at a time."""
        for group in list(self.catalog.groups.values()):
            while group.quota_bytes is not None and (excess := self.group_bytes(group.queue) - group.quota_bytes) > 0:
                if not self._evict(group.queue, min(excess, max(_RECLAIM_SLICE_BYTES, excess // 1024)), 0):
                    break
                yield

    def serve(self, instance: ListedInstance, rows: Records) -> None:
        served = self._serve(instance.number, rows)
        self._policy.on_release(served)
        if self._has_held_back:
            # A block that has been written again in full no longer needs its older copy.
            is_whole = self._tree.blocks["num_serving_specs"][served] == instance.num_specs
            self._drop(served[is_whole], _ANY_GENERATION, _HELD_BACK_PARTS)

    def drop_keys(self, instance: ListedInstance, keys: Int64Array) -> None:
        self._drop(self.find(instance, keys), _ANY_GENERATION, _EVERY_PART)

    def drop_generations(self, instance: ListedInstance, records: Records, only: PartFilter = _EVERY_PART) -> int:
        """Drop the locations that these rows or entries belong to. Returns how many parts were still listed."""
        return self._drop(self.find(instance, records["key"].copy()), records["generation"].copy(), only)

    def drop_locations(self, locations: Records) -> int:
        """Like `drop_generations`, for `moves.LOCATION`s."""
        return self._drop(locations["block"].copy(), locations["generation"].copy(), _EVERY_PART)

    def switch(self, originals: Records, copies: Records) -> tuple[int, int]:
        """Serve from the copies that are still listed. Returns their parts' number and bytes."""
        served, num_parts, num_bytes = moves.switch(self.table, originals, copies)
        self._policy.on_release(served)
        return num_parts, num_bytes

    def sweep(self, only: PartFilter, instance: ListedInstance | None = None) -> Iterator[None]:
        """Drop the parts that the filter selects, of one instance or of all, a slice at a time."""
        left = self.table.pools["num_parts"][only.pool :] if instance is None else self._used_bytes[instance.number :]
        self.num_sweeps += 1
        try:
            for start in range(1, int(self._tree.totals["num_rows"][0]), _SWEEP_SLICE_BLOCKS):
                if not left[0]:
                    return
                owners = self._tree.blocks["instance"][start : start + _SWEEP_SLICE_BLOCKS]
                blocks = start + np.flatnonzero(owners if instance is None else owners == instance.number)
                self._drop(blocks.astype(np.int32), _ANY_GENERATION, only)
                yield
        finally:
            self.num_sweeps -= 1

    def sweep_out(self, instance: ListedInstance) -> Iterator[None]:
        """Drop all parts of an instance that has left the catalog. Then its number can be used again."""
        yield
        yield from self.sweep(_EVERY_PART, instance)
        self.catalog.release(instance)

    def _drop(self, blocks: Int32Array, generations: Int64Array, only: PartFilter) -> int:
        rows, emptied = self._drop_parts(blocks, generations, only)
        if len(rows):
            self._policy.forget(emptied)
            self._delete_blocks(emptied)
            self._policy.on_release(blocks[self._tree.blocks["num_bytes"][blocks] > 0])
            self._on_freed(rows[rows["pool"] != NO_POOL])
        return len(rows)

    def pin(self, instance: ListedInstance, keys: Int64Array, change: int) -> None:
        self._policy.on_release(removal.hold(self._tree, instance.number, instance.group.queue, keys, change))

    def open_pool(self, pool: int, granule_bytes: int, num_slots: int, expected_blocks: int) -> None:
        """Prepare a pool number for `load`. Nothing is placed there until `set_limit`."""
        self.num_pools = max(self.num_pools, pool + 1)
        space = self.table.pools[pool]
        space["granule_bytes"], space["num_slots"] = granule_bytes, num_slots
        tree.expect_blocks(self._tree, expected_blocks)

    def load(self, pool: int, entries: Records, unwanted: BoolArray | None, first_served: int = 0) -> BoolArray:
        """List a pool's entries, but for the unwanted ones and those of unknown instances. Returns which it took.

        Those of a generation below `first_served` are held back for the life of this index.
        """
        self._has_held_back |= first_served > 0
        numbers = self.catalog.numbers_of(entries)
        taken: BoolArray = numbers != 0 if unwanted is None else (numbers != 0) & ~unwanted
        taken[max(0, self._max_parts - self.num_parts) :] = False
        if not taken.all():
            entries, numbers = entries[taken], numbers[taken]
        new_blocks, older = writes.load(
            self.table, entries, numbers, self.catalog.queue_of_instance, pool, first_served
        )
        self._policy.on_load(new_blocks)
        if len(older):
            self.found_twice.append(older)
        return taken

    def offer_slots(self, pool: int, is_free: BoolArray) -> Iterator[None]:
        for start in reversed(range(0, len(is_free), _SLOTS_PER_SLICE)):
            writes.offer_slots(self.table, pool, start + np.flatnonzero(is_free[start : start + _SLOTS_PER_SLICE]))
            yield

    def set_limit(self, pool: int, limit_bytes: int) -> None:
        limits = self.table.pools["limit_bytes"]
        self.capacity_bytes += limit_bytes - int(limits[pool])
        limits[pool] = limit_bytes

    def close_pool(self, pool: int) -> Iterator[None]:
        """Drop all of a pool's parts, a slice at a time. Then its number can be used again."""
        self.set_limit(pool, 0)
        yield from self.sweep(PartFilter(pool=pool))
        while not removal.discard_slots(self.table, pool, _SLOTS_PER_SLICE):
            yield


def _rows_within(rows: Records, num_bytes: int) -> int:
    return int(rows["num_bytes"].cumsum(dtype=np.int64).searchsorted(num_bytes, "right"))


def _whole_blocks(rows: Records, num_rows: int) -> int:
    """The most leading rows, up to `num_rows`, that do not split a block."""
    return num_rows if num_rows >= len(rows) else int(rows["position"].searchsorted(rows["position"][num_rows]))
