"""Shared files as a part of a term. It exists only in a cluster with the gateway."""

from collections.abc import Iterator

from kvcluster._core.settings.shared_files import PRESET_STORAGE, preset_storage
from kvcluster._manager.context import Context
from kvcluster._manager.feature import Feature, Handlers, SlowHandlers
from kvcluster._manager.serving.replies import Replies
from kvcluster._metrics import definitions as metric
from kvcluster._metrics.tally import Sample
from kvcluster._tair import messages as f
from kvcluster._tair.leader.administration import Administration
from kvcluster._tair.leader.blocks import Blocks
from kvcluster._tair.leader.home import Home
from kvcluster._tair.leader.index import FileIndex
from kvcluster._tair.leader.storages import Storages


def shared_files(context: Context, replies: Replies) -> Feature:
    root_path = context.config.shared_files_path
    return SharedFiles(context, replies, root_path) if context.config.gateway and root_path else Feature()


class SharedFiles(Feature):
    def __init__(self, context: Context, replies: Replies, root_path: str) -> None:
        self._context = context
        self._preset = preset_storage(root_path)
        self._index = FileIndex(context)
        self._storages = storages = Storages(context, self._index)
        self._home = Home(context, storages)
        self._blocks = Blocks(context, replies, self._index, storages, self._home)
        self._administration = Administration(context, storages, self._home)
        storages.before_load = self._home.restore
        context.registry_savers.append(self._home.save)

    def handlers(self) -> Handlers:
        return {
            f.InFiles: self._blocks.on_request,
            f.ListGroupInstances: lambda _, request: self._administration.list_instances(request),
        }

    def slow_handlers(self) -> SlowHandlers:
        return {
            f.AddStorage: self._administration.add_storage,
            f.ListStorages: self._administration.list_storages,
            f.KeepInstance: self._administration.keep_instance,
            f.CreateFileGroup: self._administration.create_group,
            f.UpdateFileGroup: self._administration.update_group,
            f.GetFileGroup: self._administration.get_group,
        }

    def not_ready_reason(self) -> str:
        # An instance that was registered anew meanwhile would lose its blocks.
        is_restoring = not self._home.is_restored and self._storages.is_awaited([PRESET_STORAGE])
        return "the leader is reading the registry under shared_files_path" if is_restoring else ""

    def gauges(self) -> Iterator[Sample]:
        for group in list(self._index.catalog.groups):
            yield metric.GROUP_FILE_BYTES, group, "", self._storages.used_bytes(group)
        for storage in self._storages.listed:
            yield metric.STORAGE_AVAILABLE, storage.name, "", int(not self._storages.problem(storage.name))

    def warnings(self) -> list[str]:
        problems = ((storage, self._storages.problem(storage.name)) for storage in self._storages.listed)
        return [f"the storage {each.name} at {each.root_path} is unavailable: {why}" for each, why in problems if why]

    def keeps_alive(self, uid: int) -> bool:
        return self._blocks.may_have_blocks(uid)

    def on_state(self) -> None:
        self._index.on_state()
        self._administration.on_state()
        for storage in [self._preset, *self._context.election.state.files.storages.values()]:
            if storage.name not in self._storages.by_name:
                self._storages.add(storage)

    def on_tick(self) -> None:
        self._storages.on_tick()
        self._home.on_tick()
        self._administration.on_tick()
        self._blocks.on_tick()

    def end(self) -> None:
        self._storages.end()
