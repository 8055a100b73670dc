"""The settings of storages, groups and instances for shared files."""

import contextlib

from msgspec.structs import replace

from kvcluster._core.errors import ClientErrorCode, KVClusterError, invalid_argument
from kvcluster._core.settings.shared_files import MAX_STORAGES, PRESET_STORAGE, check_policy, checked_storage
from kvcluster._manager.admin.registry import check_group, with_group
from kvcluster._manager.consensus.state import Group, State
from kvcluster._manager.context import Context
from kvcluster._manager.serving.lookups import listed_instance
from kvcluster._manager.tasks import Task
from kvcluster._tair import messages as f
from kvcluster._tair.leader.home import Home
from kvcluster._tair.leader.storages import Storages
from kvcluster._tair.storage.lane import Lane
from kvcluster._tair.storage.manifest import Manifest

_MAX_TRIALS = 16


class Administration:
    def __init__(self, context: Context, storages: Storages, home: Home) -> None:
        self._context, self._election, self._storages, self._home = context, context.election, storages, home
        # Roots that are being tried, or that have hung.
        self._trials: list[Lane] = []
        self._is_tidying = False

    def add_storage(self, request: f.AddStorage) -> Task[None]:
        storage, context = checked_storage(request.storage), self._context

        def edit(state: State) -> State:
            storages = state.files.storages
            if storage.name in (PRESET_STORAGE, *storages):
                raise _duplicate(f"the storage {storage.name!r}")
            if len(storages) + 1 >= MAX_STORAGES:
                raise KVClusterError(f"the cluster is at its limit of {MAX_STORAGES} storages")
            return replace(state, files=replace(state.files, storages=storages | {storage.name: storage}))

        yield from self._home.check_restored()
        edit(self._election.state)
        if len(self._trials) >= _MAX_TRIALS:
            raise KVClusterError(f"the roots of {_MAX_TRIALS} other new storages have yet to answer")
        lane = Lane(context.reactor)
        manifest = Manifest(storage, context.config.name, self._election.state.run_id, context.epoch)
        self._trials.append(lane)
        try:
            yield from lane.run(manifest.prepare)
        except OSError as error:
            raise invalid_argument(f"cannot use {storage.root_path} as a storage's root: {error}") from None
        yield from self._election.change_state(edit)
        yield from context.save_registry()
        yield from self._storages.wait_for([storage.name])

    def list_storages(self, _: f.ListStorages) -> Task[f.StorageList]:
        return f.StorageList(
            epoch=self._context.epoch, storages=(yield from self._statuses(list(self._storages.by_name)))
        )

    def keep_instance(self, request: f.KeepInstance) -> Task[f.InstanceSettings]:
        def edit(state: State) -> State:
            kept = (state.files.kept_uids | {request.uid}) & {instance.uid for instance in state.instances.values()}
            return replace(state, files=replace(state.files, kept_uids=kept))

        group = listed_instance(self._context.index.catalog, request.uid).group.name
        if request.uid not in self._election.state.files.kept_uids:
            yield from self._election.change_state(edit)
        yield from self._context.save_registry()
        files = self._election.state.files
        statuses = yield from self._statuses(files.storages_of(group))
        return f.InstanceSettings(epoch=self._context.epoch, storages=statuses, policy=files.policy_of(group))

    def _statuses(self, names: list[str]) -> Task[list[f.StorageStatus]]:
        storages = self._storages
        names = [name for name in dict.fromkeys(names) if name in storages.by_name]
        yield from storages.wait_for(names)
        return [f.StorageStatus(storages.by_name[name].storage, storages.problem(name)) for name in names]

    def create_group(self, request: f.CreateFileGroup) -> Task[None]:
        name = request.name

        def edit(state: State) -> State:
            if name in state.groups:
                raise _duplicate(f"the instance group {name!r}")
            state = with_group(_tidied(state), name, Group(key_hash=request.key_hash))
            return replace(state, files=replace(state.files, policies=state.files.policies | {name: request.policy}))

        check_policy(request.policy)
        yield from self._home.check_restored()
        yield from self._election.change_state(edit)
        yield from self._context.save_registry()

    def update_group(self, request: f.UpdateFileGroup) -> Task[None]:
        name, policy = request.name, request.policy

        def edit(state: State) -> State:
            check_group(state, name)
            files, version = state.files, state.files.policy_of(name).version
            if request.current_version != version or policy.version <= version:
                raise invalid_argument(
                    f"group {name!r} is at version {version}: current_version must equal that, and the new version "
                    f"must be higher, got {request.current_version} and {policy.version}"
                )
            former = sorted({*files.storages_of(name)}.intersection(self._storages.by_name) - {*policy.candidates})
            files = replace(files, former_candidates=files.former_candidates | {name: former})
            return replace(state, files=replace(files, policies=files.policies | {name: policy}))

        check_policy(policy)
        yield from self._home.check_restored()
        yield from self._election.change_state(edit)
        yield from self._context.save_registry()

    def get_group(self, request: f.GetFileGroup) -> Task[f.FileGroup]:
        name = request.name
        yield from self._home.check_restored()
        yield from self._storages.wait_for(self._election.state.files.storages_of(name))
        check_group(self._election.state, name)
        policy = self._election.state.files.policy_of(name)
        return f.FileGroup(epoch=self._context.epoch, policy=policy, used_bytes=self._storages.used_bytes(name))

    def list_instances(self, request: f.ListGroupInstances) -> f.GroupInstances:
        definitions = (instance.definition for _, instance in sorted(self._election.state.instances.items()))
        return f.GroupInstances(
            epoch=self._context.epoch, definitions=[each for each in definitions if each.group == request.group]
        )

    def on_state(self) -> None:
        state = self._election.state
        if not self._is_tidying and state.files.policies.keys() - state.groups.keys():
            self._context.tasks.start(self._tidy())

    def _tidy(self) -> Task[None]:
        self._is_tidying = True
        with contextlib.suppress(KVClusterError):
            yield from self._election.change_state(_tidied)
        self._is_tidying = False

    def on_tick(self) -> None:
        self._trials = [lane for lane in self._trials if lane.is_busy]
        for lane in self._trials:
            lane.on_tick()


def _tidied(state: State) -> State:
    """Without the settings of groups that have been removed."""
    files = state.files
    policies = {name: policy for name, policy in files.policies.items() if name in state.groups}
    former = {name: names for name, names in files.former_candidates.items() if name in state.groups}
    return replace(state, files=replace(files, policies=policies, former_candidates=former))


def _duplicate(what: str) -> KVClusterError:
    return KVClusterError(f"{what} already exists", ClientErrorCode.ER_SERVICE_DUPLICATE_ENTITY)
