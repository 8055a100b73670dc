"""What the leader knows of why a prefix stops hitting. It only reads, so recency and hit figures stay as they are."""

from collections.abc import Callable

import numpy as np

from kvcluster._core.types import Int64Array
from kvcluster._manager.catalog import ListedInstance, checked_keys
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import PoolConnections
from kvcluster._manager.serving.lookups import NOTHING_SKIPPED, find_restorable
from kvcluster._manager.tasks import Task
from kvcluster._protocol.admin_messages import Explain, Explained

_MAX_OTHER_INSTANCES = 8
_INSTANCES_PER_SLICE = 64
_KEYS_PER_SLICE = 8192


class Explanations:
    def __init__(self, index: Index, pools: PoolConnections, has_blocks_elsewhere: Callable[[int], bool]) -> None:
        self._index, self._pools, self._has_blocks_elsewhere = index, pools, has_blocks_elsewhere

    def explain(self, request: Explain) -> Task[Explained]:
        instance = self._index.catalog.named(request.instance_id, request.for_group)
        keys = checked_keys(request.keys)
        is_hit = np.zeros(len(keys), np.bool_)
        for start in range(0, len(keys), _KEYS_PER_SLICE):
            if start:
                yield None
                self._index.catalog.with_uid(instance.uid)  # Once it has gone, its number may be another instance's.
            blocks = self._index.find(instance, keys[start : start + _KEYS_PER_SLICE])
            num_specs = self._index.table.tree.blocks["num_serving_specs"][blocks]
            is_hit[start : start + _KEYS_PER_SLICE] = num_specs >= max(1, instance.num_dense_specs)
        num_hits, num_shared = yield from find_restorable(self._index, instance, keys, NOTHING_SKIPPED)
        first_miss = int(self._index.find(instance, keys[num_hits:][:1])[0]) if num_hits < len(keys) else 0
        stored, being_written = self._specs_of(instance, first_miss)
        reply = Explained(
            listed_id=instance.definition.instance_id,
            num_hits=num_hits,
            num_unrestorable=num_shared - num_hits,
            num_cached_later=int(np.count_nonzero(is_hit[num_hits:])),
            stored_specs=stored,
            specs_being_written=being_written,
            other_instances=[],
            num_absent_pools=len(self._pools.absent_members()),
            was_trimmed=instance.was_trimmed,
            has_blocks_elsewhere=self._has_blocks_elsewhere(instance.uid),
        )
        if num_hits < len(keys):
            reply.other_instances = yield from self._others_with(keys[num_hits:][:1], instance, request.for_group)
        return reply

    def _specs_of(self, instance: ListedInstance, block: int) -> tuple[list[str], list[str]]:
        """The names of a block's specs that are stored, and of the others that are being written."""
        parts, specs = self._index.table.parts[list(self._index.parts_of(block))], instance.definition.specs
        listed = {specs[part["spec"]][0] for part in parts}
        stored = {specs[part["spec"]][0] for part in parts if part["is_serving"]}
        return sorted(stored), sorted(listed - stored)

    def _others_with(self, key: Int64Array, instance: ListedInstance, for_group: str) -> Task[list[str]]:
        by_uid, names = self._index.catalog.by_uid, []
        others = [each for each in by_uid.values() if each is not instance and for_group in ("", each.group.name)]
        for count, other in enumerate(others, 1):
            block = self._index.find(other, key)[0]
            if other.uid in by_uid and self._index.table.tree.blocks["num_serving_specs"][block]:
                names.append(other.id_for(for_group))
            if len(names) == _MAX_OTHER_INSTANCES:
                break
            if not count % _INSTANCES_PER_SLICE:
                yield None
        return names
