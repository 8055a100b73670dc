"""What writes and removals need of the places that hold blocks. A backend is a pool or a file storage."""

from collections.abc import Mapping
from typing import Any, Protocol

from kvcluster._core.types import Records
from kvcluster._manager.tasks import Task


class Backend(Protocol):
    """One connection to a pool or file storage. Reconnecting makes a new one, so writes opened on the old one fail."""

    @property
    def pool_id(self) -> str: ...

    @property
    def is_closed(self) -> bool: ...


class Backends(Protocol):
    @property
    def by_number(self) -> Mapping[int, Backend]:
        """Replaced rather than changed, so that an open write can keep the one that it began with."""

    def serving_ids(self) -> set[str]: ...

    def commit(self, by_number: Any, rows: Records, /) -> Task[Records]:
        """Have the backends of an earlier `by_number` store these rows. Returns the rows that they do not have."""

    def sync(self) -> Task[set[str]]:
        """Returns the ids of the backends that have durably applied all that was freed so far."""
