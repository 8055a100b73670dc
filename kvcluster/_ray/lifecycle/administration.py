"""The administrative methods of `Cluster`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import EllipsisType

from kvcluster._client.admin import drains
from kvcluster._client.admin.admin import Admin
from kvcluster._client.admin.explanation import Explanation
from kvcluster._core.identity import Difference
from kvcluster._core.settings.config import KeyHash
from kvcluster._core.status import GroupStatus, InstanceStatus, ManagerStatus, PinStatus
from kvcluster._core.types import Integers
from kvcluster._tair.trim import trim_everywhere


class Administration(ABC):
    def list_groups(self) -> list[GroupStatus]:
        return self._running_admin().status().groups

    def set_group(
        self,
        group: str,
        *,
        quota_bytes: int | str | EllipsisType | None = ...,
        key_hash: KeyHash | None = None,
        secret_version: int = 0,
    ) -> GroupStatus:
        """Create a group, or change it. What is not given stays as it is, and a quota of None lifts the quota.

        The version of its secret only ever rises.
        """
        return self._running_admin().change_group(group, quota_bytes, key_hash, secret_version)

    def rotate_secret(self, group: str) -> str:
        """End a group's secret, also on the connections that are open, and return its new one."""
        return self._running_admin().rotate_secret(group)

    def remove_group(self, group: str) -> None:
        """Remove a group that has no instances, and end its secret."""
        self._running_admin().remove_group(group)

    def list_instances(self, group: str | None = None) -> list[InstanceStatus]:
        return self._running_admin().instances(group)

    def trim_instance(self, instance_id: str, *, begin_s: float | None = None, end_s: float | None = None) -> None:
        """Remove an instance's blocks: all, or those written from `begin_s` and before `end_s`, since 1970."""
        trim_everywhere(self._running_admin(), instance_id, begin_s, end_s)

    def remove_instance(self, instance_id: str) -> None:
        """Remove an instance and all of its blocks."""
        self._running_admin().remove_instance(instance_id)

    def list_pins(self, group: str | None = None) -> list[PinStatus]:
        return self._running_admin().pins(group)

    def pin(
        self,
        instance_id: str,
        ttl_s: float,
        *,
        tokens: Integers | None = None,
        keys: Integers | None = None,
        salt: str | bytes | None = None,
        extra_keys: Mapping[int, bytes] | None = None,
    ) -> int:
        """Keep a prefix from eviction for a time. Returns its last key, by which the pin is known."""
        return self._running_admin().pin(instance_id, ttl_s, keys, tokens, salt, extra_keys)

    def renew_pins(self, instance_id: str, ttl_s: float, *, last_key: int | None = None) -> int:
        """Give an instance's pins, or the one with this last key, a new time limit. Returns how many there were."""
        return self._running_admin().renew_pins(instance_id, ttl_s, last_key)

    def unpin(self, instance_id: str, *, last_key: int | None = None) -> int:
        """End an instance's pins, or the one with this last key. Returns how many there were."""
        return self._running_admin().change_pins(instance_id, last_key, 0)

    def hand_over(self, *, to: str | None = None) -> ManagerStatus:
        """Have the standby of that name, or any, take over from the leader. Returns the new leader once it serves."""
        return self._running_admin().hand_over(to)

    def drain(self, node: str, *, timeout_s: float = drains.DEFAULT_TIMEOUT_S) -> drains.DrainReport:
        """Stop placing blocks on a node, move its blocks to the other pools, hottest first, and move the leader off it.

        `node` is a Ray node id, a prefix of one, or the node's address. Blocks that did not move stay readable.
        """
        return drains.drain(self._running_admin(), node, timeout_s)

    def undrain(self, node: str) -> None:
        """Stop a drain, and place blocks on the node again. Those that have moved stay where they are."""
        drains.undrain(self._running_admin(), node)

    def explain(
        self,
        instance_id: str,
        *,
        tokens: Integers | None = None,
        keys: Integers | None = None,
        salt: str | bytes | None = None,
        extra_keys: Mapping[int, bytes] | None = None,
    ) -> Explanation:
        """Where and why a prefix stops hitting. It changes neither recency nor hit figures."""
        return self._running_admin().explain(instance_id, keys, tokens, salt, extra_keys)

    def compare_instances(self, first_id: str, second_id: str) -> list[Difference]:
        """The identity fields that keep two instances from being one. None differ if only their ids do."""
        return self._running_admin().compare_instances(first_id, second_id)

    @abstractmethod
    def _running_admin(self) -> Admin: ...
