"""An arena: one file in shared memory with a pool's blocks and its directory. docs/formats.md has the layout.

The file outlives the pool's process. Its first byte is locked by the pool that owns it, and each client's mapping
locks the byte that is its id. The kernel releases these locks, so they tell who is still alive.
"""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import secrets
import struct
from collections.abc import Callable, Generator
from pathlib import Path

import numpy as np

from kvcluster._contract.config import Config
from kvcluster._contract.errors import KVClusterError
from kvcluster._contract.records import ENTRY
from kvcluster._contract.run import Run
from kvcluster._contract.sizes import format_size, granule_bytes
from kvcluster._storage.extents import EXTENT
from kvcluster._storage.supervisors import Supervisor

FORMAT_VERSION = 1
_MAGIC = b"kvcarena"
_PAGE_BYTES = 1 << 16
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
_FILE_NAME = re.compile(r"kvcluster-(.+)-[0-9a-f]{16}\.arena")
_OWNER_LOCK = 0
_FLOCK = struct.Struct("hhqqi")
_BYTES_PER_RESERVED_SLOT = 16 << 10
_MAX_GROWTH_ROWS = 1 << 15
_PREFAULT_STEP_BYTES = 4 << 20
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _page_aligned(num_bytes: int) -> int:
    return -(-num_bytes // _PAGE_BYTES) * _PAGE_BYTES


class Arena:
    """A mapped arena. The memory stays mapped, and the locks held, while this object or one of its arrays lives."""

    def __init__(self, descriptor: int, path: Path) -> None:
        """Takes over the descriptor, which must be of a file with a valid header."""
        self.path = path
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        header = _read_header(descriptor)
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
        self.data = np.frombuffer(memory, np.uint8, self.memory_bytes, _PAGE_BYTES)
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
            if _madvise(self.data_address + start, num_bytes, advice):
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
        _unlock(self._file.fileno(), _OWNER_LOCK)

    def delete(self) -> None:
        """The memory comes back when the last mapping has gone."""
        self.path.unlink(missing_ok=True)


# Fills a new arena from an old one, and returns whether there was room.
CarryOver = Callable[[Arena, Arena], bool]


def own_arena(
    run: Run, node_id: str, memory_bytes: int, pool_id: str | None = None, carry_over: CarryOver = lambda *_: True
) -> Arena:
    """Adopt an arena that a dead pool of this run has left, or else make one. With `pool_id`, only that pool's.

    If this pool's own arena has another size, a new one takes its place once `carry_over` has filled that.
    """
    config = run.config
    with contextlib.closing(_unlocked_arenas(config, prefer_node_id=node_id)) as candidates:
        for descriptor, path, header in candidates:
            if header is None or header["run_id"].decode() != run.run_id:
                path.unlink(missing_ok=True)
                continue
            is_own = header["node_id"].decode() == node_id or header["pool_id"].decode() == pool_id
            if pool_id not in (None, header["pool_id"].decode()):
                if is_own:
                    path.unlink(missing_ok=True)
            elif _suits(header, config, memory_bytes):
                arena = Arena(os.dup(descriptor), path)
                arena.header["node_id"] = node_id.encode()
                return arena
            elif is_own:
                old = Arena(os.dup(descriptor), path)
                return _create(run, node_id, memory_bytes, old.pool_id, old, carry_over)
    return _create(run, node_id, memory_bytes, pool_id or secrets.token_hex(8))


def map_arena(path: str, token: bytes) -> Arena | None:
    """Map a pool's arena as a client, or return None if this process cannot really reach it."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    header = _read_header(descriptor)
    if header is None or header["token"] != token:
        os.close(descriptor)
        return None
    try:
        return Arena(descriptor, Path(path))
    except (OSError, ValueError):
        return None


def delete_unlocked_arenas(config: Config) -> None:
    """Delete the arenas of this cluster's name that no live pool owns."""
    for _, path, _ in _unlocked_arenas(config):
        path.unlink(missing_ok=True)


def check_room(config: Config, memory_bytes: int, pool_id: str | None) -> None:
    """Raise unless `own_arena` could keep this pool's arena, or make a new one beside it."""
    folder = Path(config.shm_path)
    with contextlib.suppress(OSError), (folder / _file_name(config, pool_id or "")).open("rb") as file:
        if (header := _read_header(file.fileno())) is not None and _suits(header, config, memory_bytes):
            return
    try:
        if _free_bytes(folder) < _needed_bytes(config, memory_bytes):
            raise _no_room(config, memory_bytes, is_resizing=pool_id is not None)
    except OSError as error:
        raise KVClusterError(f"cannot make an arena in {folder}: {error.strerror}") from None


def cluster_of(path: Path) -> str | None:
    """The cluster's name, if this is an arena's path."""
    return match[1] if (match := _FILE_NAME.fullmatch(path.name)) else None


def is_owned(descriptor: int) -> bool:
    return _is_locked(descriptor, _OWNER_LOCK)


def try_to_own(descriptor: int) -> bool:
    return _try_lock(descriptor, _OWNER_LOCK)


def is_of_another_format(descriptor: int) -> bool:
    start = os.pread(descriptor, len(_MAGIC) + 8, 0)
    return start.startswith(_MAGIC) and int.from_bytes(start[len(_MAGIC) :], "little") > FORMAT_VERSION


def supervisor_of(descriptor: int) -> Supervisor:
    header = _read_header(descriptor)
    return Supervisor() if header is None else Supervisor(*header["supervisor"].tolist())


def _file_name(config: Config, pool_id: str) -> str:
    return f"kvcluster-{config.name}-{pool_id}.arena"


def _max_slots(config: Config, memory_bytes: int) -> int:
    return min(config.max_blocks, (memory_bytes + config.disk_bytes) // granule_bytes(memory_bytes))


def _num_first_rows(config: Config, memory_bytes: int) -> int:
    num_granules = memory_bytes // granule_bytes(memory_bytes)
    return min(_max_slots(config, memory_bytes), num_granules, memory_bytes // _BYTES_PER_RESERVED_SLOT + 64)


def _needed_bytes(config: Config, memory_bytes: int) -> int:
    return _PAGE_BYTES + memory_bytes + _num_first_rows(config, memory_bytes) * (ENTRY.itemsize + EXTENT.itemsize)


def _suits(header: np.void, config: Config, memory_bytes: int) -> bool:
    return bool(header["memory_bytes"] == memory_bytes and header["max_slots"] >= _max_slots(config, memory_bytes))


def _layout(memory_bytes: int, max_slots: int) -> tuple[int, int, int]:
    entries_at = _PAGE_BYTES + _page_aligned(memory_bytes)
    extents_at = entries_at + _page_aligned(max_slots * ENTRY.itemsize)
    max_extent_rows = memory_bytes // granule_bytes(memory_bytes) + 1
    return entries_at, extents_at, extents_at + _page_aligned(max_extent_rows * EXTENT.itemsize)


def _create(
    run: Run,
    node_id: str,
    memory_bytes: int,
    pool_id: str,
    old: Arena | None = None,
    carry_over: CarryOver = lambda *_: True,
) -> Arena:
    config = run.config
    folder = Path(config.shm_path)
    max_slots = max(_max_slots(config, memory_bytes), 0 if old is None else len(old.entries))
    num_rows, needed_bytes = _num_first_rows(config, memory_bytes), _needed_bytes(config, memory_bytes)
    header = np.zeros(1, _HEADER)
    header["magic"], header["version"] = _MAGIC, FORMAT_VERSION
    header["memory_bytes"], header["max_slots"] = memory_bytes, max_slots
    header["token"], header["mapping_key"] = secrets.token_hex(16), secrets.token_hex(16)
    header["pool_id"], header["run_id"], header["node_id"] = pool_id, run.run_id, node_id
    try:
        # The file has no name until it is whole and locked, so a failure leaves nothing and nobody adopts it early.
        with open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600), "r+b", buffering=0) as file:
            if _free_bytes(folder) < needed_bytes:
                delete_unlocked_arenas(config)
            if _free_bytes(folder) < needed_bytes:
                raise OSError(errno.ENOSPC, "")
            _try_lock(file.fileno(), _OWNER_LOCK)
            file.truncate(_layout(memory_bytes, max_slots)[2])
            os.posix_fallocate(file.fileno(), 0, _PAGE_BYTES + memory_bytes)
            file.write(header.tobytes())
            arena = Arena(os.dup(file.fileno()), folder / _file_name(config, pool_id))
            if not arena.grow(num_rows, num_rows + 1) or (old is not None and not carry_over(old, arena)):
                raise OSError(errno.ENOSPC, "")
            if old is not None:
                old.delete()
            # Giving a directory descriptor makes Python call linkat, which follows the link in /proc.
            os.link(f"/proc/self/fd/{file.fileno()}", arena.path.absolute(), src_dir_fd=file.fileno())
            return arena
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise KVClusterError(f"cannot make an arena in {folder}: {error.strerror}") from None
    raise _no_room(config, memory_bytes, is_resizing=old is not None)


def _no_room(config: Config, memory_bytes: int, is_resizing: bool) -> KVClusterError:
    folder = Path(config.shm_path)
    needed = format_size(_needed_bytes(config, memory_bytes)) + " beside its present arena" * is_resizing
    return KVClusterError(
        f"{folder} has {format_size(_free_bytes(folder))} free, and the pool needs {needed}: "
        "lower memory_bytes, or enlarge it (Docker: --shm-size; Kubernetes: an emptyDir with medium: Memory)"
    )


def _free_bytes(folder: Path) -> int:
    usage = os.statvfs(folder)
    return usage.f_bavail * usage.f_frsize


def _read_header(descriptor: int) -> np.void | None:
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


def _try_lock(descriptor: int, byte: int) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def _is_locked(descriptor: int, byte: int) -> bool:
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
    return bool(_FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, query))[0] != fcntl.F_UNLCK)


def _unlock(descriptor: int, byte: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, byte, 1, 0))


def _unlocked_arenas(
    config: Config, prefer_node_id: str = ""
) -> Generator[tuple[int, Path, np.void | None], None, None]:
    """This user's arenas of this cluster's name that have no owner. Each is locked while it is the current one."""
    with contextlib.ExitStack() as descriptors:
        found = []
        for path in sorted(Path(config.shm_path).glob("kvcluster-*.arena")):
            if cluster_of(path) == config.name:
                with contextlib.suppress(OSError):
                    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
                    descriptors.callback(os.close, descriptor)
                    if os.fstat(descriptor).st_uid == os.geteuid():
                        found.append((descriptor, path, _read_header(descriptor)))
        found.sort(key=lambda arena: arena[2] is None or arena[2]["node_id"] != prefer_node_id.encode())
        for descriptor, path, header in found:
            if _try_lock(descriptor, _OWNER_LOCK) and os.fstat(descriptor).st_nlink:
                yield descriptor, path, header
                _unlock(descriptor, _OWNER_LOCK)
