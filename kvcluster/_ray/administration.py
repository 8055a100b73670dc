"""The administrative methods of `Cluster`."""

from abc import ABC, abstractmethod

from pydantic import ValidationError

from kvcluster._client.admin import Admin
from kvcluster._contract.config import GroupConfig, KeyHash, describe_invalid


class Administration(ABC):
    def set_group(self, name: str, quota_bytes: int | str | None = None, key_hash: KeyHash = "sha256") -> None:
        """Create an instance group, or replace its settings."""
        try:
            group = GroupConfig.model_validate({"quota_bytes": quota_bytes, "key_hash": key_hash})
        except ValidationError as error:
            raise ValueError(f"invalid group: {describe_invalid(error)}") from None
        self._running_admin().set_group(name, group)

    def remove_group(self, name: str) -> None:
        self._running_admin().remove_group(name)

    def remove_instance(self, instance_id: str) -> None:
        """Remove an instance and all of its blocks."""
        self._running_admin().remove_instance(instance_id)

    @abstractmethod
    def _running_admin(self) -> Admin: ...
