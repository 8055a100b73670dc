"""An arena: one file in shared memory with a pool's blocks and its directory. docs/formats.md has the layout.

The file outlives the pool's process. Its first byte is locked by the pool that owns it, and each client's mapping
locks the byte that is its id. The kernel releases these locks, so they tell who is still alive.
"""

import fcntl
import mmap
import os
import secrets
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kvcluster._arena.extents import EXTENT
from kvcluster._arena.supervisors import Supervisor
from kvcluster._core.kernels import madvise
from kvcluster._core.records import ENTRY
from kvcluster._core.settings.sizes import granule_bytes

FORMAT_VERSION = 1
_MAGIC = b"kvcarena"
PAGE_BYTES = 1 << 16
_HEADER = np.dtype(
    [
        ("magic", "S8"),
        ("version", "<i8"),
        ("memory_bytes", "<i8"),
        ("max_slots", "<i8"),
        # How many slots and extent rows have memory behind them. Touching the rest could raise SIGBUS.
        ("num_slots", "<i8"),
        ("num_extent_rows", "<i8"),
        ("epoch", "<i8"),
        ("token", "S32"),
        ("pool_id", "S32"),
        ("run_id", "S64"),
        ("node_id", "S64"),
        # No server sends it, so a writer that shows it has the file open.
        ("mapping_key", "S32"),
        ("supervisor", "<i8", len(Supervisor._fields)),
    ]
)
_OWNER_LOCK = 0
_FLOCK = struct.Struct("hhqqi")
_MAX_GROWTH_ROWS = 1 << 15
_PREFAULT_STEP_BYTES = 4 << 20
# Builds of Python against old headers, such as conda-forge's, have no name for these.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23


