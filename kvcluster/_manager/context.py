"""What the parts of a leader's term share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from kvcluster._core.errors import KVClusterError
from kvcluster._core.settings.config import Config
from kvcluster._manager.consensus.election import Election
from kvcluster._manager.consensus.state import encode_state
from kvcluster._manager.index import Index
from kvcluster._manager.pools.links import Link, Links
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._manager.telemetry.recorder import Recorder
from kvcluster._net.interfaces import Reactor


@dataclass
class Context:
    config: Config
    epoch: int
    reactor: Reactor
    random: Random
    election: Election
    index: Index
    links: Links
    recorder: Recorder
    tasks: Tasks = field(default_factory=Tasks)
    # Until then an earlier leader, cut off together with some pools, may still be answering.
    old_lease_end_s: float = -math.inf
    # Each is told whether it must succeed.
    registry_savers: list[Callable[[bool], Task[None]]] = field(default_factory=list)
    is_restoring: Callable[[], bool] = lambda: False

    def wait_for_old_lease(self) -> Task[None]:
        if self.reactor.now_s() < self.old_lease_end_s:
            yield lambda: self.reactor.now_s() >= self.old_lease_end_s

    def save_registry(self, must_succeed: bool = False) -> Task[None]:
        """Have everything that outlives the store keep the state."""
        yield from self.save_state_in_pools(must_succeed)
        for keep in self.registry_savers:
            yield from keep(must_succeed)

    def save_state_in_pools(self, must_succeed: bool = False, only: Link | None = None) -> Task[None]:
        """Disk tiers outlive the store, so they keep the state that gives their blocks meaning."""
        if self.config.disk_path is not None:
            witnesses = yield from self.links.sync(encode_state(self.election.state), only)
            if must_succeed and not witnesses:
                raise KVClusterError("no pool could save the removal, so a restart of Ray might undo it; try again")
