"""The pools that have announced themselves in the GCS. Standbys follow them too, so a new term can dial at once."""

from collections.abc import Container, Iterable
from functools import partial

from kvcluster._core.announcements import Announcement, announced_live_nodes, announced_pools, withdraw_pool
from kvcluster._core.run import Store
from kvcluster._net.interfaces import Reactor


class PoolDiscovery:
    def __init__(self, gcs: Store, reactor: Reactor, has_disks: bool) -> None:
        # The pools to dial: those announced at the last poll, except for the ones that were serving then.
        self.pools: list[Announcement] = []
        # The nodes that should have a pool, as of the last poll. None if nobody says, or if pools have no disk.
        self.live_nodes: set[str] | None = None
        self._gcs, self._reactor, self._has_disks = gcs, reactor, has_disks

    def read(self, serving_ids: Container[str]) -> tuple[set[str] | None, list[Announcement]]:
        """Returns the arguments for `update`. Blocks."""
        return announced_live_nodes(self._gcs) if self._has_disks else None, announced_pools(self._gcs, serving_ids)

    def update(self, live_nodes: set[str] | None, pools: list[Announcement]) -> None:
        self.live_nodes, self.pools = live_nodes, pools

    def add(self, pools: Iterable[Announcement]) -> None:
        """List pools that no longer serve, without waiting for the next poll."""
        self.pools = [*self.pools, *pools]

    def withdraw(self, pool_ids: set[str]) -> None:
        """Stop looking for these pools. One that is alive after all announces itself again."""
        for pool_id in sorted(pool_ids):
            self._reactor.offload(partial(withdraw_pool, self._gcs, pool_id), lambda _: None, lambda _: None)
