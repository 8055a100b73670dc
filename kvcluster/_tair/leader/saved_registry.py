"""The copy of the registry that the preset storage keeps, which gives all blocks their meaning after a restart."""

import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from kvcluster._core.errors import KVClusterError
from kvcluster._core.settings.shared_files import PRESET_STORAGE
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.consensus.changes import as_journal_records, decode_saved, encode_change, encode_snapshot
from kvcluster._manager.consensus.lease import Lease
from kvcluster._manager.consensus.state import FileSettings, Removal, State, encode_state
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.pools import state_copies
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._tair.leader.storages import Storages
from kvcluster._tair.storage.mount import Mount, backend_id, is_storage


class SavedRegistry:
    def __init__(
        self, storages: Storages, store: StateStore, lease: Lease, tasks: Tasks, are_pools_restoring: Callable[[], bool]
    ) -> None:
        self._storages, self._store, self._lease, self._tasks = storages, store, lease, tasks
        self._are_pools_restoring = are_pools_restoring
        # The mount that last saved the registry, and what it saved.
        self._saved: tuple[Mount, State] | None = None
        # How many more bytes of changes its journal takes. A whole state takes none.
        self._budget_bytes = 0
        self._checked_number = -1
        self._is_saving = False

    @property
    def is_restored(self) -> bool:
        return self._store.state.files.restored_in == self._store.state.run_id

    def check_restored(self) -> Task[None]:
        yield from self._storages.wait_for([] if self.is_restored else [PRESET_STORAGE])
        if not self.is_restored:
            raise self._unavailable("the settings of earlier runs cannot be read")

    def restore(self, mount: Mount) -> Task[None]:
        """Once in a run, take over what the last run saved. If that was anything, a new term begins."""
        if self.is_restored:
            return
        inheritance = yield from mount.queue.run(mount.manifest.prepare)
        try:
            earlier = (yield from decode_saved(inheritance.state)) if inheritance.state else None
        except ValueError as error:
            raise OSError(str(error)) from None
        if earlier is not None:
            # Once this registry is in use, removals may be made that the disk tiers' blocks would miss.
            yield lambda: not self._are_pools_restoring()

        def edit(state: State) -> State:
            files = FileSettings()
            if earlier is not None:
                state, files = _merged(state, earlier), earlier.files
            epoch = max(state.epoch, inheritance.epoch + 1)
            files = replace(files, restored_in=state.run_id, kept_uids=files.kept_uids | state.files.kept_uids)
            return replace(state, epoch=epoch, files=files)

        yield from self._store.change(edit)

    def on_tick(self) -> None:
        mount, number = self._storages.by_name[PRESET_STORAGE], self._store.state.number
        is_current = self._saved is not None and self._saved[0] is mount and self._checked_number == number
        if mount.is_serving and not is_current and not self._is_saving:
            self._tasks.start(self.save())

    def save(self, must_succeed: bool = False) -> Task[None]:
        yield from self._storages.wait_for([PRESET_STORAGE])
        while self._is_saving:
            yield lambda: not self._is_saving
        mount, registry = self._storages.by_name[PRESET_STORAGE], _registry(self._store.state)
        self._checked_number, self._is_saving = self._store.state.number, True
        if mount.is_serving and self._saved != (mount, registry):
            with contextlib.suppress(OSError):
                yield from self._write(mount, registry)
        self._is_saving = False
        if must_succeed:
            if self._saved != (mount, registry):
                raise self._unavailable("a restart of Ray might undo the removal")
            yield from self._lease.wait_for_old_lease()

    def _write(self, mount: Mount, registry: State) -> Task[None]:
        saved, budget_bytes, self._saved = self._saved, self._budget_bytes, None
        if self._store.head.whole:
            yield from mount.queue.run(lambda: mount.manifest.save_state([encode_state(registry)]))
            budget_bytes = 0
        elif saved is not None and saved[0] is mount and budget_bytes > 0:
            change = as_journal_records([encode_change(saved[1], registry)])
            yield from mount.queue.run(lambda: mount.manifest.extend_state(change))
            budget_bytes -= len(change)
        else:
            pieces = yield from encode_snapshot(registry)
            yield from mount.queue.run(lambda: mount.manifest.save_state(pieces))
            budget_bytes = max(state_copies.MIN_BUDGET_BYTES, sum(map(len, pieces)))
        self._saved, self._budget_bytes = (mount, registry), budget_bytes

    def confirm_removal(self, instance: ListedInstance, removal: Removal) -> Task[None]:
        """Wait until the group's storages have applied a removal, or this copy records it for those that have not."""
        storages = self._storages
        names = [name for name in self._store.state.files.storages_of(instance.group.name) if name in storages.by_name]
        absent = set(map(backend_id, names)) - (yield from storages.sync(names))
        if absent or not self.is_restored:
            yield from self._store.change(lambda state: state.with_missed_by(removal, absent))
            yield from self.save(must_succeed=True)
        # Unlike a pool, a file does not refuse a client that a deposed leader has sent to it.
        yield from self._lease.wait_for_old_lease()

    def _unavailable(self, consequence: str) -> KVClusterError:
        problem = self._storages.problem(PRESET_STORAGE)
        return KVClusterError(f"{consequence}, because the storage {PRESET_STORAGE!r} is unavailable: {problem}")


def _registry(state: State) -> State:
    """The state without what only concerns this run's managers and pools."""
    missed = [removal for removal in state.missed_removals if any(map(is_storage, removal.pools))]
    state = replace(state, pins={}, members={}, drains={}, restoration=None, missed_removals=missed)
    return replace(state, number=0, leader=None, leader_token=0)


def _merged(state: State, earlier: State) -> State:
    state = state.merged_with(earlier)
    for removal in earlier.missed_removals:
        state = state.with_missed_by(removal, filter(is_storage, removal.pools))
    return state
