"""Removing the instances that have stayed empty and idle."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from kvcluster._core.errors import KVClusterError
from kvcluster._manager.admin.registry import Registry
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.consensus.state import State
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import PoolConnections
from kvcluster._manager.tasks import Task

_LONGEST_INTERVAL_S = 60.0
_INSTANCES_PER_SLICE = 256
_MAX_REMOVALS_PER_CHANGE = 4


class _Idle(NamedTuple):
    since_s: float
    # The members that have been away all that time, and may come back with blocks of the instance.
    unseen_pools: frozenset[str]


class Expiry:
    """`check` is a periodic task. Idle time is not stored, so each term counts it from its own start."""

    def __init__(
        self,
        index: Index,
        pools: PoolConnections,
        registry: Registry,
        now_s: Callable[[], float],
        timeout_s: float,
        is_kept_alive: Callable[[int], bool],
    ) -> None:
        self._index, self._pools, self._registry = index, pools, registry
        self._now_s, self._timeout_s, self._is_kept_alive = now_s, timeout_s, is_kept_alive
        self._idle: dict[int, _Idle] = {}
        self.interval_s = min(_LONGEST_INTERVAL_S, timeout_s / 4)

    def check(self) -> Task[None]:
        instances = list(self._index.catalog.by_uid.values())
        earlier, self._idle = self._idle, {}
        for start in range(0, len(instances), _INSTANCES_PER_SLICE):
            self._note_idle(instances[start : start + _INSTANCES_PER_SLICE], earlier)
            yield None
        overdue = [instance for instance in instances if self._is_overdue(instance)]
        with contextlib.suppress(KVClusterError):
            for start in range(0, len(overdue), _MAX_REMOVALS_PER_CHANGE):
                yield from self._remove(overdue[start : start + _MAX_REMOVALS_PER_CHANGE])

    def _note_idle(self, instances: list[ListedInstance], earlier: dict[int, _Idle]) -> None:
        fresh = _Idle(self._now_s(), frozenset(self._pools.absent_members()))
        for instance in instances:
            if not self._is_alive(instance):
                since_s, unseen_pools = earlier.get(instance.uid, fresh)
                self._idle[instance.uid] = _Idle(since_s, unseen_pools & fresh.unseen_pools)
            instance.is_used = False

    def _is_alive(self, instance: ListedInstance) -> bool:
        has_blocks = bool(self._index.table.usage["used_bytes"][instance.number])
        return instance.is_used or has_blocks or self._is_kept_alive(instance.uid)

    def _is_overdue(self, instance: ListedInstance) -> bool:
        idle = self._idle.get(instance.uid)
        return idle is not None and not idle.unseen_pools and idle.since_s + self._timeout_s <= self._now_s()

    def _remove(self, instances: list[ListedInstance]) -> Task[None]:
        def edit(state: State) -> State:
            for instance in instances:
                if instance.uid in self._index.catalog.by_uid and not self._is_alive(instance):
                    state = state.without_instance(instance.definition.instance_id)
            return state

        return self._registry.change(edit)
