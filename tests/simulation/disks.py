"""Real files for the disk tier, which take fake time to flush and can lose what was not flushed."""

import contextlib
import os
from pathlib import Path

from kvcluster._manager.consensus.changes import at_once, decode_saved
from kvcluster._pool.disk.files import LocalFile
from kvcluster._pool.disk.folder import DiskFolder


class Disks:
    def __init__(self, scheduler):
        self.slow_chance = 0.0
        self._scheduler = scheduler
        self._flushed = {}

    def patch(self, patch):
        patch.setattr(LocalFile, "sync", lambda file: self._flush(file))

    def _flush(self, file):
        random = self._scheduler.random.random
        self._scheduler.current.sleep(random() * (1.5 if random() < self.slow_chance else 0.005))
        path = Path(os.readlink(f"/proc/self/fd/{file._descriptor}"))
        self._flushed[path] = path.read_bytes()

    def cut_power(self, root):
        for path in sorted([*root.glob("*/table"), *root.glob("*/data")]):
            if self._scheduler.random.random() < 0.7:
                path.write_bytes(self._flushed.get(path, b""))


def saved_state(root):
    """The cluster's state as the pool of this `disk_path` last saved it, if it has."""
    for path in root.glob("*"):
        with contextlib.closing(DiskFolder(path, "", os.open(path, os.O_RDONLY))) as folder:
            if data := folder.load_state():
                return at_once(decode_saved(data))
    return None
