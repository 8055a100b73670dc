"""What a write to shared files adds to any write: the choice of a storage, quotas that refuse, and replicas."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from kvcluster._core.errors import ClientErrorCode, KVClusterError, invalid_argument
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import Int64Array, Records
from kvcluster._index.write_rules import NEEDS_ANY_LOCATION, NEVER_SKIPPED, NO_SPEC_SET
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.index import NONE_AVOIDED, WriteRequest
from kvcluster._manager.serving.allocation import allocate, drop_rows, survey
from kvcluster._manager.serving.lookups import locations_of
from kvcluster._manager.serving.open_writes import OpenWrite, OpenWrites
from kvcluster._manager.serving.writes import plan_write
from kvcluster._manager.tasks import Task
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m
from kvcluster._tair.leader.index import FileIndex
from kvcluster._tair.leader.storages import Storages
from kvcluster._tair.messages import Placed
from kvcluster._tair.storage.log import Batch
from kvcluster._tair.storage.mount import Mount

_MAX_REPLICAS = 16
# Replicas are counted part by part, in Python, while the leader serves nobody else.
_MAX_REPLICATED_PARTS = 8192


@dataclass
class _Grant:
    """A write's files, and the batches of the manifest that list them."""

    mount: Mount
    places: bytearray = field(default_factory=bytearray)
    batches: list[Batch] = field(default_factory=list)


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
        starting, write_id = self._open.starting, request.write_id
        if write_id in starting:
            yield lambda: write_id not in starting
            self._index.catalog.with_uid(instance.uid)
        if (write := self._open.admit(channel, request, instance)) is None:
            check = self._open.note_starting(channel, write_id, instance)
            try:
                write = yield from self._allocate(request, instance, keys, min_replicas, check)
            finally:
                del starting[write_id]
        if (grant := write.grant) is None:
            return self._storages.placed(request.pools_version, 0, m.NO_BYTES)
        mount, is_recorded = grant.mount, (yield from grant.mount.log.wait_for(grant.batches[-1]))
        problems = [batch.problems[instance.uid] for batch in grant.batches if instance.uid in batch.problems]
        if problems or not is_recorded:
            self._open.fail(write_id)
            problem = problems[0] if is_recorded else mount.error
            raise KVClusterError(f"the storage {mount.storage.name!r} cannot take the write: {problem}")
        return self._storages.placed(request.pools_version, 0, grant.places)

    def _allocate(
        self,
        request: m.StartWrite,
        instance: ListedInstance,
        keys: Int64Array,
        min_replicas: int,
        check: Callable[[], None],
    ) -> Task[OpenWrite]:
        """A write of nothing is never refused. So one that no storage may take is allocated too, but in none."""
        index, max_keys = self._index, self._store.state.files.policy_of(instance.group.name).max_keys
        too_many_keys = KVClusterError(f"the write would exceed the instance's max_key_count of {max_keys}")
        wanted = plan_write(index, request, instance, keys, NO_POOL)._replace(avoided=~NONE_AVOIDED)
        if min_replicas > 1:
            wanted = self._without_replicated(wanted, instance, min_replicas)
        num_new_keys = 0
        if index.num_keys(instance) + len(keys) > max_keys:
            num_new_keys = (yield from survey(index, instance, wanted, check)).num_new_blocks
        choice, grant = self._choose_storage(instance.group.name), None
        if isinstance(choice, Mount) and index.num_keys(instance) + num_new_keys > max_keys:
            choice = too_many_keys
        if isinstance(choice, Mount):
            wanted, grant = wanted._replace(writer_pool=choice.number), _Grant(choice)
            wanted.avoided[choice.number] = False

        def make_files(rows: Records, entries: Records) -> None:
            """The places are taken at once, since a removal during a pause gives its slots to other writes."""
            if grant is not None and len(rows):
                grant.batches.append(grant.mount.grant(entries))
                grant.places += self._storages.places(rows).tobytes()

        rows, num_unplaced, last = yield from allocate(index, instance, wanted, self._wall_s(), make_files, check)
        if num_unplaced:
            no_room = "no room for the write: the index has max_blocks parts, and too few can be evicted"
            raise choice if isinstance(choice, KVClusterError) else KVClusterError(no_room)
        make_files(last.rows, last.entries)
        if len(rows) and index.num_keys(instance) > max_keys:
            yield from drop_rows(index, instance, rows)  # Another write has come between its slices.
            raise too_many_keys
        return self._open.add(request, instance, rows, 0, None, grant if len(rows) else None)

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
