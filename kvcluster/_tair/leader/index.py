"""The index of the blocks in shared files: the pools' kind of index, with storages for pools."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from kvcluster._core.types import Int64Array, Records
from kvcluster._index.table import FIRST_QUEUE_USAGE
from kvcluster._manager.catalog import ListedGroup, ListedInstance
from kvcluster._manager.consensus.state import Group
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.index import Index
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._manager.telemetry.recorder import Recorder
from kvcluster._protocol.messages import KeysRequest

_MAX_VICTIMS = 256


class FileIndex(Index):
    def __init__(
        self,
        pool_index: Index,
        max_parts: int,
        store: StateStore,
        tasks: Tasks,
        recorder: Recorder,
        on_freed: Callable[[Records], None],
    ) -> None:
        self._pool_index, self._store, self._tasks = pool_index, store, tasks
        super().__init__("lru", max_parts)
        self.begin_term(pool_index.next_generation, on_freed, recorder.evicted)
        self._stored_groups: dict[str, Group] = {}
        self._groups: dict[str, Group] = {}

    @property
    def next_generation(self) -> int:
        """One count serves pools and files, since both kinds of removal are recorded together."""
        return self._pool_index.next_generation

    @next_generation.setter
    def next_generation(self, generation: int) -> None:
        self._pool_index.next_generation = generation

    def on_state(self) -> None:
        state = self._store.state
        if state.groups is not self._stored_groups:
            # A group's `quota_bytes` is its share of the pools.
            self._groups = {name: Group(key_hash=group.key_hash) for name, group in state.groups.items()}
            self._stored_groups = state.groups
        gone = self.catalog.update(replace(state, groups=self._groups))
        for instance in gone:
            self._tasks.start(self._sweep_out(instance))

    def _sweep_out(self, instance: ListedInstance) -> Task[None]:
        yield from self.sweep_out(instance)
        self.on_state()

    def target(self, request: KeysRequest) -> tuple[ListedInstance, Int64Array]:
        """Like `Catalog.target`. The use is also noted in the pools' catalog, which is where `Expiry` looks."""
        found = self.catalog.target(request)
        if listed := self._pool_index.catalog.by_uid.get(request.uid):
            listed.is_used = True
        return found

    def num_keys(self, instance: ListedInstance) -> int:
        return int(self.table.usage["num_blocks"][instance.number])

    def evict_to_watermark(self, group: ListedGroup, live_bytes: Callable[[str, str | None], int]) -> bool:
        """Evict one slice, if the group has reached its watermark. `live_bytes` takes a group and a kind."""
        num_keys = int(self.table.usage["num_blocks"][FIRST_QUEUE_USAGE + group.queue])
        if not num_keys:
            return False
        policy = self._store.state.files.policy_of(group.name)

        def excess(used: int, limit: int) -> int:
            return min(used, max(0, math.floor(used - policy.watermark * limit) + 1))

        capacities = [(None, policy.capacity_bytes), *policy.capacity_bytes_by_kind.items()]
        excess_bytes = max(excess(live_bytes(group.name, kind), capacity) for kind, capacity in capacities)
        excess_keys = excess(num_keys, policy.max_keys * group.num_instances)
        if not excess_bytes and not excess_keys:
            return False
        slice_bytes = min(excess_bytes, _MAX_VICTIMS * self.group_bytes(group.queue) // num_keys)
        return self._evict(group.queue, slice_bytes, min(excess_keys, _MAX_VICTIMS))
