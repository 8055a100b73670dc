"""The directory of a pool with a disk. A part keeps its entry wherever it is, and has no extent while only on disk."""

import numpy as np
from numpy.typing import NDArray

from kvcluster._arena.arena import Arena
from kvcluster._arena.checksum import hash_parts
from kvcluster._core.records import FILLED, FREE, GRANTED, STORED
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._pool.disk.chains import allocate_chains, pieces_of, release_chains
from kvcluster._pool.disk.files import Disk
from kvcluster._pool.disk.residents import COLDEST, SAVED, UNLISTED, UNSAVED, Residents
from kvcluster._pool.disk.space import DiskSpace
from kvcluster._pool.memory.directory import NO_CHECKSUMS, Directory, Hold, rows_of, slack_bytes_of

# Freeing this share of memory beyond the need lets holes merge, and spares the next writers the search.
_EXTRA_ROOM = 1 / 32


def headroom_bytes(memory_bytes: int, disk_bytes: int) -> int:
    """The space that is not offered, so that parts can be in both tiers. A large disk has room for all of memory."""
    return min(memory_bytes, disk_bytes // 2, max(memory_bytes // 4, disk_bytes // 16))


def count_within(parts: Records, num_bytes: int) -> int:
    """How many leading entries or rows fit in `num_bytes`, but at least one."""
    return max(1, int(parts["num_bytes"].cumsum(dtype=np.int64).searchsorted(num_bytes, "right")))


class TieredDirectory(Directory):
    """Blocks while it is constructed, and does no I/O after that. A part gets memory when its writer arrives."""

    def __init__(self, arena: Arena, disk: Disk, disk_bytes: int) -> None:
        super().__init__(arena, has_disk=True)
        self.residents = Residents(arena)
        self.disk_space = DiskSpace(disk, disk_bytes, arena.max_slots)
        self.state_at_start = disk.load_state()
        # Parts that were saved before their write finished, and whose records still say so.
        self.newly_stored: list[Records] = []
        # How much has had to leave memory so far.
        self.displaced_bytes = 0
        self._restore(self.disk_space.load())

    @property
    def granule_bytes(self) -> int:
        return max(self.arena.granule_bytes, self.disk_space.granule_bytes)

    @property
    def capacity_bytes(self) -> int:
        return self.capacity_with(self.disk_space.max_bytes)

    @property
    def slack_bytes(self) -> int:
        return slack_bytes_of(self.disk_space.space)

    def capacity_with(self, disk_bytes: int) -> int:
        return super().capacity_bytes + disk_bytes - headroom_bytes(self.arena.memory_bytes, disk_bytes)

    def grant(self, granted: Records) -> bool:
        self._open_slots.add(granted, self.arena.entries)
        has_grown = self.arena.grow(int(granted["slot"].max(initial=-1)) + 1)
        granted = granted[(granted["slot"] >= 0) & (granted["slot"] < len(self.arena.entries))]
        entries, slots = self.arena.entries, granted["slot"]
        if len(taken := slots[entries["state"][slots] != FREE]):
            self.free(rows_of(entries[taken]))
        granted["state"], granted["first_extent"] = GRANTED, 0
        entries[slots] = granted
        return has_grown

    def free(self, rows: Records) -> None:
        self._forget(rows["slot"][self.states_of(rows) != FREE])
        super().free(rows)

    def let_go(self, hold: Hold, checksums: NDArray[np.uint64] = NO_CHECKSUMS, store: bool = False) -> BoolArray:
        filled = super().let_go(hold, checksums, store)
        if filled.any():
            self.residents.add(self.arena.entries[hold.rows["slot"][filled]], UNSAVED)
        return filled

    def put(self, rows: Records, data: NDArray[np.uint8], checksums: NDArray[np.uint64], store: bool) -> BoolArray:
        filled = super().put(rows, data, checksums, store)
        self.residents.add(self.arena.entries[rows["slot"][filled]], UNSAVED)
        return filled

    def commit(self, rows: Records) -> BoolArray:
        filled = rows[self.states_of(rows) == FILLED]
        if len(saved := filled[self.disk_space.chain_of_slot[filled["slot"]] != 0]):
            self.note_stored(saved)
        return super().commit(rows)

    def states_of(self, rows: Records) -> NDArray[np.uint8]:
        """The state of each row's or entry's part, which is FREE if its slot has another by now."""
        parts = self.arena.entries.take(rows["slot"], mode="clip")
        is_same = (parts["slot"] == rows["slot"]) & (parts["generation"] == rows["generation"])
        states: NDArray[np.uint8] = parts["state"] * is_same
        return states

    def note_stored(self, rows: Records) -> None:
        self.newly_stored.append(rows)

    def take_newly_stored(self) -> list[Records]:
        rows, self.newly_stored = self.newly_stored, []
        return rows

    def are_only_on_disk(self, rows: Records) -> BoolArray:
        are_on_disk: BoolArray = self.states_of(rows) == STORED
        are_on_disk[are_on_disk] = self.arena.entries["first_extent"][rows["slot"][are_on_disk]] == 0
        return are_on_disk

    def prepare_to_fill(self, rows: Records) -> int:
        """Find memory for the leading rows that a writer may fill. Returns how many rows are ready, or refused."""
        entries, states = self.arena.entries, self.states_of(rows)
        states[entries.take(rows["slot"], mode="clip")["num_bytes"] != rows["num_bytes"]] = FREE
        if FILLED in states:
            refilled = rows["slot"][states == FILLED]
            self._forget(refilled)
            entries["state"][refilled] = states[states == FILLED] = GRANTED
        indexes = np.flatnonzero((states == GRANTED) & (rows["num_bytes"] <= super().capacity_bytes))
        slots, firsts = np.unique(rows["slot"][indexes], return_index=True)
        indexes = np.sort(indexes[firsts[entries["first_extent"][slots] == 0]])
        slots = rows["slot"][indexes]
        chains = self.allocate(entries["num_bytes"][slots].astype(np.int64))
        entries["first_extent"][slots[: len(chains)]] = chains
        return len(rows) if len(chains) == len(slots) else int(indexes[len(chains)])

    def allocate(self, sizes: Int64Array) -> Int32Array:
        """Memory for the leading sizes, as far as it is free or holds parts that are also on disk."""
        arena = self.arena
        needed_bytes = int((-(-sizes // arena.granule_bytes)).sum()) * arena.granule_bytes
        if needed_bytes > self.free_bytes:
            self._displace(needed_bytes + int(arena.memory_bytes * _EXTRA_ROOM))
        chains = allocate_chains(self._space, sizes)
        while len(chains) < len(sizes) and sizes[len(chains)] <= self.free_bytes and self.grow_extents():
            chains = np.append(chains, allocate_chains(self._space, sizes[len(chains) :]))
        return chains

    def release(self, chains: Int32Array) -> None:
        release_chains(self._space, chains)

    def spans_of(self, chains: Int32Array, parts: Records) -> Int64Array:
        spans = pieces_of(self._space, chains, parts["num_bytes"].astype(np.int64))[:, :2].copy()
        spans[:, 0] += self.arena.data_address
        return spans

    def compile_kernels(self) -> None:
        parts = self.arena.entries[:0]
        chains = self.allocate(np.zeros(0, np.int64))
        hash_parts(rows_of(parts), 0, self.spans_of(chains, parts))
        self.release(self.residents.pick(SAVED, 0, COLDEST))
        self.disk_space.disk.data.read(np.zeros((0, 3), np.int64))

    def _displace(self, wanted_free_bytes: int) -> None:
        residents, free_bytes = self.residents, self.free_bytes
        while len(chains := residents.pick(SAVED, wanted_free_bytes - self.free_bytes, COLDEST)):
            residents.change(chains, UNLISTED)
            self.arena.entries["first_extent"][residents.slots[chains]] = 0
            self.release(chains)
        self.displaced_bytes += self.free_bytes - free_bytes

    def _forget(self, slots: Int32Array) -> None:
        """These parts' bytes are no longer wanted in either tier."""
        self.residents.change(self.arena.entries["first_extent"][slots], UNLISTED)
        self.disk_space.free(np.unique(slots))

    def _restore(self, on_disk: Records) -> None:
        """Make the entries and the disk agree. An arena that has served knows of frees that the disk may not."""
        arena = self.arena
        if not arena.header["epoch"][0]:
            arena.grow(int(on_disk["slot"].max(initial=-1)) + 1)
            stored = on_disk[(on_disk["state"] == STORED) & (on_disk["slot"] < len(arena.entries))]
            arena.entries[stored["slot"]] = stored
        entries, is_current = arena.entries, self.states_of(on_disk) == STORED
        is_current[is_current] = entries["checksum"][on_disk["slot"][is_current]] == on_disk["checksum"][is_current]
        self.disk_space.free(on_disk["slot"][~is_current])
        self.note_stored(rows_of(on_disk[is_current & (on_disk["state"] == FILLED)]))

        is_saved, is_in_memory = self.disk_space.chain_of_slot[: len(entries)] != 0, entries["first_extent"] != 0
        self.free(rows_of(entries[(entries["state"] == STORED) & ~is_saved & ~is_in_memory]))
        is_in_memory &= entries["state"] == STORED
        self.residents.add(entries[is_in_memory & is_saved], SAVED)
        self.residents.add(entries[is_in_memory & ~is_saved], UNSAVED)
