"""How much more memory this process's control groups allow. Beyond that the kernel kills, and returns no error."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvcluster._pool.memory.mounts import OWN_PROCESS, mount_points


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
            rooms.append(_room_in_v2(cgroup) if kind == "cgroup2" else _room_in_v1(cgroup))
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


def _room_in_v2(cgroup: Path) -> MemoryRoom:
    """Raises `ValueError` for the limit `max`."""
    limit_bytes, stat = _number(cgroup / "memory.max"), _stat(cgroup)
    # The kernel drops cached files before it kills. Shared memory is not among these.
    cached_bytes = sum(stat.get(name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
    return _room(cgroup, limit_bytes, _number(cgroup / "memory.current") - cached_bytes)


def _room_in_v1(cgroup: Path) -> MemoryRoom:
    limit_bytes, stat = _number(cgroup / "memory.limit_in_bytes"), _stat(cgroup)
    # This also covers the levels that a container cannot see.
    limit_bytes = min(limit_bytes, stat.get("hierarchical_memory_limit", limit_bytes))
    cached_bytes = sum(stat.get(name, 0) for name in ("total_active_file", "total_inactive_file"))
    return _room(cgroup, limit_bytes, _number(cgroup / "memory.usage_in_bytes") - cached_bytes)


def _room(cgroup: Path, limit_bytes: int, used_bytes: int) -> MemoryRoom:
    return MemoryRoom(max(0, limit_bytes - max(0, used_bytes)), limit_bytes, cgroup)


def _number(path: Path) -> int:
    return int(path.read_text())


def _stat(cgroup: Path) -> dict[str, int]:
    """Sandboxes such as gVisor have limits, but no such file."""
    try:
        return {name: int(value) for name, value in map(str.split, (cgroup / "memory.stat").read_text().splitlines())}
    except FileNotFoundError:
        return {}
