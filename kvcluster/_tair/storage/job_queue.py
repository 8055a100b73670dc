"""Blocking jobs on a file system that may hang."""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from kvcluster._manager.tasks import Task
from kvcluster._net.interfaces import TICK_S, Reactor

_Result = TypeVar("_Result")
HANG_TIMEOUT_S = 5.0


class JobQueue:
    """Runs jobs in order, on one thread at most. The first that fails or hangs ends the queue."""

    def __init__(self, reactor: Reactor) -> None:
        self.error: OSError | None = None
        self.is_busy = False
        self._reactor = reactor
        self._waiting: deque[tuple[Callable[[], Any], Callable[[Any], None]]] = deque()
        # Ticks, unlike seconds, do not pass while this process is stopped.
        self._num_stalled_ticks = 0

    def step(self) -> None:
        """A long job calls this, from its own thread, to show that it is making progress."""
        self._num_stalled_ticks = 0

    def submit(self, job: Callable[[], _Result], done: Callable[[_Result], None]) -> None:
        if self.error is None:
            self._waiting.append((job, done))
            self._start_next()

    def run(self, job: Callable[[], _Result]) -> Task[_Result]:
        results: list[_Result] = []
        self.submit(job, results.append)
        yield lambda: results or self.error
        if not results:
            assert self.error is not None
            raise self.error
        return results[0]

    def end(self, error: OSError) -> None:
        self.error = self.error or error
        self._waiting.clear()

    def on_tick(self) -> None:
        self._num_stalled_ticks += self.is_busy
        if self._num_stalled_ticks * TICK_S > HANG_TIMEOUT_S:
            self.end(OSError(f"its file system has not answered for {HANG_TIMEOUT_S:g} s"))

    def _start_next(self) -> None:
        if self.is_busy or not self._waiting:
            return
        job, done = self._waiting.popleft()

        def succeeded(result: object) -> None:
            self.is_busy = False
            if self.error is None:
                done(result)
                self._start_next()

        def failed(error: OSError) -> None:
            self.is_busy = False
            self.end(error)

        self.is_busy, self._num_stalled_ticks = True, 0
        self._reactor.offload_apart(job, succeeded, failed)
