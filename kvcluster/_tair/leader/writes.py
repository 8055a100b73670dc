"""What a write to shared files adds to any write: the choice of a storage, quotas that refuse, and replicas."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from kvcluster._core.errors import ClientErrorCode, KVClusterError, invalid_argument
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import Int64Array
from kvcluster._index.write_rules import NEEDS_ANY_LOCATION, NEVER_SKIPPED, NO_SPEC_SET
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.index import WriteRequest
from kvcluster._manager.serving.lookups import locations_of
from kvcluster._manager.serving.open_writes import OpenWrite, OpenWrites
from kvcluster._manager.serving.writes import plan_write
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


class FileWrites:
    def __init__(
        self,
        index: FileIndex,
        storages: Storages,
        open_writes: OpenWrites,
        store: StateStore,
        wall_s: Callable[[], float],
    ) -> None:
        self._index, self._storages, self._open, self._store, self._wall_s = index, storages, open_writes, store, wall_s

    def start(
        self, channel: Channel, request: m.StartWrite, instance: ListedInstance, keys: Int64Array, min_replicas: int
    ) -> Task[Placed]:
        """The reply waits until the storage's manifest lists the files."""
        if min_replicas > _MAX_REPLICAS or (
            min_replicas > 1 and len(keys) * instance.num_specs > _MAX_REPLICATED_PARTS
        ):
            raise invalid_argument(
                f"min_replica_count is limited to {_MAX_REPLICAS}, and above 1 to calls of {_MAX_REPLICATED_PARTS} "
                "keys times specs"
            )
        write = self._open.admit(channel, request, instance) or self._allocate(request, instance, keys, min_replicas)
        if write.grant is None:
            return self._storages.placed(request.pools_version, 0, m.NO_BYTES)
        places, mount, batch = write.grant
        is_recorded = yield from mount.log.wait_for(batch)
        if problem := batch.problems.get(instance.uid) if is_recorded else str(mount.error):
            self._open.fail(request.write_id)
            raise KVClusterError(f"the storage {mount.storage.name!r} cannot take the write: {problem}")
        return self._storages.placed(request.pools_version, 0, places)

    def _allocate(
        self, request: m.StartWrite, instance: ListedInstance, keys: Int64Array, min_replicas: int
    ) -> OpenWrite:
        choice = self._choose_storage(instance.group.name)
        wanted = plan_write(
            self._index, request, instance, keys, choice.number if isinstance(choice, Mount) else NO_POOL
        )
        if min_replicas > 1:
            wanted = self._without_replicated(wanted, instance, min_replicas)
        # Only the allocation shows whether there is anything to write, and a write of nothing is never refused.
        # One batch of the manifest must list all files before any can be freed, so the slices follow without a pause.
        wall_s, grant = self._wall_s(), None
        slices = [self._index.allocate(instance, wanted, wall_s)]
        while not (num_unplaced := slices[-1].num_unplaced) and slices[-1].stop < len(keys):
            slices.append(self._index.allocate(instance, wanted, wall_s, slices[-1]))
        rows, entries = (np.concatenate(arrays) for arrays in zip(*(each[:2] for each in slices), strict=True))
        if len(rows) or num_unplaced:
            try:
                mount = self._admit(instance, choice, num_unplaced)
            except KVClusterError:
                self._index.drop_generations(instance, rows)
                raise
            batch = mount.grant(entries)
            grant = _Grant(blob(self._storages.places(rows)), mount, batch)
        return self._open.add(request, instance, rows, 0, None, grant)

    def _without_replicated(self, wanted: WriteRequest, instance: ListedInstance, min_replicas: int) -> WriteRequest:
        """Leave out the blocks that have enough locations, and write all others even if they have some."""
        keys, locations = wanted.keys, partial(locations_of, self._index, self._storages)
        seen = set()
        specs_by_location = cache(lambda block: [{spec for spec, _ in each.parts} for each in locations(block)])
        for position, block in enumerate(self._index.find(instance, keys).tolist()):
            spec_set = int(wanted.set_of_key[position])
            needed = set(np.flatnonzero(wanted.spec_sets[max(0, spec_set)]).tolist())
            needed = set() if wanted.skip_rule == NEEDS_ANY_LOCATION else needed
            num_replicas = sum(needed <= specs for specs in specs_by_location(block))
            if num_replicas >= min_replicas or (keys[position], spec_set) in seen:
                wanted.set_of_key[position] = NO_SPEC_SET
            seen.add((keys[position], spec_set))
        return wanted._replace(skip_rule=NEVER_SKIPPED)

    def _choose_storage(self, group: str) -> Mount | KVClusterError:
        policy, storages = self._store.state.files.policy_of(group), self._storages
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
        max_keys = self._store.state.files.policy_of(instance.group.name).max_keys
        if self._index.num_keys(instance) > max_keys:
            raise KVClusterError(f"the write would exceed the instance's max_key_count of {max_keys}")
        return choice
