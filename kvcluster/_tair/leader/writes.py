"""What a write to shared files adds to any write: the choice of a storage, quotas that refuse, and replicas."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from kvcluster._core.errors import ClientErrorCode, KVClusterError, invalid_argument
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import Int64Array, Records
from kvcluster._index.write_rules import NEEDS_ANY_LOCATION, NEVER_SKIPPED, NO_SPEC_SET
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.context import Context
from kvcluster._manager.index import Allocation, WriteRequest
from kvcluster._manager.serving.replies import Replies
from kvcluster._manager.serving.writes import Writes
from kvcluster._manager.tasks import Task
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import blob
from kvcluster._tair.leader.index import FileIndex
from kvcluster._tair.leader.storages import Storages
from kvcluster._tair.messages import Placed
from kvcluster._tair.storage.log import Batch
from kvcluster._tair.storage.mount import Mount

_MAX_REPLICAS = 16
# Replicas are counted part by part, in Python, while the leader serves nobody else.
_MAX_REPLICATED_PARTS = 8192


class _Grant(NamedTuple):
    places: m.Blob
    mount: Mount
    recorded_by: Batch


class FileWrites(Writes):
    def __init__(
        self,
        context: Context,
        replies: Replies,
        index: FileIndex,
        storages: Storages,
        locations: Callable[[int], list[m.InspectedLocation]],
    ) -> None:
        super().__init__(context, replies, index, storages)
        self._file_index, self._storages, self._locations = index, storages, locations
        self._grants: dict[str, _Grant] = {}
        self._min_replicas = 1

    def start_in_files(
        self, channel: Channel, request: m.StartWrite, instance: ListedInstance, keys: Int64Array, min_replicas: int
    ) -> Task[Placed]:
        if request.specs is not None:
            raise invalid_argument("a write to shared files names spec groups, not specs")
        if min_replicas > _MAX_REPLICAS or (
            min_replicas > 1 and len(keys) * instance.num_specs > _MAX_REPLICATED_PARTS
        ):
            raise invalid_argument(
                f"min_replica_count is limited to {_MAX_REPLICAS}, and above 1 to calls of {_MAX_REPLICATED_PARTS} "
                "keys times specs"
            )
        self._min_replicas = min_replicas
        self.start(channel, request, instance, keys)
        if request.write_id not in self._grants:
            return self._storages.placed(request.pools_version, 0, m.NO_BYTES)
        places, mount, batch = self._grants[request.write_id]
        is_recorded = yield from mount.log.wait_for(batch)
        if problem := batch.problems.get(instance.uid) if is_recorded else str(mount.error):
            if request.write_id in self._open:
                self._fail(request.write_id)
            raise KVClusterError(f"the storage {mount.storage.name!r} cannot take the write: {problem}")
        return self._storages.placed(request.pools_version, 0, places)

    def _plan(self, request: m.StartWrite, instance: ListedInstance, keys: Int64Array) -> WriteRequest:
        wanted = super()._plan(request, instance, keys)
        if self._min_replicas <= 1:
            return wanted
        seen = set()
        specs_by_location = cache(lambda block: [{spec for spec, _ in each.parts} for each in self._locations(block)])
        for position, block in enumerate(self._index.find(instance, keys).tolist()):
            spec_set = int(wanted.set_of_key[position])
            needed = set(np.flatnonzero(wanted.spec_sets[max(0, spec_set)]).tolist())
            needed = set() if wanted.skip_rule == NEEDS_ANY_LOCATION else needed
            num_replicas = sum(needed <= specs for specs in specs_by_location(block))
            if num_replicas >= self._min_replicas or (keys[position], spec_set) in seen:
                wanted.set_of_key[position] = NO_SPEC_SET
            seen.add((keys[position], spec_set))
        return wanted._replace(skip_rule=NEVER_SKIPPED)

    def _grant(
        self, channel: Channel, request: m.StartWrite, instance: ListedInstance, wanted: WriteRequest
    ) -> Allocation:
        choice = self._choose_storage(instance.group.name)
        wanted = wanted._replace(preferred_pool=choice.number if isinstance(choice, Mount) else NO_POOL)
        # Only the allocation shows whether there is anything to write, and a write of nothing is never refused.
        allocation = self._index.allocate(instance, wanted, self._context.reactor.wall_s())
        rows, entries, num_unplaced = allocation
        if len(rows) or num_unplaced:
            try:
                mount = self._admit(instance, choice, num_unplaced)
            except KVClusterError:
                self._index.drop_generations(instance, rows)
                raise
            batch = mount.grant(entries)
            self._grants[request.write_id] = _Grant(blob(self._storages.places(rows)), mount, batch)
        return allocation

    def _choose_storage(self, group: str) -> Mount | KVClusterError:
        policy, storages = self._context.election.state.files.policy_of(group), self._storages
        if (used_bytes := storages.used_bytes(group)) >= policy.capacity_bytes:
            return KVClusterError(
                f"group {group!r} has reached its quota: {used_bytes} of {policy.capacity_bytes} bytes"
            )
        usable, problems = [], {name: storages.problem(name) for name in policy.candidates}
        for mount in [storages.by_name[name] for name, problem in problems.items() if not problem]:
            kind = mount.storage.kind
            if storages.used_bytes(group, kind) >= policy.capacity_bytes_by_kind.get(kind, policy.capacity_bytes):
                problems[mount.storage.name] = f"the group has reached its quota for {kind}"
            elif kind == policy.preferred_kind:
                return mount
            elif policy.is_kind_required:
                problems[mount.storage.name] = f"the group takes only {policy.preferred_kind}"
            else:
                usable.append(mount)
        if usable:
            return usable[0]
        causes = "; ".join(f"{name!r}: {problem}" for name, problem in problems.items())
        return KVClusterError(
            f"no storage of group {group!r} can take the write ({causes:.2000})",
            ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST,
        )

    def _admit(self, instance: ListedInstance, choice: Mount | KVClusterError, num_unplaced: int) -> Mount:
        if isinstance(choice, KVClusterError):
            raise choice
        if num_unplaced:
            raise KVClusterError("no room for the write: the index has max_blocks parts, and none can be evicted")
        max_keys = self._context.election.state.files.policy_of(instance.group.name).max_keys
        if self._file_index.num_keys(instance) > max_keys:
            raise KVClusterError(f"the write would exceed the instance's max_key_count of {max_keys}")
        return choice

    def _reply(self, channel: Channel, request: m.StartWrite, rows: Records, num_unplaced: int) -> None:
        """`start_in_files` replies, once the manifest lists the files."""

    def _end(self, write_id: str) -> None:
        super()._end(write_id)
        self._grants.pop(write_id, None)
