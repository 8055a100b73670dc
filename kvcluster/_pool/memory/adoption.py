"""How a pool gets its arena: it adopts one, changes the size of one, or makes one."""

import contextlib
import errno
import os
import secrets
from pathlib import Path

import numpy as np

from kvcluster._arena.arena import PAGE_BYTES, Arena, read_header, supervisor_of, try_to_own, write_empty_arena
from kvcluster._arena.extents import EXTENT
from kvcluster._core.errors import KVClusterError
from kvcluster._core.records import ENTRY
from kvcluster._core.run import Run
from kvcluster._core.settings.config import Config
from kvcluster._core.settings.sizes import format_size, granule_bytes
from kvcluster._pool.memory.cgroups import memory_room
from kvcluster._pool.memory.mounts import MEMORY_FILE_SYSTEMS, file_system_of
from kvcluster._pool.memory.orphans import delete_unlocked_arenas, file_name, unlocked_arenas
from kvcluster._pool.memory.resize import carry_over

_BYTES_PER_RESERVED_SLOT = 16 << 10
# Builds of Python against old headers, such as conda-forge's, have no name for this.
_O_TMPFILE = 0o20000000 | os.O_DIRECTORY


def own_arena(run: Run, node_id: str, memory_bytes: int, pool_id: str | None = None) -> Arena:
    """Adopt an arena that a dead pool of this run has left, or else make one. With `pool_id`, only that pool's.

    If this pool's own arena has another size, a new one takes its place once `carry_over` has filled that.
    """
    config = run.config
    with contextlib.closing(unlocked_arenas(config, prefer_node_id=node_id)) as candidates:
        for descriptor, path, header in candidates:
            if header is None or header["run_id"].decode() != run.run_id:
                # Another Ray on this machine may have a cluster of the same name, whose pool is restarting.
                if header is None or header["node_id"].decode() == node_id or not supervisor_of(descriptor).is_running:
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
                return _create(run, node_id, memory_bytes, old.pool_id, old)
    return _create(run, node_id, memory_bytes, pool_id or secrets.token_hex(8))


def check_room(config: Config, memory_bytes: int, pool_id: str | None) -> None:
    """Raise unless `own_arena` could keep this pool's arena, or make a new one beside it."""
    folder = Path(config.shm_path)
    with contextlib.suppress(OSError), (folder / file_name(config, pool_id or "")).open("rb") as file:
        if (header := read_header(file.fileno())) is not None and _suits(header, config, memory_bytes):
            return
    try:
        if shortage := _shortage(config, memory_bytes, is_resizing=pool_id is not None):
            raise KVClusterError(shortage)
    except OSError as error:
        raise KVClusterError(f"cannot make an arena in {folder}: {error.strerror}") from None


def _create(run: Run, node_id: str, memory_bytes: int, pool_id: str, old: Arena | None = None) -> Arena:
    config = run.config
    folder = Path(config.shm_path)
    max_slots = max(_max_slots(config, memory_bytes), 0 if old is None else len(old.entries))
    num_rows = _num_first_rows(config, memory_bytes)
    try:
        # The file has no name until it is whole and locked, so a failure leaves nothing and nobody adopts it early.
        with open(os.open(folder, _O_TMPFILE | os.O_RDWR, 0o600), "r+b", buffering=0) as file:
            if _shortage(config, memory_bytes, is_resizing=old is not None):
                delete_unlocked_arenas(config)
            if shortage := _shortage(config, memory_bytes, is_resizing=old is not None):
                raise KVClusterError(shortage)
            try_to_own(file.fileno())
            write_empty_arena(
                file.fileno(), memory_bytes, max_slots, pool_id=pool_id, run_id=run.run_id, node_id=node_id
            )
            arena = Arena(os.dup(file.fileno()), folder / file_name(config, pool_id))
            has_disk = config.disk_path is not None
            if not arena.grow(num_rows, num_rows + 1) or (old is not None and not carry_over(old, arena, has_disk)):
                raise OSError(errno.ENOSPC, "")
            # A link cannot replace a file, and deleting the old arena first would lose it in a crash.
            first_path = arena.path if old is None else folder / file_name(config, secrets.token_hex(8))
            # Giving `src_dir_fd` makes Python call linkat, which follows the link in /proc.
            os.link(f"/proc/self/fd/{file.fileno()}", first_path.absolute(), src_dir_fd=file.fileno())
            if old is not None:
                os.replace(first_path, arena.path)
            return arena
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise KVClusterError(f"cannot make an arena in {folder}: {error.strerror}") from None
    raise KVClusterError(_no_room(config, memory_bytes, is_resizing=old is not None))


def _max_slots(config: Config, memory_bytes: int) -> int:
    return min(config.max_blocks, (memory_bytes + config.disk_bytes) // granule_bytes(memory_bytes))


def _num_first_rows(config: Config, memory_bytes: int) -> int:
    num_granules = memory_bytes // granule_bytes(memory_bytes)
    return min(_max_slots(config, memory_bytes), num_granules, memory_bytes // _BYTES_PER_RESERVED_SLOT + 64)


def _needed_bytes(config: Config, memory_bytes: int) -> int:
    return PAGE_BYTES + memory_bytes + _num_first_rows(config, memory_bytes) * (ENTRY.itemsize + EXTENT.itemsize)


def _suits(header: np.void, config: Config, memory_bytes: int) -> bool:
    return bool(header["memory_bytes"] == memory_bytes and header["max_slots"] >= _max_slots(config, memory_bytes))


def _shortage(config: Config, memory_bytes: int, is_resizing: bool) -> str:
    """Why there is no room for a new arena, if there is none."""
    folder, needed_bytes = Path(config.shm_path), _needed_bytes(config, memory_bytes)
    if _free_bytes(folder) < needed_bytes:
        return _no_room(config, memory_bytes, is_resizing)
    # The pages of a file on a disk are written out when memory is short.
    room = memory_room() if file_system_of(folder) in MEMORY_FILE_SYSTEMS else None
    if room is not None and room.free_bytes < needed_bytes:
        return (
            f"the cgroup {room.cgroup} has {format_size(room.free_bytes)} free of its memory limit of "
            f"{format_size(room.limit_bytes)}, and the pool needs {_describe_need(config, memory_bytes, is_resizing)} "
            f"in {folder}: lower memory_bytes, or raise the limit (Docker: --memory; Kubernetes: limits.memory)"
        )
    return ""


def _describe_need(config: Config, memory_bytes: int, is_resizing: bool) -> str:
    return format_size(_needed_bytes(config, memory_bytes)) + " beside its present arena" * is_resizing


def _no_room(config: Config, memory_bytes: int, is_resizing: bool) -> str:
    folder, needed = Path(config.shm_path), _describe_need(config, memory_bytes, is_resizing)
    return (
        f"{folder} has {format_size(_free_bytes(folder))} free, and the pool needs {needed}: "
        "lower memory_bytes, or enlarge it (Docker: --shm-size; Kubernetes: an emptyDir with medium: Memory)"
    )


def _free_bytes(folder: Path) -> int:
    usage = os.statvfs(folder)
    return usage.f_bavail * usage.f_frsize
