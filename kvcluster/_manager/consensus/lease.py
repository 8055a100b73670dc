"""How long this manager may answer as the leader, and how long its predecessor still might."""

import math
from collections.abc import Callable

from kvcluster._manager.tasks import Task

# A leader answers only this long after it last confirmed that it has no successor.
LEASE_S = 2.0


class Lease:
    def __init__(self, now_s: Callable[[], float]) -> None:
        # Until then an earlier leader, cut off together with some pools, may still be answering.
        self.old_lease_end_s = -math.inf
        self._now_s, self.end_s = now_s, -math.inf

    def is_valid(self) -> bool:
        return self._now_s() < self.end_s

    def extend(self, confirmed_at_s: float) -> None:
        self.end_s = max(self.end_s, confirmed_at_s + LEASE_S)

    def note_predecessor(self) -> None:
        """Call it when a term begins that is not the run's first."""
        self.old_lease_end_s = self._now_s() + LEASE_S

    def wait_for_old_lease(self) -> Task[None]:
        if self._now_s() < self.old_lease_end_s:
            yield lambda: self._now_s() >= self.old_lease_end_s
