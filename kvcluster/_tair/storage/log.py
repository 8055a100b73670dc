"""Writing a storage's manifest: all that has gathered during one write to the disk goes into the next."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvcluster._core.records import GRANTED
from kvcluster._core.types import Records
from kvcluster._manager.tasks import Task
from kvcluster._tair.storage.folders import make_folders
from kvcluster._tair.storage.job_queue import JobQueue
from kvcluster._tair.storage.manifest import Manifest
from kvcluster._tair.storage.records import FILE_PART, Folders, owners

_MAX_SEGMENTS = 8
_SPARE_BYTES = 1 << 20
_COMPACTED_PARTS_PER_WRITE = 2048


@dataclass(eq=False)
class Batch:
    parts: list[Records] = field(default_factory=list)
    is_durable: bool = False
    # By uid: why the folders for its new files could not be made.
    problems: dict[int, str] = field(default_factory=dict)


class Log:
    def __init__(self, manifest: Manifest, queue: JobQueue, root: str, folders: Folders) -> None:
        self._manifest, self._queue, self._root, self._folders = manifest, queue, root, folders
        self._next: Batch | None = None
        self._num_unwritten = 0

    def add(self, parts: Records | None = None) -> Batch:
        """Once the batch is durable, so is all that was added before, and no other leader had the manifest."""
        if self._next is None:
            self._next = Batch()
        batch = self._next
        if parts is not None:
            batch.parts.append(parts)
        self._write_next()
        return batch

    def wait_for(self, batch: Batch) -> Task[bool]:
        yield lambda: batch.is_durable or self._queue.error
        return batch.is_durable

    def _write_next(self) -> None:
        batch = self._next
        if batch is None or self._num_unwritten:
            return

        def done(problems: dict[int, str]) -> None:
            batch.parts, batch.problems, batch.is_durable = [], problems, True
            self._num_unwritten -= 1
            self._write_next()

        self._next = None
        self._num_unwritten += 1
        self._queue.submit(partial(self._write, batch.parts), done)

    def _write(self, pieces: list[Records]) -> dict[int, str]:
        parts = np.frombuffer(b"".join([piece.tobytes() for piece in pieces]), FILE_PART)
        self._manifest.append(parts, self._folders)
        granted = set(owners(parts[parts["entry"]["state"] == GRANTED]))
        return make_folders(self._root, {owner: self._folders[owner] for owner in granted}, self._queue.step)

    def is_wasteful(self, num_live_parts: int) -> bool:
        segments = self._manifest.segments
        max_bytes = 4 * num_live_parts * FILE_PART.itemsize + _SPARE_BYTES
        return len(segments) > _MAX_SEGMENTS or sum(length for _, length in segments) > max_bytes

    def compact(self, live_parts: Callable[[], Iterator[Records]]) -> Task[None]:
        """Write all live parts again, amid the other changes, and then drop the earlier segments."""
        yield from self._queue.run(partial(self._manifest.begin_segment, keep_all=True))
        num_added = 0
        for parts in live_parts():
            batch, num_added = self.add(parts), num_added + len(parts)
            if num_added < _COMPACTED_PARTS_PER_WRITE:
                yield None
            elif (yield from self.wait_for(batch)):
                num_added = 0
            else:
                break
        yield from self.wait_for(self.add())
        yield from self._queue.run(partial(self._manifest.begin_segment, keep_all=False))
