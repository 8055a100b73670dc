"""The memory of a private cluster's actors over time."""

import time
from contextlib import suppress

import psutil

from kvcluster import Status
from kvcluster._workloads.replay.report import MemorySample
from kvcluster._workloads.testbed import serving_pools

_MAX_SAMPLES = 128
_FIRST_INTERVAL_S = 1.0


class MemoryLog:
    """Evenly spaced samples. When there are too many, every other one goes and the spacing doubles."""

    def __init__(self) -> None:
        self.samples: list[MemorySample] = []
        self._interval_s = _FIRST_INTERVAL_S
        self._start_s = self._due_s = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_s

    def sample(self, status: Status) -> None:
        """A sample is left out if one of its processes has just died."""
        self._due_s = time.monotonic() + self._interval_s
        with suppress(psutil.NoSuchProcess):
            pools = [psutil.Process(pool.pid).memory_info() for pool in serving_pools(status)]
            self.samples.append(
                MemorySample(
                    time_s=round(time.monotonic() - self._start_s, 1),
                    leader_bytes=psutil.Process(status.leader.pid).memory_info().rss,
                    # The arena is shared memory of a fixed size.
                    largest_pool_bytes=max((pool.rss - getattr(pool, "shared", 0) for pool in pools), default=0),
                )
            )
        if len(self.samples) > _MAX_SAMPLES:
            self.samples = self.samples[::2]
            self._interval_s *= 2
