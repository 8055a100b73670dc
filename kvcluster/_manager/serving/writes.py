"""Starting a write to the pools: `Cache`'s put, or the two-phase write of the `Stub`. `open_writes.py` ends both."""

from collections.abc import Callable

import numpy as np

from kvcluster._core.errors import ClientErrorCode, KVClusterError, invalid_argument
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import Int64Array, Records
from kvcluster._index import write_rules
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.index import Allocation, Index, WriteRequest
from kvcluster._manager.pools.connections import PoolConnections
from kvcluster._manager.serving.lookups import check_num_parts
from kvcluster._manager.serving.open_writes import OpenWrites
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import blob


class Writes:
    def __init__(
        self, index: Index, pools: PoolConnections, open_writes: OpenWrites, wall_s: Callable[[], float]
    ) -> None:
        self._index, self._pools, self._open, self._wall_s = index, pools, open_writes, wall_s

    def start_put(self, channel: Channel, request: m.StartPut) -> None:
        """A put gets the missing specs of as many leading blocks as there is room for."""
        instance, keys = self._index.catalog.target(request)
        if repeated := self._open.admit(channel, request, instance):
            self._reply(channel, request, repeated.rows, repeated.grant)
            return
        wanted = _plan_put(request, instance, keys, self._pools.number_on_node.get(request.node_id, NO_POOL))
        self._grant(channel, request, instance, self._index.allocate(instance, wanted, self._wall_s()), owner=channel)

    def start_write(self, channel: Channel, request: m.StartWrite) -> None:
        """A two-phase write gets all of its missing blocks, or fails."""
        instance, keys = self._index.catalog.target(request)
        if repeated := self._open.admit(channel, request, instance):
            self._reply(channel, request, repeated.rows, repeated.grant)
            return
        wanted = plan_write(
            self._index, request, instance, keys, self._pools.number_on_node.get(request.node_id, NO_POOL)
        )
        allocation = self._index.allocate(instance, wanted, self._wall_s())
        if allocation.num_unplaced and not self._pools.serving():
            raise KVClusterError("no pool can take the write", ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST)
        if allocation.num_unplaced:
            raise KVClusterError(
                f"no room for the write in group {instance.group.name!r}: it is larger than the quota or the pools, or "
                "the space is pinned, being written or within other groups' quotas"
            )
        self._grant(channel, request, instance, allocation, owner=None)

    def _grant(
        self,
        channel: Channel,
        request: m.StartPut | m.StartWrite,
        instance: ListedInstance,
        allocation: Allocation,
        owner: Channel | None,
    ) -> None:
        rows, entries, num_unplaced = allocation
        # The client hears first and prepares its bytes meanwhile. A pool waits for a grant that is behind its writer.
        self._reply(channel, request, rows, num_unplaced)
        if len(rows):
            self._pools.flush(rows, entries)
        self._open.add(request, instance, allocation, owner, grant=num_unplaced)

    def _reply(self, channel: Channel, request: m.StartPut | m.StartWrite, rows: Records, num_unplaced: int) -> None:
        channel.send(self._pools.located(request.pools_version, blob(rows), num_unplaced=num_unplaced))


def _plan_put(request: m.StartPut, instance: ListedInstance, keys: Int64Array, preferred_pool: int) -> WriteRequest:
    specs, spec_sets, set_of_key = (
        instance.spec_numbers(request.specs),
        instance.spec_sets,
        np.zeros(len(keys), np.int32),
    )
    if len(specs) < instance.num_specs:
        spec_sets = np.zeros((1, instance.num_specs), np.bool_)
        spec_sets[0, specs] = True
    if request.offset > 0:
        set_of_key[: request.offset] = write_rules.NO_SPEC_SET
    max_parts = max(0, len(keys) - max(0, request.offset)) * len(specs)
    check_num_parts(max_parts)
    return WriteRequest(keys, spec_sets, set_of_key, write_rules.NEEDS_EACH_SPEC, max_parts, preferred_pool, True)


def plan_write(
    index: Index, request: m.StartWrite, instance: ListedInstance, keys: Int64Array, preferred_pool: int
) -> WriteRequest:
    """Each key takes the specs of its spec group, or all specs if the write names no groups."""
    skip_rule, set_of_key = write_rules.NEEDS_ANY_LOCATION, np.zeros(len(keys), np.int32)
    if names := request.spec_groups:
        if len(names) != len(keys):
            raise KVClusterError(f"got {len(names)} location_spec_group_names for {len(keys)} keys")
        if unknown := set(names) - instance.set_of_spec_group.keys() - {""}:
            raise invalid_argument(f"unknown spec group {min(unknown)!r:.600}")
        skip_rule = write_rules.NEEDS_ONE_LOCATION
        set_of_key[:] = [instance.set_of_spec_group.get(name, write_rules.UNWRITABLE) for name in names]
        unnamed = index.find(instance, keys[set_of_key == write_rules.UNWRITABLE])
        if not index.table.tree.blocks["num_bytes"][unnamed].all():
            raise KVClusterError("a block that must be written has an empty spec group name")
    max_parts = len(keys) * instance.num_specs
    check_num_parts(max_parts)
    return WriteRequest(keys, instance.spec_sets, set_of_key, skip_rule, max_parts, preferred_pool, False)
