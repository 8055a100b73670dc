"""The live optimizer: the sink that keeps the live curve."""

import threading
from collections.abc import Sequence

import numpy as np

from kvcluster._core.events import QUERY, Event
from kvcluster._publisher.live_curve import LiveCurve
from kvcluster.events._sink import Sink


class LiveOptimizer(Sink):
    event_types = frozenset((QUERY,))

    def __init__(self) -> None:
        self._curve = LiveCurve()
        self._lock = threading.Lock()
        # Compiling under the lock would keep `hit_rates` waiting.
        LiveCurve().add("", np.zeros(0, np.int64), 1, 1, 1)

    def send(self, event: Event) -> None:
        if not event.is_repeat and event.keys is not None:
            sizes = event.num_tokens or 0, event.block_size or 1, event.block_bytes or 1
            with self._lock:
                self._curve.add(event.source, event.keys, *sizes)

    def hit_rates(self, capacities_bytes: Sequence[float]) -> list[float]:
        """Any thread may ask. There are none before the first query."""
        with self._lock:
            return self._curve.hit_rates(capacities_bytes) if self._curve.num_queries else []
