"""The file systems that this process sees."""

import os
import re
from pathlib import Path
from typing import NamedTuple

OWN_PROCESS = Path("/proc/self")
MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")
_ESCAPE = re.compile(r"\\([0-7]{3})")


class MountPoint(NamedTuple):
    path: Path
    # The folder of the file system that shows at `path`.
    root: Path
    kind: str
    options: list[str]


def mount_points(process: Path = OWN_PROCESS) -> list[MountPoint]:
    """In the order in which they were mounted."""
    mounts = []
    for line in os.fsdecode((process / "mountinfo").read_bytes()).removesuffix("\n").split("\n"):
        place, _, source = (half.split(" ") for half in line.partition(" - "))
        root, path = (Path(_ESCAPE.sub(lambda escape: chr(int(escape[1], 8)), field)) for field in place[3:5])
        mounts.append(MountPoint(path, root, source[0], source[-1].split(",")))
    return mounts


def file_system_of(path: Path) -> str:
    """The kind of file system, such as `ext4`, that holds the path, or would hold it."""
    real_path = Path(os.path.realpath(path))
    above = [mount for mount in reversed(mount_points()) if real_path.is_relative_to(mount.path)]
    # A chroot may have no mount point above it.
    return max(above, key=lambda mount: len(mount.path.parts)).kind if above else ""
