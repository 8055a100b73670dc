"""How a sink is found, and its bounded queue and thread."""

import functools
import inspect
import logging
import math
import pkgutil
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kvcluster._core.errors import KVClusterError
from kvcluster._core.events import DROPPED, Event, dropped_event
from kvcluster._core.status import SinkStatus
from kvcluster._metrics.definitions import SINK_OUTCOMES
from kvcluster._publisher.convert import num_events_in
from kvcluster._publisher.published import Published, RecordSink
from kvcluster.events._sink import Sink

MAX_QUEUED_EVENTS = 100_000
MAX_QUEUED_BYTES = 64 << 20
_RETRY_AFTER_S = 5.0
# A failure is logged at most this often, and is a warning in `status` for this long.
_PROBLEM_S = 60.0
_MAX_PROBLEM_CHARS = 300
_log = logging.getLogger(__name__)


class _Chunk(NamedTuple):
    """Events that were offered together, after the note of any that were dropped before them."""

    gap: Event | None
    events: Sequence[Event]
    num_bytes: int


def find_sink(name: str, options: Mapping[str, Any]) -> Callable[[], Sink]:
    """Check `module:Class` and its keyword arguments, and return what makes the sink."""
    try:
        sink_type = pkgutil.resolve_name(name)
    except Exception as error:
        raise KVClusterError(f"cannot import the event sink {name}: {type(error).__name__}: {error}") from None
    if not (isinstance(sink_type, type) and issubclass(sink_type, Sink)) or inspect.isabstract(sink_type):
        raise KVClusterError(f"the event sink {name} must be a subclass of kvcluster.events.Sink that defines send")
    try:
        inspect.signature(sink_type).bind(**options)
    except TypeError as error:
        raise KVClusterError(f"the options of the event sink {name} do not fit its constructor: {error}") from None
    return functools.partial(sink_type, **options)


class Gaps:
    """Remembers the events that one consumer has missed, until it can be told."""

    def __init__(self) -> None:
        self._num_missed = 0
        self._last: Event | None = None

    def miss(self, events: Sequence[Event]) -> None:
        self._num_missed += sum((event.num_events or 0) if event.type == DROPPED else 1 for event in events)
        self._last = events[-1]

    def take(self) -> Event | None:
        last, num_missed, self._last, self._num_missed = self._last, self._num_missed, None, 0
        return last and dropped_event(last.id, "publisher", last.trigger_time_us, last.epoch, num_missed)


class Feed:
    """`offer` never waits. A full queue drops the new events, and the sink is told how many before the next ones."""

    def __init__(
        self,
        name: str,
        make_sink: Callable[[], Sink],
        max_events: int = MAX_QUEUED_EVENTS,
        max_bytes: int = MAX_QUEUED_BYTES,
    ) -> None:
        self.name = name
        self._make_sink, self._max_events, self._max_bytes = make_sink, max_events, max_bytes
        self._changed = threading.Condition()
        self._chunks: deque[_Chunk] = deque()
        self._num_queued = self._queued_bytes = 0
        self._counts: Counter[str] = Counter()
        self._gaps = Gaps()
        self._is_ending = False
        # It is None until the feed's thread has made it.
        self.sink: Sink | None = None
        self._problem, self._problem_at_s = "", -math.inf
        self._thread = threading.Thread(target=self._run, name=f"kvcluster-sink-{name}", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str:
        return self._problem if time.monotonic() < self._problem_at_s + _PROBLEM_S else ""

    def offer(self, events: Sequence[Event], num_bytes: int) -> None:
        with self._changed:
            if self._is_ending or self._num_queued >= self._max_events or self._queued_bytes >= self._max_bytes:
                self._counts["dropped"] += len(events)
                self._gaps.miss(events)
                return
            self._chunks.append(_Chunk(self._gaps.take(), events, num_bytes))
            self._num_queued += len(events)
            self._queued_bytes += num_bytes
            self._changed.notify()

    def status(self) -> SinkStatus:
        with self._changed:
            counts = {f"num_{outcome}": self._counts[outcome] for outcome in SINK_OUTCOMES}
            return SinkStatus(name=self.name, num_queued=self._num_queued, **counts)

    def end(self) -> None:
        """Take no more events. The sink is stopped once it has had the queued ones."""
        with self._changed:
            self._is_ending = True
            self._changed.notify()

    def join(self, timeout_s: float) -> None:
        """Wait for the sink to stop. What is still queued after the time is dropped."""
        self._thread.join(max(0.0, timeout_s))
        with self._changed:
            while self._chunks:
                chunk = self._chunks.pop()
                self._settle(chunk, Counter(dropped=len(chunk.events)))

    def _run(self) -> None:
        if (sink := self._open()) is None:
            return
        while chunk := self._next_chunk():
            if chunk.gap is not None:
                self._deliver(sink, [chunk.gap])
            outcomes = self._deliver(sink, chunk.events)
            self._guarded(sink.flush)
            with self._changed:
                self._settle(chunk, outcomes)
        self._guarded(sink.stop)

    def _open(self) -> Sink | None:
        while True:
            try:
                self.sink = self._make_sink()
            except BaseException as error:
                self._note(error)
            else:
                self._problem_at_s = -math.inf
                return self.sink
            with self._changed:
                if self._changed.wait_for(lambda: self._is_ending, _RETRY_AFTER_S):
                    return None

    def _next_chunk(self) -> _Chunk | None:
        with self._changed:
            while not self._chunks:
                if gap := self._gaps.take():
                    return _Chunk(gap, [], 0)
                if self._is_ending:
                    return None
                self._changed.wait()
            return self._chunks.popleft()

    def _deliver(self, sink: Sink, events: Sequence[Event]) -> Counter[str]:
        if isinstance(sink, RecordSink) and isinstance(events, Published):
            return self._deliver_records(sink, events)
        types, num_refused, num_failed = sink.event_types, 0, 0
        wanted = events if types is None else [event for event in events if event.type in types]
        for event in wanted:
            try:
                num_refused += sink.send(event) is False
            except BaseException as error:  # Even `sys.exit` in a user's code must not end the thread.
                num_failed += 1
                self._note(error)
        num_delivered, num_skipped = len(wanted) - num_refused - num_failed, len(events) - len(wanted)
        return Counter(delivered=num_delivered, skipped=num_skipped, refused=num_refused, failed=num_failed)

    def _deliver_records(self, sink: RecordSink, published: Published) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        for record in published.records:
            try:
                outcome = "delivered" if sink.take(record) else "skipped"
            except Exception as error:
                outcome = "failed"
                self._note(error)
            outcomes[outcome] += num_events_in(record)
        return outcomes

    def _settle(self, chunk: _Chunk, outcomes: Counter[str]) -> None:
        self._num_queued -= len(chunk.events)
        self._queued_bytes -= chunk.num_bytes
        self._counts.update(outcomes)

    def _guarded(self, call: Callable[[], None]) -> None:
        try:
            call()
        except BaseException as error:
            self._note(error)

    def _note(self, error: BaseException) -> None:
        if not self.problem:
            cause = " ".join(repr(error).split())[:_MAX_PROBLEM_CHARS].encode(errors="backslashreplace").decode()
            self._problem, self._problem_at_s = f"the event sink {self.name} failed: {cause}", time.monotonic()
            _log.warning("%s", self._problem, exc_info=error)
