"""Deleting a storage's empty files, each after its delay and only once the manifest says that it is empty."""

import heapq
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvcluster._core.limits import MAX_WRITE_TIMEOUT_S
from kvcluster._core.records import FREE
from kvcluster._core.types import BoolArray, Records
from kvcluster._tair.storage.folders import delete_files
from kvcluster._tair.storage.job_queue import JobQueue
from kvcluster._tair.storage.log import Batch, Log
from kvcluster._tair.storage.records import ABANDONED, Folders

# The waits before further attempts: on a file that would not go, or that a late writer may yet create.
_RETRY_AFTER_S = (2.0, 60.0, MAX_WRITE_TIMEOUT_S)
_MAX_RETRYING = 1 << 16
_FILES_PER_JOB = 4096
_DELETIONS_PER_JOB = 256
_log = logging.getLogger(__name__)


@dataclass(order=True)
class _Deletion:
    due_s: float
    number: int
    # One for each file.
    parts: Records = field(compare=False)
    recorded_by: Batch = field(compare=False)
    on_done: Callable[[], None] | None = field(compare=False)
    num_attempts: int = field(default=0, compare=False)


class Deletions:
    def __init__(self, queue: JobQueue, log: Log, root: str, folders: Folders, now_s: Callable[[], float]) -> None:
        self.num_files = 0
        self._queue, self._log, self._root, self._folders, self._now_s = queue, log, root, folders, now_s
        self._waiting: list[_Deletion] = []
        self._running: list[_Deletion] = []
        self._numbers = itertools.count()

    def add(self, parts: Records, recorded_by: Batch, due_s: float, on_done: Callable[[], None]) -> None:
        """`on_done` follows the first attempt, even if there is no file."""
        self.num_files += len(parts)
        starts = range(0, max(1, len(parts)), _FILES_PER_JOB)
        for start in starts:
            some, callback = parts[start : start + _FILES_PER_JOB], on_done if start == starts[-1] else None
            heapq.heappush(self._waiting, _Deletion(due_s, next(self._numbers), some, recorded_by, callback))

    def pending(self) -> list[_Deletion]:
        """Their `parts` shrink as files are deleted."""
        return [*self._running, *self._waiting]

    def start_due(self) -> None:
        if self._running:
            return
        waiting, now_s, num_files = self._waiting, self._now_s(), 0
        while waiting and waiting[0].due_s <= now_s and waiting[0].recorded_by.is_durable:
            self._running.append(heapq.heappop(waiting))
            num_files += len(self._running[-1].parts)
            if num_files >= _FILES_PER_JOB or len(self._running) >= _DELETIONS_PER_JOB:
                break
        if self._running:
            self._queue.submit(partial(self._delete, [deletion.parts for deletion in self._running]), self._on_deleted)

    def _delete(self, pieces: list[Records]) -> list[BoolArray]:
        return [delete_files(self._root, parts, self._folders, self._queue.step) for parts in pieces]

    def _on_deleted(self, failures: list[BoolArray]) -> None:
        running, self._running = self._running, []
        for deletion, has_failed in zip(running, failures, strict=True):
            if deletion.on_done is not None:
                deletion.on_done()
            if len(deletion.parts):
                self._retry_or_forget(deletion, has_failed)
        self.start_due()

    def _retry_or_forget(self, deletion: _Deletion, has_failed: BoolArray) -> None:
        is_retried = has_failed | (deletion.parts["entry"]["state"] == ABANDONED)
        if deletion.num_attempts == len(_RETRY_AFTER_S) or len(self._waiting) >= _MAX_RETRYING:
            is_retried[:] = False
            if has_failed.any():
                _log.warning("gave up deleting %d files under %s", np.count_nonzero(has_failed), self._root)
        gone, deletion.parts = deletion.parts.compress(~is_retried), deletion.parts.compress(is_retried)
        if len(gone):
            gone["entry"]["state"] = FREE
            self._log.add(gone)
            self.num_files -= len(gone)
        if len(deletion.parts):
            deletion.due_s, deletion.on_done = self._now_s() + _RETRY_AFTER_S[deletion.num_attempts], None
            deletion.num_attempts += 1
            heapq.heappush(self._waiting, deletion)
