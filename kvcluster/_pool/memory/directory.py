"""What a pool stores: a directory entry per part, and the arena space behind it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster._arena.arena import Arena
from kvcluster._arena.extents import Space, new_space
from kvcluster._core.kernels import bind
from kvcluster._core.records import ENTRY, FILLED, ROW, STORED
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._pool.memory import entries
from kvcluster._pool.memory.changes import OpenSlots, new_changes

# The holder of parts that the pool itself is filling from a socket. Such a hold ends with the pool's process.
STREAM_HOLDER = -1
NO_CHECKSUMS = np.empty(0, np.uint64)
# With no slack, parts of mixed sizes would be cut ever finer. This much lets holes merge again.
_SLACK_WHEN_FRAGMENTED = 1 / 16
_FRAGMENTED_EXTENTS_PER_PART = 2


class Hold(NamedTuple):
    """Parts that a writer may be filling. `accepted` and `chains` have an element per row."""

    rows: Records
    accepted: BoolArray
    chains: Int32Array


def rows_of(parts: Records) -> Records:
    rows = np.zeros(len(parts), ROW)
    for name in ("key", "generation", "slot", "num_bytes", "spec"):
        rows[name] = parts[name]
    return rows


def stored_slots(parts: Records) -> tuple[Int32Array, Int64Array]:
    """The slots and generations of a directory's stored parts. It walks every slot, and lets other threads run."""
    slots = np.flatnonzero(parts["state"] >= STORED)
    return slots.astype(np.int32), parts["generation"][slots]


def slack_bytes_of(space: Space) -> int:
    totals = space.totals[0]
    is_fragmented = totals["num_extents"] > _FRAGMENTED_EXTENTS_PER_PART * totals["num_chains"]
    return int(totals["num_granules"] * totals["granule_bytes"] * _SLACK_WHEN_FRAGMENTED) if is_fragmented else 0


class Directory:
    """A part is granted, then filled with `put` or between `hold` and `let_go`, then committed, and at last freed."""

    def __init__(self, arena: Arena, has_disk: bool = False) -> None:
        self.arena, self.changes = arena, new_changes(arena.max_slots)
        self._open_slots = OpenSlots()
        self._space = new_space(arena.all_extents, arena.num_granules, arena.granule_bytes)
        books = entries.Books(self._space, self.changes)
        self._grant, self._free = bind(entries.grant, books), bind(entries.free, books)
        self._hold, self._let_go = bind(entries.hold, books), bind(entries.let_go, books)
        self._put = bind(entries.put, books)
        self._totals = self._space.totals[0]
        self._totals["max_rows"] = len(arena.extents)
        # Clients that were writing through a mapping when the last owner died may still be at it.
        holders = arena.extents["holder"]
        holders[holders == STREAM_HOLDER] = 0
        entries.recover(arena.entries, self._space, np.zeros(len(arena.extents), np.bool_), has_disk)
        self._inherited = {
            holder: np.flatnonzero(holders == holder).astype(np.int32)
            for holder in np.unique(holders[holders != 0]).tolist()
        }
        self.release_dead_holders()

    @property
    def granule_bytes(self) -> int:
        return self.arena.granule_bytes

    @property
    def capacity_bytes(self) -> int:
        return self.arena.num_granules * self.arena.granule_bytes

    @property
    def free_bytes(self) -> int:
        return int(self._totals["num_free_granules"]) * self.arena.granule_bytes

    @property
    def held_bytes(self) -> int:
        return int(self._totals["num_orphaned_granules"]) * self.arena.granule_bytes

    @property
    def slack_bytes(self) -> int:
        return slack_bytes_of(self._space)

    @property
    def num_chains(self) -> int:
        return int(self._totals["num_chains"])

    def grant(self, granted: Records) -> bool:
        """Allocate space for these entries. One that does not fit stays free, so its write fails.

        Returns False if the directory could not grow.
        """
        arena = self.arena
        self._open_slots.add(granted, arena.entries)
        index = 0
        while (index := self._grant(arena.entries, granted, index)) < len(granted):
            slot = int(granted["slot"][index])
            if slot < 0:
                return False
            if not (arena.grow(slot + 1) if slot >= len(arena.entries) else self.grow_extents()):
                return False
        return True

    def grow_extents(self) -> bool:
        has_grown = self.arena.grow(0, len(self.arena.extents) + 1)
        self._totals["max_rows"] = len(self.arena.extents)
        return has_grown

    def free(self, rows: Records) -> None:
        self._free(self.arena.entries, rows)

    def hold(self, rows: Records, holder: int) -> Hold:
        return Hold(rows, *self._hold(self.arena.entries, rows, holder))

    def let_go(self, hold: Hold, checksums: NDArray[np.uint64] = NO_CHECKSUMS, store: bool = False) -> BoolArray:
        """End a hold. With a checksum for each accepted row, these are filled, or with `store` finished."""
        state = STORED if store else FILLED
        return self._let_go(self.arena.entries, hold.rows, hold.chains, checksums, state)

    def put(self, rows: Records, data: NDArray[np.uint8], checksums: NDArray[np.uint64], store: bool) -> BoolArray:
        """Fill parts from `data`, where they lie one after another. Returns which rows were taken."""
        state = STORED if store else FILLED
        arena = self.arena
        return self._put(arena.entries, arena.data_address, rows, data, checksums, state)

    def release_dead_holders(self) -> None:
        for holder in [holder for holder in self._inherited if not self.arena.is_mapped_by(holder)]:
            chains = self._inherited.pop(holder)
            self.let_go(Hold(np.zeros(len(chains), ROW), np.ones(len(chains), np.bool_), chains))

    def commit(self, rows: Records) -> BoolArray:
        """Finish these parts' writes. Returns which of them exist."""
        return entries.commit(self.arena.entries, self.changes, rows)

    def fail_open_writes(self) -> None:
        """Free every unfinished part."""
        self.free(rows_of(self.arena.entries.take(self._open_slots.find(self.arena.entries))))

    def still_stored(self, changes: Records) -> Records:
        """The entries of those stored parts that have not been freed since."""
        is_same = self.arena.entries["generation"][changes["slot"]] == changes["generation"]
        return self.stored_entries(changes["slot"][is_same])

    def stored_entries(self, slots: Int32Array) -> Records:
        copies = np.empty(len(slots), ENTRY)
        return copies[: entries.copy_stored(self.arena.entries, slots, copies)]
