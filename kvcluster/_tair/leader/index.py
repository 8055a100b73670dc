"""The index of the blocks in shared files: the pools' kind of index, with storages for pools."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from kvcluster._core.types import Int32Array
from kvcluster._index.removal import PartFilter
from kvcluster._index.table import FIRST_QUEUE_USAGE
from kvcluster._manager.catalog import ListedGroup, ListedInstance
from kvcluster._manager.consensus.state import Group
from kvcluster._manager.context import Context
from kvcluster._manager.index import Index
from kvcluster._manager.tasks import Task

_MAX_VICTIMS = 256


class FileIndex(Index):
    def __init__(self, context: Context) -> None:
        self._context = context
        super().__init__("lru", context.config.max_blocks, context.index.next_generation)
        self.on_evicting = self._record_eviction
        self._by_number: dict[int, ListedInstance] = {}
        self._num_instances: Counter[str] = Counter()

    @property
    def next_generation(self) -> int:
        """One count serves pools and files, since both kinds of removal are recorded together."""
        return self._context.index.next_generation

    @next_generation.setter
    def next_generation(self, generation: int) -> None:
        self._context.index.next_generation = generation

    def on_state(self) -> None:
        state = self._context.election.state
        # A group's `quota_bytes` is its share of the pools.
        groups = {name: Group(key_hash=group.key_hash) for name, group in state.groups.items()}
        gone = self.catalog.update(replace(state, groups=groups))
        self._by_number = {instance.number: instance for instance in self.catalog.by_uid.values()}
        self._num_instances = Counter(instance.group.name for instance in self._by_number.values())
        for instance in gone:
            self._context.tasks.start(self._sweep_out(instance))

    def _sweep_out(self, instance: ListedInstance) -> Task[None]:
        yield None
        yield from self.sweep(PartFilter(), instance)
        self.catalog.release(instance)
        self.on_state()

    def num_keys(self, instance: ListedInstance) -> int:
        return int(self.table.usage["num_blocks"][instance.number])

    def evict_to_watermark(self, group: ListedGroup, staying_bytes: Callable[[str, str | None], int]) -> bool:
        """Evict one slice, if the group has reached its watermark. `staying_bytes` takes a group and a kind."""
        num_keys = int(self.table.usage["num_blocks"][FIRST_QUEUE_USAGE + group.queue])
        if not num_keys:
            return False
        policy = self._context.election.state.files.policy_of(group.name)

        def excess(used: int, limit: int) -> int:
            return min(used, max(0, math.floor(used - policy.watermark * limit) + 1))

        capacities = [(None, policy.capacity_bytes), *policy.capacity_bytes_by_kind.items()]
        excess_bytes = max(excess(staying_bytes(group.name, kind), capacity) for kind, capacity in capacities)
        excess_keys = excess(num_keys, policy.max_keys * self._num_instances[group.name])
        if not excess_bytes and not excess_keys:
            return False
        slice_bytes = min(excess_bytes, _MAX_VICTIMS * self.group_bytes(group.queue) // num_keys)
        return self._evict(group.queue, slice_bytes, min(excess_keys, _MAX_VICTIMS))

    def _record_eviction(self, victims: Int32Array) -> None:
        blocks = self.table.tree.blocks
        keys, numbers = blocks["key"][victims], blocks["instance"][victims]
        for number in np.unique(numbers).tolist():
            if instance := self._by_number.get(number):
                self._context.recorder.evicted(instance, keys[numbers == number])
