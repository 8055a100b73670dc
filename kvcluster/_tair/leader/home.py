"""The copy of the registry that the preset storage keeps, which gives all blocks their meaning after a restart."""

import contextlib

from msgspec.structs import replace

from kvcluster._core.errors import KVClusterError
from kvcluster._core.settings.shared_files import PRESET_STORAGE
from kvcluster._manager.consensus.state import State, decode_state, encode_state
from kvcluster._manager.context import Context
from kvcluster._manager.tasks import Task
from kvcluster._tair.leader.settings import FileSettings
from kvcluster._tair.leader.storages import Storages
from kvcluster._tair.storage.mount import Mount, is_storage


class Home:
    def __init__(self, context: Context, storages: Storages) -> None:
        self._context, self._election, self._storages = context, context.election, storages
        # The mount that last saved the registry, and what it saved.
        self._saved: tuple[Mount, State] | None = None
        self._checked_number = -1
        self._is_saving = False

    @property
    def is_restored(self) -> bool:
        return self._election.state.files.restored_in == self._election.state.run_id

    def check_restored(self) -> Task[None]:
        yield from self._storages.wait_for([] if self.is_restored else [PRESET_STORAGE])
        if not self.is_restored:
            raise self._unavailable("the settings of earlier runs cannot be read")

    def restore(self, mount: Mount) -> Task[None]:
        """Once in a run, take over what the last run saved. If that was anything, a new term begins."""
        if self.is_restored:
            return
        inheritance = yield from mount.lane.run(mount.manifest.prepare)
        try:
            earlier = decode_state(inheritance.state) if inheritance.state else None
        except ValueError as error:
            raise OSError(str(error)) from None
        if earlier is not None:
            # Once this registry is in use, removals may be made that the disk tiers' blocks would miss.
            yield lambda: not self._context.is_restoring()

        def edit(state: State) -> State:
            files = FileSettings()
            if earlier is not None:
                state, files = _merged(state, earlier), earlier.files
            epoch = max(state.epoch, inheritance.epoch + 1)
            files = replace(files, restored_in=state.run_id, kept_uids=files.kept_uids | state.files.kept_uids)
            return replace(state, epoch=epoch, files=files)

        yield from self._election.change_state(edit)

    def on_tick(self) -> None:
        mount, number = self._storages.by_name[PRESET_STORAGE], self._election.state.number
        is_current = self._saved is not None and self._saved[0] is mount and self._checked_number == number
        if mount.is_serving and not is_current and not self._is_saving:
            self._context.tasks.start(self.save())

    def save(self, must_succeed: bool = False) -> Task[None]:
        yield from self._storages.wait_for([PRESET_STORAGE])
        while self._is_saving:
            yield lambda: not self._is_saving
        mount, registry = self._storages.by_name[PRESET_STORAGE], _registry(self._election.state)
        self._checked_number, self._is_saving = self._election.state.number, True
        if mount.is_serving and self._saved != (mount, registry):
            with contextlib.suppress(OSError):
                yield from mount.lane.run(lambda: mount.manifest.save_state(encode_state(registry)))
                self._saved = mount, registry
        self._is_saving = False
        if must_succeed:
            if self._saved != (mount, registry):
                raise self._unavailable("a restart of Ray might undo the removal")
            yield from self._context.wait_for_old_lease()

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
    uids = {instance.uid for instance in state.instances.values()}
    for removal in earlier.missed_removals:
        if removal.uid in uids:
            state = state.with_missed(replace(removal, pools=frozenset(filter(is_storage, removal.pools))))
    return state
