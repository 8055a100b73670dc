"""When a removal from shared files is final."""

from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.consensus.state import Removal
from kvcluster._manager.context import Context
from kvcluster._manager.index import Index
from kvcluster._manager.serving.removals import Removals
from kvcluster._manager.tasks import Task
from kvcluster._tair.leader.home import Home
from kvcluster._tair.leader.storages import Storages
from kvcluster._tair.storage.mount import holder_id


class FileRemovals(Removals):
    def __init__(self, context: Context, index: Index, storages: Storages, home: Home) -> None:
        super().__init__(context, index, storages)
        self._storages, self._home = storages, home

    def _confirm(self, instance: ListedInstance, removal: Removal) -> Task[None]:
        storages = self._storages
        names = [
            name for name in self._election.state.files.storages_of(instance.group.name) if name in storages.by_name
        ]
        absent = set(map(holder_id, names)) - (yield from storages.sync(names))
        if absent or not self._home.is_restored:
            yield from self._record(removal, lambda _: absent)
            yield from self._home.save(must_succeed=True)
        # Unlike a pool, a file does not turn away those who come with a deposed leader's word.
        yield from self._context.wait_for_old_lease()
