"""Look-ups on a thread of their own, so that no state of the cluster can hold the scheduler."""

import queue
import threading
from concurrent.futures import Future, wait

import numpy as np

import kvcluster
from kvcluster._contract.types import Int64Array

_PROBE_INTERVAL_S = 0.25
_FIRST_PROBE_S = 1.0
_PROBE_KEYS = np.zeros(1, np.int64)

# How many leading blocks are cached, or None if the cluster did not say.
Answer = Future[int | None]


class Lookups:
    """The queue holds at most one look-up per request, and takes none while the cluster is down."""

    def __init__(self, cache: "kvcluster.Cache") -> None:
        self._cache = cache
        self._queue: queue.SimpleQueue[tuple[Answer, Int64Array, int, bool] | None] = queue.SimpleQueue()
        self.is_up = True
        threading.Thread(target=self._serve, name="kvcluster-lookups", daemon=True).start()
        if wait([self.ask(_PROBE_KEYS, 0, is_repeat=True)], _FIRST_PROBE_S).not_done:
            self.suspect()

    def ask(self, keys: Int64Array, num_tokens: int, is_repeat: bool) -> Answer:
        answer: Answer = Future()
        if self.is_up:
            self._queue.put((answer, keys, num_tokens, is_repeat))
        else:
            answer.set_result(None)
        return answer

    def suspect(self) -> None:
        """An answer is overdue. Until the next one comes, nobody waits."""
        self.is_up = False

    def close(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        with self._cache:
            while True:
                try:
                    item = self._queue.get(timeout=_PROBE_INTERVAL_S)
                except queue.Empty:
                    if not self.is_up:
                        self._match(_PROBE_KEYS)
                    continue
                if item is None:
                    return
                answer, keys, num_tokens, is_repeat = item
                answer.set_result(self._match(keys, num_tokens, is_repeat) if self.is_up else None)

    def _match(self, keys: Int64Array, num_tokens: int = 0, is_repeat: bool = True) -> int | None:
        num_faults = self._cache.counters.num_faults
        num_hits = self._cache.match(keys, num_tokens=num_tokens, is_repeat=is_repeat)
        self.is_up = is_answered = self._cache.counters.num_faults == num_faults
        return num_hits if is_answered else None