def _page_aligned(num_bytes: int) -> int:
    return -(-num_bytes // PAGE_BYTES) * PAGE_BYTES


class Arena:
    """A mapped arena. The memory stays mapped, and the locks held, while this object or one of its arrays lives."""

    def __init__(self, descriptor: int, path: Path) -> None:
        """Takes over the descriptor, which must be of a file with a valid header."""
        self.path = path
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        header = read_header(descriptor)
        assert header is not None
        self.pool_id: str = header["pool_id"].decode()
        self.token = bytes(header["token"])
        self.mapping_key = bytes(header["mapping_key"])
        self.memory_bytes = int(header["memory_bytes"])
        self.max_slots = int(header["max_slots"])
        self.granule_bytes = granule_bytes(self.memory_bytes)
        self.num_granules = self.memory_bytes // self.granule_bytes
        self._entries_at, self._extents_at, file_bytes = _layout(self.memory_bytes, self.max_slots)
        memory = mmap.mmap(descriptor, file_bytes)
        self.header = np.frombuffer(memory, _HEADER, 1)
        self.data = np.frombuffer(memory, np.uint8, self.memory_bytes, PAGE_BYTES)
        self.data_address = self.data.ctypes.data
        self._all_entries = np.frombuffer(memory, ENTRY, self.max_slots, self._entries_at)
        self.all_extents = np.frombuffer(memory, EXTENT, self.num_granules + 1, self._extents_at)
        self._num_slots, self._num_extent_rows = self.header["num_slots"], self.header["num_extent_rows"]
        self.refresh()

    def __del__(self) -> None:
        self._file.close()

    def refresh(self) -> None:
        """Make `entries` and `extents` cover all the rows that can be touched."""
        self.entries = self._all_entries[: self._num_slots[0]]
        self.extents = self.all_extents[: self._num_extent_rows[0]]

    def grow(self, min_slots: int = 0, min_extent_rows: int = 0) -> bool:
        """Put memory behind more of the directory. False if there is none."""
        tables = (
            (self._num_slots, min_slots, self._all_entries, self._entries_at),
            (self._num_extent_rows, min_extent_rows, self.all_extents, self._extents_at),
        )
        try:
            for count, min_rows, table, table_at in tables:
                num_rows = int(count[0])
                if min_rows > len(table):
                    return False
                if min_rows > num_rows:
                    new_rows = min(len(table), max(min_rows, num_rows + min(num_rows, _MAX_GROWTH_ROWS)))
                    start = table_at + num_rows * table.itemsize
                    os.posix_fallocate(self._file.fileno(), start, (new_rows - num_rows) * table.itemsize)
                    count[0] = new_rows
        except OSError:
            return False
        finally:
            self.refresh()
        return True

    def prefault(self, is_wanted: Callable[[], bool] = lambda: True, *, is_new: bool = False) -> None:
        """Map every page now. A page that is first touched by a copy makes that copy six times slower.

        Pages that have been written once can be mapped as for reading, which is three times faster and allows writes.
        """
        advice = _MADV_POPULATE_WRITE if is_new else _MADV_POPULATE_READ
        for start in range(0, self.memory_bytes, _PREFAULT_STEP_BYTES):
            num_bytes = min(_PREFAULT_STEP_BYTES, self.memory_bytes - start)
            if not is_wanted():
                return
            if madvise(self.data_address + start, num_bytes, advice):
                self.data[start : start + num_bytes : mmap.PAGESIZE].max()  # Before Linux 5.14.

    def claim_mapping_id(self) -> int:
        while True:
            mapping_id = 1 + secrets.randbelow((1 << 31) - 1)
            if _try_lock(self._file.fileno(), mapping_id):
                return mapping_id

    def is_mapped_by(self, mapping_id: int) -> bool:
        return _is_locked(self._file.fileno(), mapping_id)

    def disown(self) -> None:
        """Leave the arena for another pool to adopt, as the end of the process would."""
        disown(self._file.fileno())

    def delete(self) -> None:
        """The memory comes back when the last mapping has gone."""
        self.path.unlink(missing_ok=True)


def map_arena(path: str, token: bytes) -> Arena | None:
    """Map a pool's arena as a client, or return None if this process cannot really reach it."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    header = read_header(descriptor)
    if header is None or header["token"] != token:
        os.close(descriptor)
        return None
    try:
        return Arena(descriptor, Path(path))
    except (OSError, ValueError):
        return None


def write_empty_arena(descriptor: int, memory_bytes: int, max_slots: int, **names: str) -> None:
    """Make an empty file an arena, with memory behind all but its directory. `names` are fields of the header."""
    header = np.zeros(1, _HEADER)
    header["magic"], header["version"] = _MAGIC, FORMAT_VERSION
    header["memory_bytes"], header["max_slots"] = memory_bytes, max_slots
    header["token"], header["mapping_key"] = secrets.token_hex(16), secrets.token_hex(16)
    for field, name in names.items():
        header[field] = name
    os.ftruncate(descriptor, _layout(memory_bytes, max_slots)[2])
    os.posix_fallocate(descriptor, 0, PAGE_BYTES + memory_bytes)
    os.pwrite(descriptor, header.tobytes(), 0)


def read_header(descriptor: int) -> np.void | None:
    try:
        data = os.pread(descriptor, _HEADER.itemsize, 0)
    except OSError:
        return None
    if len(data) < _HEADER.itemsize:
        return None
    header: np.void = np.frombuffer(data, _HEADER)[0]
    if header["magic"] != _MAGIC or header["version"] != FORMAT_VERSION or header["memory_bytes"] <= 0:
        return None
    file_bytes = _layout(int(header["memory_bytes"]), int(header["max_slots"]))[2]
    return header if header["max_slots"] > 0 and os.fstat(descriptor).st_size == file_bytes else None


def is_of_a_later_format(descriptor: int) -> bool:
    start = os.pread(descriptor, len(_MAGIC) + 8, 0)
    return start.startswith(_MAGIC) and int.from_bytes(start[len(_MAGIC) :], "little") > FORMAT_VERSION


def supervisor_of(descriptor: int) -> Supervisor:
    header = read_header(descriptor)
    return Supervisor() if header is None else Supervisor(*header["supervisor"].tolist())


def is_owned(descriptor: int) -> bool:
    return _is_locked(descriptor, _OWNER_LOCK)


def try_to_own(descriptor: int) -> bool:
    return _try_lock(descriptor, _OWNER_LOCK)


def disown(descriptor: int) -> None:
    fcntl.fcntl(descriptor, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, _OWNER_LOCK, 1, 0))


def _layout(memory_bytes: int, max_slots: int) -> tuple[int, int, int]:
    entries_at = PAGE_BYTES + _page_aligned(memory_bytes)
    extents_at = entries_at + _page_aligned(max_slots * ENTRY.itemsize)
    max_extent_rows = memory_bytes // granule_bytes(memory_bytes) + 1
    return entries_at, extents_at, extents_at + _page_aligned(max_extent_rows * EXTENT.itemsize)


def _try_lock(descriptor: int, byte: int) -> bool:
    try:
        fcntl.fcntl(descriptor, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def _is_locked(descriptor: int, byte: int) -> bool:
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
    return bool(_FLOCK.unpack(fcntl.fcntl(descriptor, _F_OFD_GETLK, query))[0] != fcntl.F_UNLCK)
