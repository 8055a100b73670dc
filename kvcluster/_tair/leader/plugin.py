"""Shared files as a term's plug-in. It exists only in a cluster with the gateway."""

from collections.abc import Iterator
from functools import partial

from kvcluster._core.settings.shared_files import PRESET_STORAGE, preset_storage
from kvcluster._core.types import Records
from kvcluster._manager.plugin import Plugin, PluginHost
from kvcluster._manager.serving.removals import Removals
from kvcluster._manager.tasks import Task
from kvcluster._metrics import definitions as metric
from kvcluster._metrics.tally import Sample
from kvcluster._tair import messages as f
from kvcluster._tair.leader.administration import Administration
from kvcluster._tair.leader.blocks import Blocks
from kvcluster._tair.leader.index import FileIndex
from kvcluster._tair.leader.saved_registry import SavedRegistry
from kvcluster._tair.leader.storages import Storages
from kvcluster._tair.storage.mount import Mount

_RECLAIM_INTERVAL_S = 0.1


def shared_files(host: PluginHost) -> Plugin:
    root_path = host.config.shared_files_path
    return SharedFiles(host, root_path) if host.config.gateway and root_path else Plugin()


class SharedFiles(Plugin):
    def __init__(self, host: PluginHost, root_path: str) -> None:
        config, reactor, random, store, lease, tasks, pool_index, replies, recorder, save_in_pools, is_restoring = host
        self._store, self._preset = store, preset_storage(root_path)
        self._index = index = FileIndex(pool_index, config.max_blocks, store, tasks, recorder, self._free)
        new_mount = partial(Mount, config, index, store, lease, tasks, reactor)
        self._storages = storages = Storages(index, store, tasks, random.getrandbits(62) or 1, new_mount, self._load)
        self._registry = registry = SavedRegistry(storages, store, lease, tasks, is_restoring)
        self._removals = Removals(index, storages, store, tasks, recorder, registry.confirm_removal)
        self._blocks = Blocks(index, storages, self._removals, store, lease, replies, recorder, tasks)
        self._administration = admin = Administration(
            config.name, pool_index.catalog, storages, registry, store, tasks, reactor, save_in_pools
        )
        tasks.repeat(self._blocks.reclaim, _RECLAIM_INTERVAL_S)
        self.handlers = {
            f.InFiles: self._blocks.on_request,
            f.ListGroupInstances: lambda _, request: admin.list_instances(request),
        }
        self.slow_handlers = {
            f.AddStorage: admin.add_storage,
            f.ListStorages: admin.list_storages,
            f.KeepInstance: admin.keep_instance,
            f.CreateFileGroup: admin.create_group,
            f.UpdateFileGroup: admin.update_group,
            f.GetFileGroup: admin.get_group,
        }

    def _load(self, mount: Mount) -> Task[None]:
        yield from self._registry.restore(mount)
        yield from mount.load(partial(self._removals.selects, mount.pool_id))

    def _free(self, rows: Records) -> None:
        self._storages.free(rows)

    def save_registry(self, must_succeed: bool = False) -> Task[None]:
        return self._registry.save(must_succeed)

    def not_ready_reason(self) -> str:
        # An instance that was registered anew meanwhile would lose its blocks.
        is_restoring = not self._registry.is_restored and self._storages.is_awaited([PRESET_STORAGE])
        return "the leader is reading the registry under shared_files_path" if is_restoring else ""

    def gauges(self) -> Iterator[Sample]:
        for group in list(self._index.catalog.groups):
            yield metric.GROUP_FILE_BYTES, group, "", self._storages.used_bytes(group)
        for storage in self._storages.listed:
            yield metric.STORAGE_AVAILABLE, storage.name, "", int(not self._storages.problem(storage.name))

    def warnings(self) -> list[str]:
        problems = ((storage, self._storages.problem(storage.name)) for storage in self._storages.listed)
        return [f"the storage {each.name} at {each.root_path} is unavailable: {why}" for each, why in problems if why]

    def may_have_blocks(self, uid: int) -> bool:
        return self._blocks.may_have_blocks(uid)

    def on_state(self) -> None:
        self._index.on_state()
        self._administration.on_state()
        for storage in [self._preset, *self._store.state.files.storages.values()]:
            if storage.name not in self._storages.by_name:
                self._storages.add(storage)

    def on_tick(self) -> None:
        self._storages.on_tick()
        self._registry.on_tick()
        self._administration.on_tick()
        self._blocks.on_tick()

    def end(self) -> None:
        self._storages.end()
