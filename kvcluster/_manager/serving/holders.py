"""What writes, look-ups and removals need of the places that hold blocks: pools, or shared-file storages."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from kvcluster._core.types import Records
from kvcluster._manager.tasks import Task


class Holder(Protocol):
    """One stay of a pool or storage. One that comes back is a new holder."""

    @property
    def pool_id(self) -> str: ...

    @property
    def is_closed(self) -> bool: ...


class Holders(Protocol):
    @property
    def by_number(self) -> Mapping[int, Holder]:
        """Replaced rather than changed, so that an open write can keep the one that it began with."""

    def serving(self) -> Sequence[Holder]: ...

    def commit(self, links: Any, rows: Records) -> Task[Records]:
        """Have the holders in `links`, an earlier `by_number`, store these rows. Returns those they do not have."""

    def sync(self) -> Task[set[str]]:
        """Returns the holders that have durably applied all that was freed so far."""
