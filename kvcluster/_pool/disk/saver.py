"""All writing to a pool's disk: one job at a time, so that the files change in the order of the directory."""

import contextlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvcluster._core.records import FREE, ROW, STORED
from kvcluster._core.settings.sizes import format_size
from kvcluster._core.types import Int32Array, Int64Array, Records
from kvcluster._net.interfaces import Reactor
from kvcluster._pool.disk.directory import TieredDirectory, count_within, headroom_bytes
from kvcluster._pool.disk.files import Disk, pair_up
from kvcluster._pool.disk.residents import ANY, COLDEST, ONLY_HOT, SAVED, SAVING, UNSAVED
from kvcluster._pool.disk.state_copy import SavedCopy, StateWrite
from kvcluster._pool.disk.table import erase_records, write_records
from kvcluster._pool.memory.prefixes import best_first
from kvcluster._pool.tier import STUCK_S

_MAX_BATCH_BYTES = 32 << 20
# Work that nobody waits for is gathered for this long, since each job flushes the disk twice.
_GATHER_S = 0.25
_RETRY_S = 1.0
_NO_ROWS = np.zeros(0, ROW)
_log = logging.getLogger(__name__)


@dataclass
class _SaveJob:
    """`run` blocks, and shares only the parts' memory with the event loop. A part that is freed meanwhile is written
    as garbage, which the next job erases."""

    disk: Disk
    erased_ids: Int32Array
    state: StateWrite | None
    waiters: list[Callable[[], None]]
    # The size for the data file, if it is to grow.
    wanted_file_bytes: int
    slots: Int32Array
    spans: Int64Array
    places: Int64Array
    records: Records
    newly_stored: Records
    is_synced: bool = False
    file_bytes: int = 0

    def run(self) -> None:
        disk = self.disk
        erase_records(disk, self.erased_ids)
        # Space is used again only once its old records are flushed, or a power cut would list parts that are not there.
        if self.waiters or self.state or len(self.erased_ids) or not len(self.records):
            disk.table.sync()
            if self.state:
                self.state.run(disk)
            self.is_synced = True
        if self.wanted_file_bytes:
            # A file that cannot grow can still be written.
            with contextlib.suppress(OSError):
                disk.data.resize(min(self.wanted_file_bytes, disk.data.size() + disk.data.room_bytes()))
            self.file_bytes = min(self.wanted_file_bytes, disk.data.size())
        if len(self.slots):
            disk.data.write(pair_up(self.spans, self.places))
            disk.data.sync()
        if len(self.records):
            write_records(disk, self.records)
            disk.table.sync()
            self.is_synced = True


