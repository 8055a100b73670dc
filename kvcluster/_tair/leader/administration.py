"""The settings of storages, groups and instances for shared files."""

from collections.abc import Callable

from msgspec.structs import replace

from kvcluster._core.errors import ClientErrorCode, KVClusterError, invalid_argument
from kvcluster._core.settings.shared_files import MAX_STORAGES, PRESET_STORAGE, check_policy, checked_storage
from kvcluster._manager.admin.registry import check_group, with_group
from kvcluster._manager.catalog import Catalog
from kvcluster._manager.consensus.state import Group, State
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._net.interfaces import Reactor
from kvcluster._tair import messages as f
from kvcluster._tair.leader.saved_registry import SavedRegistry
from kvcluster._tair.leader.storages import Storages
from kvcluster._tair.storage.job_queue import JobQueue
from kvcluster._tair.storage.manifest import Manifest

_MAX_TRIALS = 16


class Administration:
    def __init__(
        self,
        cluster_name: str,
        catalog: Catalog,
        storages: Storages,
        registry: SavedRegistry,
        store: StateStore,
        tasks: Tasks,
        reactor: Reactor,
        save_state_in_pools: Callable[[], Task[None]],
    ) -> None:
        self._cluster_name, self._catalog, self._storages, self._registry = cluster_name, catalog, storages, registry
        self._store, self._tasks, self._reactor, self._save_state_in_pools = store, tasks, reactor, save_state_in_pools
        # One queue for each new storage whose root is being tried, or has hung.
        self._trials: list[JobQueue] = []

    def _save(self) -> Task[None]:
        yield from self._save_state_in_pools()
        yield from self._registry.save()

    def add_storage(self, request: f.AddStorage) -> Task[None]:
        storage = checked_storage(request.storage)

        def edit(state: State) -> State:
            storages = state.files.storages
            if storage.name in (PRESET_STORAGE, *storages):
                raise _duplicate(f"the storage {storage.name!r}")
            if len(storages) + 1 >= MAX_STORAGES:
                raise KVClusterError(f"the cluster is at its limit of {MAX_STORAGES} storages")
            return replace(state, files=replace(state.files, storages=storages | {storage.name: storage}))

        yield from self._registry.check_restored()
        edit(self._store.state)
        if len(self._trials) >= _MAX_TRIALS:
            raise KVClusterError(f"the roots of {_MAX_TRIALS} other new storages have yet to answer")
        queue = JobQueue(self._reactor)
        manifest = Manifest(storage, self._cluster_name, self._store.state.run_id, self._store.state.epoch)
        self._trials.append(queue)
        try:
            yield from queue.run(manifest.prepare)
        except OSError as error:
            raise invalid_argument(f"cannot use {storage.root_path} as a storage's root: {error}") from None
        yield from self._store.change(edit)
        yield from self._save()
        yield from self._storages.wait_for([storage.name])

    def list_storages(self, _: f.ListStorages) -> Task[f.StorageList]:
        return f.StorageList(storages=(yield from self._statuses(list(self._storages.by_name))))

    def keep_instance(self, request: f.KeepInstance) -> Task[f.InstanceSettings]:
        def edit(state: State) -> State:
            if request.uid not in self._catalog.by_uid:
                return state
            return replace(state, files=replace(state.files, kept_uids=state.files.kept_uids | {request.uid}))

        group = self._catalog.with_uid(request.uid).group.name
        if request.uid not in self._store.state.files.kept_uids:
            yield from self._store.change(edit)
        yield from self._save()
        files = self._store.state.files
        statuses = yield from self._statuses(files.storages_of(group))
        return f.InstanceSettings(storages=statuses, policy=files.policy_of(group))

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
            state = with_group(_without_removed_groups(state), name, Group(key_hash=request.key_hash))
            return replace(state, files=replace(state.files, policies=state.files.policies | {name: request.policy}))

        check_policy(request.policy)
        yield from self._registry.check_restored()
        yield from self._store.change(edit)
        yield from self._save()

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
        yield from self._registry.check_restored()
        yield from self._store.change(edit)
        yield from self._save()

    def get_group(self, request: f.GetFileGroup) -> Task[f.FileGroup]:
        name = request.name
        yield from self._registry.check_restored()
        yield from self._storages.wait_for(self._store.state.files.storages_of(name))
        check_group(self._store.state, name)
        policy = self._store.state.files.policy_of(name)
        return f.FileGroup(policy=policy, used_bytes=self._storages.used_bytes(name))

    def list_instances(self, request: f.ListGroupInstances) -> f.GroupInstances:
        definitions = (instance.definition for _, instance in sorted(self._store.state.instances.items()))
        return f.GroupInstances(definitions=[each for each in definitions if each.group == request.group])

    def on_state(self) -> None:
        state = self._store.state
        if state.files.policies.keys() - state.groups.keys():
            self._tasks.start_unless_running(self._store.try_change, _without_removed_groups)

    def on_tick(self) -> None:
        self._trials = [queue for queue in self._trials if queue.is_busy]
        for queue in self._trials:
            queue.on_tick()


def _without_removed_groups(state: State) -> State:
    files = state.files
    policies = {name: policy for name, policy in files.policies.items() if name in state.groups}
    former = {name: names for name, names in files.former_candidates.items() if name in state.groups}
    return replace(state, files=replace(files, policies=policies, former_candidates=former))


def _duplicate(what: str) -> KVClusterError:
    return KVClusterError(f"{what} already exists", ClientErrorCode.ER_SERVICE_DUPLICATE_ENTITY)
