"""What the owner of a block tree asks of an eviction policy."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.types import Int32Array, Records


class Policy(Protocol):
    """Orders the live blocks of each queue for eviction.

    Calls take arrays of block ids, in which 0 stands for a position without a live block. A policy reads the
    tree's rows, and changes them only through `leave_parent`. It never evicts a block that `is_evictable` refuses,
    and it evicts a block that was just looked up last, so that a promised hit can still be loaded.
    """

    # Its own row for each block, zero until the block is known.
    links: Records

    def on_lookup(self, chain: Int32Array) -> None:
        """A query hit these blocks, in request order."""

    def on_write(self, chain: Int32Array) -> None:
        """A write named these blocks, in request order. Some may be new to the policy."""

    def on_load(self, blocks: Int32Array) -> None:
        """These blocks were found in a pool, oldest first. Nothing is known of their use."""

    def on_release(self, blocks: Int32Array) -> None:
        """These blocks have lost a hold, and may now be evictable."""

    def forget(self, blocks: Int32Array) -> None:
        """These distinct blocks are going, though not by eviction. Calls `leave_parent` for each."""

    def evict(self, queue: int, num_bytes: int, num_blocks: int) -> Int32Array:
        """Choose victims until both amounts are reached, and call `leave_parent` for each.

        One call may stop early to bound its time. It returns nothing only if nothing in the queue can go.
        """

    def heat(self, blocks: Int32Array) -> NDArray[np.float64]:
        """How much each of these live blocks is worth keeping. Only the order matters."""

    def worth(self, queue: int) -> float:
        """How much the queue's next victim is worth keeping. Only the order among queues matters."""
