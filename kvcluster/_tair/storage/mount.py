"""The leader's use of a file storage, from the reading of its manifest until its file system fails or hangs."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from msgspec.structs import replace

from kvcluster._core import limits
from kvcluster._core.records import FREE, STORED
from kvcluster._core.settings.config import Config
from kvcluster._core.settings.shared_files import Storage
from kvcluster._core.types import BoolArray, Int32Array, Records
from kvcluster._manager.consensus.lease import Lease
from kvcluster._manager.consensus.state import State
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.index import Index
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._net.interfaces import Reactor
from kvcluster._tair.storage.deletions import Deletions
from kvcluster._tair.storage.folders import missing_files
from kvcluster._tair.storage.job_queue import JobQueue
from kvcluster._tair.storage.ledger import Ledger
from kvcluster._tair.storage.log import Batch, Log
from kvcluster._tair.storage.manifest import RENEW_INTERVAL_S, Manifest
from kvcluster._tair.storage.paths import folder_name
from kvcluster._tair.storage.records import Folders

# Groups have quotas, and storages none. The limits of all storages together still fit 64 bits.
_UNLIMITED_BYTES = 1 << 56
_SLICE_PARTS = 2048
_ID_PREFIX = "storage:"


def backend_id(storage_name: str) -> str:
    """What stands for the storage among the pools that have missed a removal."""
    return _ID_PREFIX + storage_name


def is_storage(pool_id: str) -> bool:
    return pool_id.startswith(_ID_PREFIX)


class Mount:
    ledger: Ledger

    def __init__(
        self,
        config: Config,
        index: Index,
        store: StateStore,
        lease: Lease,
        tasks: Tasks,
        reactor: Reactor,
        storage: Storage,
        number: int,
    ) -> None:
        self.storage, self.number, self.pool_id = storage, number, backend_id(storage.name)
        self.is_serving = False
        # By group: from allocation until deletion, and how much of that only waits to be deleted.
        self.used_bytes: Counter[str] = Counter()
        self.leaving_bytes: Counter[str] = Counter()
        self._index, self._store, self._lease, self._tasks = index, store, lease, tasks
        self._max_parts, self._now_s = config.max_blocks + limits.MAX_PARTS_PER_CALL, reactor.now_s
        self._queues = self.queue, deletion_queue, self._check_queue = [JobQueue(reactor) for _ in range(3)]
        self.manifest = Manifest(storage, config.name, store.state.run_id, store.state.epoch)
        self._folders: Folders = {}
        self._group_of_uid: dict[int, str] = {}
        self.log = Log(self.manifest, self.queue, storage.root_path, self._folders)
        self._deletions = Deletions(deletion_queue, self.log, storage.root_path, self._folders, self._now_s)
        self._confirm_at_s = 0.0

    @property
    def error(self) -> OSError | None:
        return self.queue.error or self._queues[1].error or self._check_queue.error

    @property
    def is_closed(self) -> bool:
        return self.error is not None

    @property
    def has_jobs(self) -> bool:
        return any(queue.is_busy for queue in self._queues)

    def close(self, error: OSError) -> None:
        self.is_serving = False
        for queue in self._queues:
            queue.end(error)

    def load(self, were_removed: Callable[[Records], BoolArray | None]) -> Task[None]:
        """Take over the manifest, list its finished parts, and let go of all others."""
        index, expected_id = self._index, self._store.state.files.directory_ids.get(self.storage.name)

        def read() -> tuple[Ledger, Folders]:
            parts, folders = self.manifest.open(expected_id)
            return Ledger(self.number, parts, self._max_parts), folders

        self.ledger, folders = yield from self.queue.run(read)
        self._folders.update(folders)
        if self.manifest.id != expected_id:
            yield from self._store.change(self._with_directory_id)
        num_slots = self.ledger.num_slots
        index.open_pool(self.number, 1)
        index.expect(num_slots)
        is_free = np.ones(num_slots, np.bool_)
        for start in range(0, num_slots, _SLICE_PARTS):
            entries = self.ledger.parts["entry"][start : min(num_slots, start + _SLICE_PARTS)].copy()
            unwanted, removed = (entries["state"] != STORED) | self._are_unlisted(entries), were_removed(entries)
            taken = index.load(self.number, entries, unwanted if removed is None else unwanted | removed)
            is_free[entries["slot"]] = ~taken
            self._charge(entries)
            self._release(entries["slot"][~taken])
            yield None
        for _ in index.offer_slots(self.number, is_free):
            yield None
        if self.error:
            raise self.error
        index.set_limit(self.number, _UNLIMITED_BYTES)
        self.is_serving = True

    def _with_directory_id(self, state: State) -> State:
        ids = state.files.directory_ids | {self.storage.name: self.manifest.id}
        return replace(state, files=replace(state.files, directory_ids=ids))

    def _are_unlisted(self, entries: Records) -> BoolArray:
        """Which entries are of groups that do not list this storage.

        A restart can undo a change of candidates that was never saved. Removals would then skip this storage.
        """
        files, by_uid = self._store.state.files, self._index.catalog.by_uid
        uids = [uid for uid in np.unique(entries["instance_uid"]).tolist() if uid in by_uid]
        unlisted = [uid for uid in uids if self.storage.name not in files.storages_of(by_uid[uid].group.name)]
        return np.isin(entries["instance_uid"], unlisted)

    def grant(self, entries: Records) -> Batch:
        """List one write's parts in the manifest, so that their files are deleted whatever becomes of it."""
        instance = self._index.catalog.by_uid[int(entries["instance_uid"][0])]
        for spec in np.unique(entries["spec"]).tolist():
            if (instance.uid, spec) not in self._folders:
                names = instance.definition.instance_id, instance.definition.specs[spec][0]
                self._folders[instance.uid, spec] = folder_name(names[0]), folder_name(names[1])
        self._charge(entries)
        return self.log.add(self.ledger.add(entries, self.storage.keys_per_file))

    def free(self, rows: Records) -> None:
        if not self.is_closed:
            self._release(rows["slot"][self.ledger.has(rows)])

    def missing(self, rows: Records) -> Task[Records]:
        """Those of the rows that are still listed, but whose files do not exist."""
        rows = rows.compress(self.ledger.has(rows))
        parts = self.ledger.parts.take(rows["slot"])
        job = partial(missing_files, self.storage.root_path, parts, self._folders, self._check_queue.step)
        try:
            return rows.compress((yield from self._check_queue.run(job)))
        except OSError:
            return rows

    def on_tick(self) -> None:
        # Reading a large manifest may take any time.
        if not self.is_serving:
            return
        for queue in self._queues:
            queue.on_tick()
        if error := self.error:
            self.close(error)
            return
        self._deletions.start_due()
        if self._now_s() >= self._confirm_at_s:
            self._confirm_at_s = self._now_s() + RENEW_INTERVAL_S
            self.log.add()
        if self.log.is_wasteful(self.ledger.num_parts + self._deletions.num_files):
            self._tasks.start_unless_running(self._compact)

    def _charge(self, entries: Records) -> None:
        for uid, is_own in _by_instance(entries):
            if instance := self._index.catalog.by_uid.get(uid):
                self._group_of_uid[uid] = instance.group.name
            self.used_bytes[self._group_of_uid.setdefault(uid, "")] += int(entries["num_bytes"][is_own].sum())

    def _release(self, slots: Int32Array) -> None:
        if not len(slots):
            return
        parts = self.ledger.release(slots)
        batch, entries = self.log.add(parts), parts["entry"]
        for uid, is_own in _by_instance(entries):
            group, num_bytes = self._group_of_uid[uid], int(entries["num_bytes"][is_own].sum())
            self.leaving_bytes[group] += num_bytes
            # The predecessor may be handing out these locations until it is gone.
            hidden_at_s = max(self._now_s(), self._lease.old_lease_end_s)
            due_s = hidden_at_s + self._store.state.files.policy_of(group).delete_delay_ms / 1000
            doomed = parts.compress(is_own & (entries["state"] != FREE))
            self._deletions.add(doomed, batch, due_s, partial(self._on_deleted, group, num_bytes))

    def _on_deleted(self, group: str, num_bytes: int) -> None:
        self.used_bytes[group] -= num_bytes
        self.leaving_bytes[group] -= num_bytes

    def _compact(self) -> Task[None]:
        unused = self._group_of_uid.keys() - self._index.catalog.by_uid.keys()

        def live_parts() -> Iterator[Records]:
            for start in range(0, self.ledger.num_slots, _SLICE_PARTS):
                yield self.ledger.live_parts(start, _SLICE_PARTS)
            # Parts only move from the ledger to here, so none is passed over.
            for deletion in self._deletions.pending():
                yield deletion.parts

        def noting_instances() -> Iterator[Records]:
            for parts in live_parts():
                unused.difference_update(np.unique(parts["entry"]["instance_uid"]).tolist())
                yield parts

        with contextlib.suppress(OSError):  # The queue keeps the error.
            yield from self.log.compact(noting_instances)
            for uid in unused:
                del self._group_of_uid[uid]
            for owner in [owner for owner in self._folders if owner[0] in unused]:
                del self._folders[owner]


def _by_instance(entries: Records) -> Iterator[tuple[int, BoolArray]]:
    uids = entries["instance_uid"]
    return ((uid, uids == uid) for uid in np.unique(uids).tolist())
