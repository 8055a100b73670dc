"""The table that says which parts a disk holds: a record for each extent, at the place that the extent's id gives.

A part exists while the record of its first extent does. Records are changed in place, and not logged, so that damage
can make a part vanish but never bring one back.
"""

import numpy as np
from numpy.typing import NDArray

from kvcluster._arena.checksum import hash_parts
from kvcluster._core.records import ENTRY, ROW
from kvcluster._core.types import Int32Array, Int64Array, Records
from kvcluster._pool.disk.files import Disk, pair_up

RECORD = np.dtype(
    [
        ("entry", ENTRY),
        # In bytes: where the extent lies in the data file, and which stretch of the part it holds.
        ("start", "<i8"),
        ("offset", "<i8"),
        ("length", "<i8"),
        ("id", "<i4"),
        ("next", "<i4"),
        ("unused", "V16"),
        ("checksum", "<u8"),
    ]
)
# So no record straddles two sectors, and a power cut leaves each either old or new.
assert RECORD.itemsize == 128
_PAGE_RECORDS = 32
_CHUNK_RECORDS = 1 << 14
_ZEROS = np.zeros(_CHUNK_RECORDS * RECORD.itemsize, np.uint8)


def read_records(disk: Disk, max_id: int) -> tuple[Records, Int32Array]:
    """The intact records in the order of their ids, and the ids of those that are damaged or cannot be read."""
    num_records = min(disk.table.size() // RECORD.itemsize, max_id + 1)
    intact, damaged = [np.zeros(0, RECORD)], [np.zeros(0, np.int32)]
    for first in range(0, num_records, _CHUNK_RECORDS):
        ids = np.arange(first, min(num_records, first + _CHUNK_RECORDS), dtype=np.int32)
        records = np.zeros(len(ids), RECORD)
        _read_into(records, disk, first)
        is_used = records.view(np.uint64).reshape(len(ids), -1).any(axis=1)
        records, ids = records[is_used], ids[is_used]
        is_intact = (records["id"] == ids) & (ids > 0) & (records["checksum"] == _checksums(records, disk))
        intact.append(records[is_intact])
        damaged.append(ids[~is_intact])
    return np.concatenate(intact), np.concatenate(damaged)


def write_records(disk: Disk, records: Records) -> None:
    if len(records):
        records = records[records["id"].argsort()]
        records["checksum"] = _checksums(records, disk)
        num_pages = int(records["id"][-1]) // _PAGE_RECORDS + 1
        disk.table.resize(max(disk.table.size(), num_pages * _PAGE_RECORDS * RECORD.itemsize))
        places = np.column_stack((records["id"], np.ones(len(records), np.int64))) * RECORD.itemsize
        disk.table.write(pair_up(_span_of(records), places))


def erase_records(disk: Disk, ids: Int32Array) -> None:
    """Never lengthens the table, so it works on a full disk."""
    rows = np.unique(ids).astype(np.int64)
    rows = rows[rows * RECORD.itemsize < disk.table.size()]
    if len(rows):
        firsts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (rows % _CHUNK_RECORDS == 0))
        lengths, offsets = np.diff(firsts, append=len(rows)) * RECORD.itemsize, rows[firsts] * RECORD.itemsize
        disk.table.write(np.column_stack((np.full(len(firsts), _ZEROS.ctypes.data), lengths, offsets)))


def _read_into(records: Records, disk: Disk, first: int) -> None:
    try:
        disk.table.read(np.array([[records.ctypes.data, records.nbytes, first * RECORD.itemsize]]))
    except OSError:
        # A bad sector costs the records of its page.
        records["id"] = -1
        for start in range(0, len(records) if len(records) > _PAGE_RECORDS else 0, _PAGE_RECORDS):
            _read_into(records[start : start + _PAGE_RECORDS], disk, first + start)


def _span_of(records: Records) -> Int64Array:
    return np.array([[records.ctypes.data, records.nbytes]])


def _checksums(records: Records, disk: Disk) -> NDArray[np.uint64]:
    """Each record is hashed like a part, with the pool's id for its instance and a zero for its checksum."""
    records = records.copy()
    records["checksum"] = 0
    rows = np.zeros(len(records), ROW)
    rows["num_bytes"] = RECORD.itemsize
    return hash_parts(rows, int(disk.pool_id, 16) >> 1, _span_of(records))
