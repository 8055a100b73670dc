"""One stay of a storage in a term: from the reading of its manifest until its file system fails or hangs."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from msgspec.structs import replace

from kvcluster._core import limits
from kvcluster._core.records import FREE, STORED
from kvcluster._core.settings.shared_files import Storage
from kvcluster._core.types import BoolArray, Int32Array, Records
from kvcluster._manager.consensus.state import State
from kvcluster._manager.context import Context
from kvcluster._manager.index import Index
from kvcluster._manager.tasks import Task
from kvcluster._tair.storage.deletions import Deletions
from kvcluster._tair.storage.folders import missing_files
from kvcluster._tair.storage.lane import Lane
from kvcluster._tair.storage.ledger import Ledger
from kvcluster._tair.storage.log import Batch, Log
from kvcluster._tair.storage.manifest import RENEW_INTERVAL_S, Manifest
from kvcluster._tair.storage.paths import folder_name
from kvcluster._tair.storage.records import Folders

# Groups have quotas, and storages none. The limits of all storages together still fit 64 bits.
_UNLIMITED_BYTES = 1 << 56
_SLICE_PARTS = 2048
_HOLDER_PREFIX = "storage:"


def holder_id(storage_name: str) -> str:
    """What stands for the storage among the pools that have missed a removal."""
    return _HOLDER_PREFIX + storage_name


def is_storage(pool_id: str) -> bool:
    return pool_id.startswith(_HOLDER_PREFIX)


class Mount:
    ledger: Ledger

    def __init__(self, context: Context, index: Index, storage: Storage, number: int) -> None:
        self.storage, self.number, self.pool_id = storage, number, holder_id(storage.name)
        self.is_serving = False
        # By group: from allocation until deletion, and how much of that only waits to be deleted.
        self.used_bytes: Counter[str] = Counter()
        self.leaving_bytes: Counter[str] = Counter()
        self._context, self._index, self._now_s = context, index, context.reactor.now_s
        self._lanes = self.lane, deletion_lane, self._check_lane = [Lane(context.reactor) for _ in range(3)]
        run_id = context.election.state.run_id
        self.manifest = Manifest(storage, context.config.name, run_id, context.epoch)
        self._folders: Folders = {}
        self._group_of_uid: dict[int, str] = {}
        self.log = Log(self.manifest, self.lane, storage.root_path, self._folders)
        self._deletions = Deletions(deletion_lane, self.log, storage.root_path, self._folders, self._now_s)
        self._confirm_at_s = 0.0
        self._is_compacting = False

    @property
    def error(self) -> OSError | None:
        return self.lane.error or self._lanes[1].error or self._check_lane.error

    @property
    def is_closed(self) -> bool:
        return self.error is not None

    @property
    def has_jobs(self) -> bool:
        return any(lane.is_busy for lane in self._lanes)

    def close(self, error: OSError) -> None:
        self.is_serving = False
        for lane in self._lanes:
            lane.end(error)

    def load(self, were_removed: Callable[[Records], BoolArray | None]) -> Task[None]:
        """Take over the manifest, list its finished parts, and let go of all others."""
        index, config, election = self._index, self._context.config, self._context.election
        expected_id = election.state.files.directory_ids.get(self.storage.name)

        def read() -> tuple[Ledger, Folders]:
            parts, folders = self.manifest.open(expected_id)
            return Ledger(self.number, parts, config.max_blocks + limits.MAX_PARTS_PER_CALL), folders

        self.ledger, folders = yield from self.lane.run(read)
        self._folders.update(folders)
        if self.manifest.id != expected_id:
            yield from election.change_state(self._with_directory_id)
        num_slots = self.ledger.num_slots
        index.open_pool(self.number, 1, num_slots, num_slots)
        is_free = np.ones(num_slots, np.bool_)
        for start in range(0, num_slots, _SLICE_PARTS):
            entries = self.ledger.parts["entry"][start : min(num_slots, start + _SLICE_PARTS)].copy()
            unwanted, removed = (entries["state"] != STORED) | self._are_strays(entries), were_removed(entries)
            taken = index.load(self.number, entries, unwanted if removed is None else unwanted | removed)
            is_free[entries["slot"]] = ~taken
            self._charge(entries)
            self._release(entries["slot"][~taken])
            yield None
        yield from index.offer_slots(self.number, is_free)
        if self.error:
            raise self.error
        index.set_limit(self.number, _UNLIMITED_BYTES)
        self.is_serving = True

    def _with_directory_id(self, state: State) -> State:
        ids = state.files.directory_ids | {self.storage.name: self.manifest.id}
        return replace(state, files=replace(state.files, directory_ids=ids))

    def _are_strays(self, entries: Records) -> BoolArray:
        """A restart can undo a change of candidates that was never saved. Removals would then pass over us."""
        files, by_uid = self._context.election.state.files, self._index.catalog.by_uid
        uids = [uid for uid in np.unique(entries["instance_uid"]).tolist() if uid in by_uid]
        strays = [uid for uid in uids if self.storage.name not in files.storages_of(by_uid[uid].group.name)]
        return np.isin(entries["instance_uid"], strays)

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
        job = partial(missing_files, self.storage.root_path, parts, self._folders, self._check_lane.step)
        try:
            return rows.compress((yield from self._check_lane.run(job)))
        except OSError:
            return rows

    def on_tick(self) -> None:
        # Reading a large manifest may take any time.
        if not self.is_serving:
            return
        for lane in self._lanes:
            lane.on_tick()
        if error := self.error:
            self.close(error)
            return
        self._deletions.start_due()
        if self._now_s() >= self._confirm_at_s:
            self._confirm_at_s = self._now_s() + RENEW_INTERVAL_S
            self.log.add()
        if not self._is_compacting and self.log.is_wasteful(self.ledger.num_parts + self._deletions.num_files):
            self._context.tasks.start(self._compact())

    def _charge(self, entries: Records) -> None:
        for uid, is_own in _by_instance(entries):
            if instance := self._index.catalog.by_uid.get(uid):
                self._group_of_uid[uid] = instance.group.name
            self.used_bytes[self._group_of_uid.setdefault(uid, "")] += int(entries["num_bytes"][is_own].sum())

    def _release(self, slots: Int32Array) -> None:
        if not len(slots):
            return
        parts, context = self.ledger.release(slots), self._context
        batch, entries = self.log.add(parts), parts["entry"]
        for uid, is_own in _by_instance(entries):
            group, num_bytes = self._group_of_uid[uid], int(entries["num_bytes"][is_own].sum())
            self.leaving_bytes[group] += num_bytes
            # The predecessor may be handing out these locations until it is gone.
            hidden_at_s = max(self._now_s(), context.old_lease_end_s)
            due_s = hidden_at_s + context.election.state.files.policy_of(group).delete_delay_ms / 1000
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

        self._is_compacting = True
        with contextlib.suppress(OSError):  # The lane keeps it.
            yield from self.log.compact(noting_instances)
            for uid in unused:
                del self._group_of_uid[uid]
            for owner in [owner for owner in self._folders if owner[0] in unused]:
                del self._folders[owner]
        self._is_compacting = False


def _by_instance(entries: Records) -> Iterator[tuple[int, BoolArray]]:
    uids = entries["instance_uid"]
    return ((uid, uids == uid) for uid in np.unique(uids).tolist())
