"""How much more memory this process's control groups allow. Beyond that the kernel kills, and returns no error."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvcluster._pool.memory.mounts import OWN_PROCESS, mount_points

# The files with a cgroup's limit and usage, and the lines of memory.stat that count cached files.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
_V2 = "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")


class MemoryRoom(NamedTuple):
    free_bytes: int
    limit_bytes: int
    cgroup: Path


def memory_room(process: Path = OWN_PROCESS) -> MemoryRoom | None:
    """The tightest limit of the process's cgroup and of those above it, or None if none shows."""
    rooms = []
    for kind, cgroup in _memory_cgroups(process):
        # Some levels, such as the root, have no memory controller.
        with contextlib.suppress(OSError, ValueError):
            rooms.append(_room_in(cgroup, is_v2=kind == "cgroup2"))
    return min(rooms, default=None)


def _memory_cgroups(process: Path) -> Iterator[tuple[str, Path]]:
    try:
        memberships = [line.split(":", 2) for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines()]
    except FileNotFoundError:
        return
    in_v1 = [path for _, controllers, path in memberships if "memory" in controllers.split(",")]
    in_v2 = [path for _, controllers, path in memberships if not controllers]
    for mount in mount_points(process):
        is_v1 = mount.kind == "cgroup" and "memory" in mount.options
        for path in map(Path, in_v1 if is_v1 else in_v2 if mount.kind == "cgroup2" else []):
            # A container has only its own part of the tree mounted.
            if path.is_relative_to(mount.root) and ".." not in (inner := path.relative_to(mount.root)).parts:
                yield from ((mount.kind, mount.path / level) for level in (inner, *inner.parents))


def _room_in(cgroup: Path, is_v2: bool) -> MemoryRoom:
    """Raises `ValueError` for the limit `max`."""
    limit_file, usage_file, cached_names = _V2 if is_v2 else _V1
    limit_bytes, stat = int((cgroup / limit_file).read_text()), _stat(cgroup)
    # Only v1 has this, which also covers the levels that a container cannot see.
    limit_bytes = min(limit_bytes, stat.get("hierarchical_memory_limit", limit_bytes))
    # The kernel drops cached files before it kills. Shared memory is not among these.
    used_bytes = int((cgroup / usage_file).read_text()) - sum(stat.get(name, 0) for name in cached_names)
    return MemoryRoom(max(0, limit_bytes - max(0, used_bytes)), limit_bytes, cgroup)


def _stat(cgroup: Path) -> dict[str, int]:
    """Sandboxes such as gVisor have limits, but no such file."""
    try:
        return {name: int(value) for name, value in map(str.split, (cgroup / "memory.stat").read_text().splitlines())}
    except FileNotFoundError:
        return {}
