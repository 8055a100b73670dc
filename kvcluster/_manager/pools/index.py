"""The index of the blocks in the pools, which a standby fills and its term then takes over."""

from collections.abc import Callable, Iterator

import numpy as np

from kvcluster._core.kernels import madvise
from kvcluster._core.settings.config import PolicyName
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._index import following, loading, tree
from kvcluster._index.removal import EVERY_PART, PartFilter
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.index import Index, IndexMemory

_ANY_GENERATION = np.empty(0, np.int64)
_SLOTS_PER_SLICE = 1 << 15
_SEARCHED_SLOTS_PER_SLICE = 1 << 20
_MARKED_AS_FREED = PartFilter(before_generation=0)
_MAX_SLACK_PARTS = 1 << 13
_MIN_PARTS_FOR_HUGE_PAGES = 1 << 16
# Builds of Python against old headers, such as conda-forge's, have no name for these.
_MADV_HUGEPAGE, _MADV_NOHUGEPAGE = 14, 15


class PoolIndex(Index):
    def __init__(self, policy: PolicyName, max_parts: int) -> None:
        super().__init__(IndexMemory.reserve(policy, max_parts))
        self._has_huge_pages = False
        # A follower may hear of a write before its victims, and learns that a part is spare only by listing it.
        self._slack_parts = min(_MAX_SLACK_PARTS, max_parts // 64)

    def begin_term(
        self,
        first_generation: int,
        on_freed: Callable[[Records], None] = lambda rows: None,
        on_evicted: Callable[[ListedInstance, Int64Array], None] = lambda instance, keys: None,
    ) -> None:
        super().begin_term(first_generation, on_freed, on_evicted)
        self._slack_parts = 0
        # It keeps the huge pages that it has. Getting another can take milliseconds, which look-ups would wait for.
        if self._has_huge_pages:
            self._advise(_MADV_NOHUGEPAGE)

    def drop_keys(self, instance: ListedInstance, keys: Int64Array, only: PartFilter = EVERY_PART) -> None:
        self._drop(self.find(instance, keys), _ANY_GENERATION, only)

    def drop_freed(self, pool: int, changes: Records, instances: Int32Array) -> None:
        """Drop the parts that a pool has freed. It cannot say why, and nearly all were evicted."""
        blocks = following.mark_freed(self.table, pool, changes, instances)
        self._drop(blocks, _ANY_GENERATION, _MARKED_AS_FREED, are_evicted=True)

    def expect(self, num_parts: int) -> None:
        """Prepare for loading about so many parts."""
        tree.expect_blocks(self._tree, min(num_parts, self.max_parts))
        # Loading goes all over the tables, and would miss the TLB. A dead process also closes its sockets only once
        # its pages have been freed.
        is_large = self.num_parts + num_parts >= _MIN_PARTS_FOR_HUGE_PAGES
        if is_large and not self._has_huge_pages and self.table.totals["is_following"][0]:
            self._has_huge_pages = True
            self._advise(_MADV_HUGEPAGE)

    def _advise(self, advice: int) -> None:
        tables = self._tree.blocks, self.table.parts, self.policy.links
        for rows in (*(each[: self.max_parts] for each in tables), self._tree.buckets):
            madvise(rows.ctypes.data, rows.nbytes, advice)  # A refusal only costs speed.

    def load(
        self,
        pool: int,
        entries: Records,
        unwanted: BoolArray | None,
        first_served: int = 0,
        on_new: Callable[[Int32Array], None] | None = None,
    ) -> BoolArray:
        """List a pool's entries, but for the unwanted ones and those of unknown instances. Returns which it took.

        Those of a generation below `first_served` are held back for the life of this index. The blocks that come to
        life go to the eviction policy, or else to `on_new`, which must pass them on before a term begins.
        """
        self._has_held_back |= first_served > 0
        numbers = self.catalog.numbers_of(entries)
        taken: BoolArray = numbers != 0 if unwanted is None else (numbers != 0) & ~unwanted
        taken[max(0, self.max_parts + self._slack_parts - self.num_parts) :] = False
        if not taken.all():
            entries, numbers = entries[taken], numbers[taken]
        new_blocks, moved = loading.load(
            self.table, entries, numbers, self.catalog.queue_of_instance, pool, first_served
        )
        (on_new or self.policy.on_load)(new_blocks)
        self.policy.on_release(moved)
        return taken

    def offer_free_slots(self, pool: int, is_free: BoolArray) -> Iterator[int]:
        """Give writes a loaded pool's free slots, a slice at a time. Yields how many they have got so far."""
        self.table.pools["num_slots"][pool] = stop = len(is_free)
        num_offered = 0
        while stop:
            start = max(0, stop - _SEARCHED_SLOTS_PER_SLICE)
            if np.count_nonzero(is_free[start:stop]) > _SLOTS_PER_SLICE:
                start = stop - _SLOTS_PER_SLICE
            slots = start + np.flatnonzero(is_free[start:stop])
            loading.offer_slots(self.table, pool, slots)
            stop, num_offered = start, num_offered + len(slots)
            yield num_offered
