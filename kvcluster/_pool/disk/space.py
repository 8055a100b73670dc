"""Where on its disk each of a pool's parts lies."""

import logging

import numpy as np

from kvcluster._arena.extents import EXTENT, new_space
from kvcluster._core.kernels import reserve
from kvcluster._core.records import FILLED, FREE, STORED
from kvcluster._core.settings.sizes import granule_bytes
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._pool.disk.chains import allocate_chains, pieces_of, release_chains, set_aside
from kvcluster._pool.disk.files import Disk
from kvcluster._pool.disk.table import RECORD, erase_records, read_records
from kvcluster._pool.memory import entries

_MAX_GRANULES = 1 << 29
_MIN_GRANULE_BYTES = 64
_MAX_EXTENTS_PER_SLOT = 4
_log = logging.getLogger(__name__)


class DiskSpace:
    """The data file grows as it is needed, up to `max_bytes`. Only `load` does I/O.

    Space is reused as soon as it is freed. That is safe because one job at a time writes, and begins by erasing the
    records of all that was freed before it.
    """

    def __init__(self, disk: Disk, max_bytes: int, max_slots: int) -> None:
        self.disk, self.max_bytes = disk, max_bytes
        # A part's first extent, or 0.
        self.chain_of_slot: Int32Array = reserve(max_slots, np.int32)
        self._max_id = min(max_bytes // _MIN_GRANULE_BYTES, _MAX_EXTENTS_PER_SLOT * max_slots, _MAX_GRANULES)
        self._unerased: list[Int32Array] = []

    def load(self) -> Records:
        """Read the table. Returns the entries of the parts that are whole, and erases the other records."""
        disk = self.disk
        records, damaged_ids = read_records(disk, self._max_id)
        head_ids = records["id"][records["offset"] == 0]
        file_bytes = min(disk.data.size(), self.max_bytes)
        records = records[_lie_within(records, file_bytes)]
        self.granule_bytes = _choose_granule(records, self.max_bytes)
        self.max_bytes -= self.max_bytes % self.granule_bytes
        self.file_bytes = file_bytes - file_bytes % self.granule_bytes
        self.space = new_space(reserve(self._max_id + 1, EXTENT), self._granules(self.max_bytes), self.granule_bytes)
        self.space.totals["max_rows"] = self._max_id + 1
        set_aside(self.space, self._granules(self.file_bytes), self._granules(self.max_bytes), 1)
        found = self._claim(records[records["start"] % self.granule_bytes == 0])
        self.chain_of_slot[found["slot"]], found["first_extent"] = found["first_extent"].copy(), 0

        bad_ids = np.append(damaged_ids, np.setdiff1d(head_ids, self.chain_of_slot[found["slot"]]))
        if len(bad_ids):
            _log.warning("dropping %d records of the disk tier that are damaged or no longer fit", len(bad_ids))
        erase_records(disk, bad_ids)
        disk.table.resize(min(disk.table.size(), (self._max_id + 1) * RECORD.itemsize))
        # This also flushes what a killed pool had erased, which may not have left the page cache.
        disk.table.sync()
        disk.data.resize(self.file_bytes)
        return found

    @property
    def free_bytes(self) -> int:
        return int(self.space.totals["num_free_granules"][0]) * self.granule_bytes

    @property
    def used_bytes(self) -> int:
        return self.file_bytes - self.free_bytes

    @property
    def has_unerased(self) -> bool:
        return bool(self._unerased)

    def extend(self, file_bytes: int) -> None:
        """The file has grown to this size."""
        start, stop = self._granules(self.file_bytes), self._granules(file_bytes)
        if stop > start:
            set_aside(self.space, start, stop, -1)
            self.file_bytes = stop * self.granule_bytes

    def allocate(self, slots: Int32Array, sizes: Int64Array) -> int:
        """Returns how many of the leading parts got space."""
        chains = allocate_chains(self.space, sizes)
        self.chain_of_slot[slots[: len(chains)]] = chains
        return len(chains)

    def free(self, slots: Int32Array) -> None:
        """The slots must be distinct, and need not have space."""
        slots = slots[self.chain_of_slot[slots] != 0]
        if len(slots):
            self._unerased.append(self.chain_of_slot[slots])
            release_chains(self.space, self._unerased[-1])
            self.chain_of_slot[slots] = 0

    def take_unerased(self) -> Int32Array:
        ids, self._unerased = np.concatenate([np.zeros(0, np.int32), *self._unerased]), []
        return ids

    def return_unerased(self, ids: Int32Array) -> None:
        if len(ids):
            self._unerased.append(np.unique(ids))

    def pieces(self, parts: Records) -> Int64Array:
        return pieces_of(self.space, self.chain_of_slot[parts["slot"]], parts["num_bytes"].astype(np.int64))

    def records(self, parts: Records) -> Records:
        starts, lengths, ids, indexes, offsets = self.pieces(parts).T
        records = np.zeros(len(ids), RECORD)
        records["entry"], records["id"], records["next"] = parts[indexes], ids, self.space.extents["next"][ids]
        records["start"], records["offset"], records["length"] = starts, offsets, lengths
        records["entry"]["first_extent"] = 0
        return records

    def _granules(self, num_bytes: int) -> int:
        return num_bytes // self.granule_bytes

    def _claim(self, records: Records) -> Records:
        """Take the space of each whole part. Where two have the same slot or space, the newer one wins."""
        extents, ids = self.space.extents, records["id"]
        extents["start"][ids] = records["start"] // self.granule_bytes
        extents["length"][ids] = -(-records["length"] // self.granule_bytes)
        extents["next"][ids] = np.where(_are_linked(records), records["next"], -1)
        is_head = records["offset"] == 0
        found = records["entry"][is_head]
        found["first_extent"] = ids[is_head]
        is_sound = (found["slot"] >= 0) & (found["slot"] < len(self.chain_of_slot)) & (found["generation"] > 0)
        found = found[is_sound & ((found["state"] == STORED) | (found["state"] == FILLED))]
        found = found[np.argsort(-found["generation"], kind="stable")]
        found = found[np.sort(np.unique(found["slot"], return_index=True)[1])]
        states, found["state"] = found["state"].copy(), STORED
        entries.recover(found, self.space, np.zeros(int(ids.max(initial=0)) + 1, np.bool_), False)
        is_whole = found["state"] != FREE
        found["state"] = states
        whole: Records = found[is_whole]
        return whole


def _lie_within(records: Records, file_bytes: int) -> BoolArray:
    starts, lengths = records["start"], records["length"]
    are_within: BoolArray = (starts >= 0) & (starts <= file_bytes) & (lengths > 0) & (lengths <= file_bytes - starts)
    return are_within


def _are_linked(records: Records) -> BoolArray:
    """Whether each record is its part's last, or leads to the one that continues it. So no chain is a loop."""
    following = records["id"].searchsorted(records["next"]).clip(max=len(records) - 1)
    parts, ends = records["entry"], records["offset"] + records["length"]
    continues = (records["id"][following] == records["next"]) & (records["offset"][following] == ends)
    for name in ("slot", "generation"):
        continues &= parts[name][following] == parts[name]
    are_linked: BoolArray = np.where(records["next"] == 0, ends == parts["num_bytes"], continues)
    return are_linked


def _choose_granule(records: Records, max_bytes: int) -> int:
    """The usual granule for this size, or a finer one for parts that were written when the tier was smaller."""
    edges = int(np.bitwise_or.reduce(records["start"] | np.where(records["next"], records["length"], 0), initial=0))
    granule = granule_bytes(max(1, max_bytes))
    while edges % granule and granule > _MIN_GRANULE_BYTES and 2 * max_bytes // granule <= _MAX_GRANULES:
        granule //= 2
    return granule
