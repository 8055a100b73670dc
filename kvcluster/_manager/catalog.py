"""The registry's groups and instances, under the small numbers that the block table knows them by."""

from dataclasses import dataclass

import numpy as np

from kvcluster._core import limits
from kvcluster._core.errors import ClientErrorCode, KVClusterError, invalid_argument
from kvcluster._core.types import Int32Array, Int64Array, Records
from kvcluster._index.table import Table
from kvcluster._index.writes import instances_of
from kvcluster._manager.consensus.state import Instance, State
from kvcluster._protocol.messages import Blob, KeysRequest, array


@dataclass
class ListedGroup:
    name: str
    queue: int
    quota_bytes: int | None
    key_hash: str


class ListedInstance:
    def __init__(self, instance: Instance, number: int, group: ListedGroup) -> None:
        self.uid, self.definition, self.number, self.group = instance.uid, instance.definition, number, group
        self.own_id = instance.name_in_group[1]
        # Set by any call about the instance, and cleared by `Expiry`.
        self.is_used = True
        self.was_trimmed = False
        names = [name for name, _ in self.definition.specs]
        self.spec_bytes = [num_bytes for _, num_bytes in self.definition.specs]
        self.num_specs, self.max_spec_bytes = len(names), max(self.spec_bytes)
        # Row 0 has every spec, and each spec group has a row after that.
        spec_groups, number_of = self.definition.spec_groups, {name: spec for spec, name in enumerate(names)}
        self.spec_sets = np.zeros((1 + len(spec_groups), len(names)), np.bool_)
        for row, members in enumerate([names, *(members for _, members in spec_groups)]):
            self.spec_sets[row, [number_of[name] for name in members]] = True
        self.set_of_spec_group = {name: row for row, (name, _) in enumerate(spec_groups, 1)}
        self._every_spec = list(range(len(names)))
        self._every_spec_number = np.array(self._every_spec, np.int32)

    def id_for(self, group: str) -> str:
        """The id by which that group's secret knows the instance, or without a group the admin secret."""
        return self.own_id if group else self.definition.instance_id

    def spec_numbers(self, specs: list[int]) -> Int32Array:
        if specs == self._every_spec:
            return self._every_spec_number
        if len(set(specs).intersection(self._every_spec)) < len(specs):
            raise invalid_argument("the request names a spec twice, or one that the instance does not have")
        return np.array(specs, np.int32)


def unknown_instance(instance_id: str) -> KVClusterError:
    return KVClusterError(
        f"instance {instance_id!r:.600} is not registered", ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST
    )


def checked_keys(data: Blob) -> Int64Array:
    keys = array(data, np.int64)
    if len(keys) > limits.MAX_KEYS_PER_CALL:
        raise invalid_argument(f"a call is limited to {limits.MAX_KEYS_PER_CALL} keys, got {len(keys)}")
    return keys


class Catalog:
    def __init__(self, table: Table) -> None:
        self.groups: dict[str, ListedGroup] = {}
        self.by_id: dict[str, ListedInstance] = {}
        self.by_uid: dict[int, ListedInstance] = {}
        self.by_number: dict[int, ListedInstance] = {}
        # By group, and the id by which the group's secret knows it.
        self.by_own_id: dict[tuple[str, str], ListedInstance] = {}
        self.queue_of_instance = np.zeros(limits.MAX_INSTANCES + 1, np.int32)
        self.num_evicted = [0] * limits.MAX_GROUPS
        # Negative for a group without a quota.
        self.quota_of_queue = np.full(limits.MAX_GROUPS, -1, np.int64)
        self._spec_bytes = table.spec_bytes
        self._free_numbers = list(range(limits.MAX_INSTANCES, 0, -1))
        self._free_queues = list(range(limits.MAX_GROUPS))[::-1]
        self._sort_uids()

    def named(self, instance_id: str, for_group: str = "") -> ListedInstance:
        instance = self.by_own_id.get((for_group, instance_id)) if for_group else self.by_id.get(instance_id)
        if instance is None:
            raise unknown_instance(instance_id)
        return instance

    def with_uid(self, uid: int) -> ListedInstance:
        instance = self.by_uid.get(uid)
        if instance is None:
            raise KVClusterError("the instance has been removed", ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST)
        return instance

    def target(self, request: KeysRequest) -> tuple[ListedInstance, Int64Array]:
        """The instance and the keys that a request is about. The instance then counts as used."""
        instance = self.with_uid(request.uid)
        instance.is_used = True
        if not request.keys and request.num_tokens <= 0:
            raise invalid_argument("keys and tokens are both empty")
        return instance, checked_keys(request.keys)

    def update(self, state: State) -> list[ListedInstance]:
        """Follow the state. Returns the instances that have gone, whose numbers stay taken until `release`."""
        uids = state.uids
        gone = [self.by_uid.pop(uid) for uid in list(self.by_uid) if uid not in uids]
        for instance in gone:
            del self.by_id[instance.definition.instance_id]
        for name in [name for name in self.groups if name not in state.groups]:
            self._free_queues.insert(0, self.groups.pop(name).queue)
        for name, group in state.groups.items():
            if name not in self.groups:
                self.groups[name] = ListedGroup(name, self._free_queues.pop(), None, "")
                self.num_evicted[self.groups[name].queue] = 0
            self.groups[name].quota_bytes, self.groups[name].key_hash = group.quota_bytes, group.key_hash
            quota_bytes = -1 if group.quota_bytes is None else min(group.quota_bytes, 1 << 62)
            self.quota_of_queue[self.groups[name].queue] = quota_bytes
        for instance_id, stored in state.instances.items():
            if stored.uid not in self.by_uid and self._free_numbers:
                listed = ListedInstance(stored, self._free_numbers.pop(), self.groups[stored.definition.group])
                self.by_id[instance_id] = self.by_uid[stored.uid] = listed
                self.queue_of_instance[listed.number] = listed.group.queue
                sizes = self._spec_bytes[listed.number * limits.MAX_SPECS :][: limits.MAX_SPECS]
                sizes[: listed.num_specs], sizes[listed.num_specs :] = listed.spec_bytes, 0
        self.by_own_id = {(each.group.name, each.own_id): each for each in self.by_uid.values()}
        self.by_number = {each.number: each for each in self.by_uid.values()}
        self._sort_uids()
        return gone

    def release(self, instance: ListedInstance) -> None:
        self._free_numbers.insert(0, instance.number)

    def numbers_of(self, entries: Records) -> Int32Array:
        """Each entry's instance number, or 0 if it is not a part that a registered instance could have."""
        return instances_of(entries, self._sorted_uids, self._numbers_by_uid, self._spec_bytes)

    def _sort_uids(self) -> None:
        uids = sorted(self.by_uid)
        self._sorted_uids = np.array([*uids, (1 << 63) - 1], np.int64)
        self._numbers_by_uid = np.array([*(self.by_uid[uid].number for uid in uids), 0], np.int32)
