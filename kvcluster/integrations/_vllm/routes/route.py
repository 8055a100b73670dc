"""What the mover asks of a route. Each of its threads has one of its own."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.pages import Pages

# A batch of blocks, spec by spec. A table has a row of page numbers per block, and `NO_PAGE` for what is not to move.
Parts = list[tuple[Pages, Int64Array]]
# Fills the leading blocks of each part's buffers, and says how many.
Get = Callable[[list[Any]], int]


class Route(Protocol):
    """A fence marks the device's work that must come first."""

    def batch_bytes(self, job_bytes: int) -> int:
        """How much of a job to move at a time."""

    def read(self, batches: Iterable[Parts], fence: Any) -> Iterator[list[Any]]:
        """Each batch as a buffer for `Cache.write` per part. They are valid until the next batch is asked for."""

    def fill(self, parts: Parts, fence: Any, get: Get) -> int:
        """Begin to load leading blocks, and return how many. No page gets bytes that failed their checksum."""

    def wait(self) -> None:
        """Return once no page is being read or written. A job ends with this, also after an error."""