class Saver:
    """Copies every part to disk while that has room, and then the coldest. Calls `on_progress` after each job."""

    def __init__(self, directory: TieredDirectory, reactor: Reactor, on_progress: Callable[[], None]) -> None:
        self.is_full = False
        self._directory, self._space, self._residents = directory, directory.disk_space, directory.residents
        self._reactor, self._on_progress = reactor, on_progress
        memory_bytes = directory.arena.memory_bytes
        self._batch_bytes = min(_MAX_BATCH_BYTES, memory_bytes // 4)
        self._headroom_bytes = headroom_bytes(memory_bytes, self._space.max_bytes)
        self._job: _SaveJob | None = None
        self._started_at_s = self._retry_at_s = self._grow_at_s = -math.inf
        self._error = ""
        self.state = SavedCopy(directory.state_at_start)
        self._displaced_bytes = 0
        self._waiters: list[Callable[[], None]] = []
        self._last_job_had_parts = False

    @property
    def is_idle(self) -> bool:
        return self._job is None

    @property
    def failure(self) -> str:
        """Why the disk takes no writes, if it does not."""
        is_stuck = self._job is not None and self._reactor.now_s() - self._started_at_s > STUCK_S
        return self._error or (f"a write has taken more than {STUCK_S:g} s" if is_stuck else "")

    def sync(self, done: Callable[[], None]) -> None:
        """Call `done` once all frees so far, and the state, are durable. It replaces any earlier `done` that no job
        has begun to work for, so it must stand for that too."""
        job = self._job
        is_in_flight = job is not None and bool(len(job.erased_ids) or job.state)
        if not (is_in_flight or self._space.has_unerased or self.state.is_unsaved or self._waiters):
            done()
        else:
            self._waiters = [done]
            self.advance()

    def advance(self, is_urgent: bool = False) -> None:
        """Start a job, if one is due and none is running."""
        now_s = self._reactor.now_s()
        if self._job is not None or now_s < self._retry_at_s:
            return
        is_urgent = is_urgent or bool(self._waiters) or self._residents.bytes_in(UNSAVED) >= self._batch_bytes
        if not is_urgent and now_s < self._started_at_s + _GATHER_S:
            return
        # A removal waits for at most one batch, and a stream of removals does not stop the batches.
        skips_parts = bool(self._waiters) and self._last_job_had_parts
        parts = self._directory.arena.entries[:0] if skips_parts else self._choose_parts()
        growth = self._wanted_file_bytes() if now_s >= self._grow_at_s else 0
        has_changes = self._space.has_unerased or self._directory.newly_stored or self.state.is_unsaved
        has_table_work = has_changes or self._waiters or self._error
        job = self._plan(parts, growth) if len(parts) or growth or has_table_work else None
        if job is not None and (len(job.slots) or growth or has_table_work):
            self._job, self._started_at_s = job, now_s
            self._reactor.offload(job.run, lambda _: self._on_end(job, None), lambda error: self._on_end(job, error))

    def save_all(self) -> None:
        """Save as many parts as fit. It blocks, and is for when the reactor and its jobs have ended."""
        directory, space = self._directory, self._space
        if self._job is not None:
            self._finish(self._job, has_failed=True)
        directory.fail_open_writes()
        # Fill the file from its start, since a smaller `disk_bytes` at the next start cuts off its end.
        space.space.totals["cursor"] = 0
        entries = directory.arena.entries
        self._run_now(entries[:0], self._wanted_file_bytes())
        stored = entries[entries["state"] == STORED]
        is_unsaved = space.chain_of_slot[stored["slot"]] == 0
        sizes = -(-stored["num_bytes"].astype(np.int64) // space.granule_bytes) * space.granule_bytes
        chosen = np.flatnonzero(is_unsaved)
        if sizes[chosen].sum() > space.free_bytes:
            order = best_first(stored)
            chosen = order[is_unsaved[order]]
            chosen = chosen[sizes[chosen].cumsum() <= space.free_bytes]
        parts = stored[chosen[stored["generation"][chosen].argsort(kind="stable")]]
        while len(parts):
            count = count_within(parts[: 1 << 16], 8 * _MAX_BATCH_BYTES)
            self._run_now(parts[:count], 0)
            parts = parts[count:]

    def _run_now(self, parts: Records, wanted_file_bytes: int) -> None:
        job = self._plan(parts, wanted_file_bytes)
        job.run()
        self._finish(job, has_failed=False)

    def _wanted_file_bytes(self) -> int:
        """The file stays ahead of the need, so that the leader hears of a full disk before it costs any part."""
        space, granule_bytes = self._space, self._space.granule_bytes
        num_parts = self._directory.num_chains
        needed_bytes = space.used_bytes + self._residents.bytes_in(UNSAVED) + num_parts * granule_bytes
        if self.is_full:
            needed_bytes = max(needed_bytes, space.file_bytes)
        if space.file_bytes >= min(space.max_bytes, needed_bytes + self._headroom_bytes):
            return 0
        return min(space.max_bytes, needed_bytes + 2 * self._headroom_bytes)

    def _choose_parts(self) -> Records:
        directory, space, residents = self._directory, self._space, self._residents
        room_bytes = space.free_bytes + (0 if self.is_full else space.max_bytes - space.file_bytes)
        displaced_bytes = directory.displaced_bytes - self._displaced_bytes
        self._displaced_bytes = directory.displaced_bytes
        if room_bytes >= residents.bytes_in(UNSAVED):
            chains = residents.pick(UNSAVED, min(self._batch_bytes, space.free_bytes), ANY)
        else:
            # Hot parts give up their place on disk to cold ones, but only as fast as memory turns over.
            missing_bytes = min(displaced_bytes, self._batch_bytes - room_bytes, residents.bytes_in(UNSAVED))
            hot = residents.pick(SAVED, 0 if self._error else missing_bytes, ONLY_HOT)
            space.free(residents.slots[hot])
            chains = residents.pick(UNSAVED, min(self._batch_bytes, space.free_bytes), COLDEST)
            residents.change(hot, UNSAVED)
        parts: Records = directory.arena.entries[residents.slots[chains]]
        # Parts go to disk in the order in which they were written, which is also the order in which they are read.
        return parts[parts["generation"].argsort(kind="stable")]

    def _plan(self, parts: Records, wanted_file_bytes: int) -> _SaveJob:
        directory, space = self._directory, self._space
        finished = np.concatenate([_NO_ROWS, *directory.take_newly_stored()])
        finished = finished[directory.states_of(finished) != FREE]
        finished = finished[space.chain_of_slot[finished["slot"]] != 0]
        parts = parts[parts["num_bytes"] <= space.free_bytes]
        parts = parts[: space.allocate(parts["slot"], parts["num_bytes"].astype(np.int64))]
        chains = parts["first_extent"].copy()
        self._residents.change(chains, SAVING)
        job = _SaveJob(
            space.disk,
            space.take_unerased(),
            self.state.take_write(),
            self._waiters,
            wanted_file_bytes,
            parts["slot"].copy(),
            directory.spans_of(chains, parts),
            space.pieces(parts)[:, :2],
            np.append(space.records(parts), space.records(directory.arena.entries[np.unique(finished["slot"])])),
            finished,
        )
        self._waiters = []
        return job

    def _on_end(self, job: _SaveJob, error: OSError | None) -> None:
        now_s = self._reactor.now_s()
        if error is not None:
            if not self._error:
                _log.warning("cannot write to the disk tier: %s", error)
            self._retry_at_s = now_s + _RETRY_S
            self._error = error.strerror or str(error)
        elif len(job.slots) or not job.waiters:
            self._error = ""
        self._finish(job, has_failed=error is not None)
        if job.wanted_file_bytes and error is None:
            was_full, self.is_full = self.is_full, job.file_bytes < job.wanted_file_bytes
            self._grow_at_s = now_s + _RETRY_S * self.is_full
            if self.is_full and not was_full:
                _log.warning("the disk is full, so its tier stays at %s", format_size(self._space.file_bytes))
        for done in job.waiters if job.is_synced else ():
            done()
        self._on_progress()
        self.advance(is_urgent=bool(job.wanted_file_bytes))

    def _finish(self, job: _SaveJob, has_failed: bool) -> None:
        directory, space = self._directory, self._space
        self._job, self._last_job_had_parts = None, len(job.slots) > 0
        space.extend(job.file_bytes)
        # Space is handed out only when a job begins, so a slot that has some still has the same part.
        slots = job.slots[space.chain_of_slot[job.slots] != 0]
        self._residents.change(directory.arena.entries["first_extent"][slots], UNSAVED if has_failed else SAVED)
        if has_failed:
            space.free(slots)
            directory.note_stored(job.newly_stored)
        if not job.is_synced:
            space.return_unerased(job.erased_ids)
            self._waiters = self._waiters or job.waiters
            if job.state:
                self.state.note_failure()
