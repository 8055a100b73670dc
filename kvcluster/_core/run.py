"""What the host of a manager or a pool hands to it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvcluster._core.group_secrets import SecretVersions
from kvcluster._core.settings.config import Config


class Store(Protocol):
    """A linearizable key-value store, private to one run of one cluster. Ray's GCS is the real one.

    Calls block for a bounded time, and raise `OSError` when the store cannot be reached. A failed write may
    still take effect.
    """

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...

    def put_if_absent(self, key: str, value: bytes) -> bool: ...

    def delete(self, key: str) -> None: ...

    def keys(self, prefix: str) -> list[str]: ...


@dataclass(frozen=True)
class Run:
    """One life of a cluster, from `up` to `down` or the end of its Ray."""

    run_id: str
    config: Config
    secret: str = field(repr=False)
    # What earlier runs with this admin secret have recorded.
    secret_versions: SecretVersions = field(default_factory=SecretVersions)
    # Records the versions for later runs. It blocks for a bounded time, and raises `OSError`.
    record_secret_versions: Callable[[SecretVersions], None] | None = None
    # Whether kvcluster made the secret, so that no earlier run has had it.
    is_secret_generated: bool = False


@dataclass(frozen=True)
class Node:
    """Where a process runs: Ray's id of the node, and the IP address to listen on and advertise."""

    node_id: str
    host: str
    # The process that restarts this node's services, if there is one.
    supervisor_pid: int = 0
