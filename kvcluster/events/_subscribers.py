"""Live subscribers. Each one's queue is its connection's backlog."""

from collections import Counter, deque

from kvcluster._contract.errors import ClientErrorCode
from kvcluster._contract.events import Event, encode_events
from kvcluster._contract.status import SinkStatus
from kvcluster._metrics.definitions import SINK_OUTCOMES
from kvcluster._wire import messages as m
from kvcluster._wire.interfaces import Channel
from kvcluster.events._feed import Gaps

MAX_SUBSCRIBERS = 16
MAX_BACKLOG_BYTES = 8 << 20
MAX_RECENT_EVENTS = 10_000
_MAX_RECENT_BYTES = 16 << 20


class Subscribers:
    def __init__(self) -> None:
        self._gaps: dict[Channel, Gaps] = {}
        self._counts: Counter[str] = Counter()
        self._recent: deque[tuple[list[Event], int]] = deque()
        self._num_recent = self._recent_bytes = 0

    def __len__(self) -> int:
        return len(self._gaps)

    def add(self, channel: Channel, num_recent: int) -> None:
        if len(self._gaps) >= MAX_SUBSCRIBERS:
            text = f"the publisher is at its limit of {MAX_SUBSCRIBERS} subscribers"
            channel.send(m.Failure(0, ClientErrorCode.ER_SERVICE_INTERNAL_ERROR, text))
            return
        self._gaps[channel] = Gaps()
        num_recent = min(num_recent, MAX_RECENT_EVENTS)
        recent = [event for events, _ in self._recent for event in events][-num_recent:] if num_recent > 0 else []
        channel.send(m.Events(0, encode_events(recent)))

    def remove(self, channel: Channel) -> None:
        self._gaps.pop(channel, None)

    def offer(self, events: list[Event], num_bytes: int) -> None:
        self._remember(events, num_bytes)
        self.announce_gaps()
        message = None
        for channel, gaps in self._gaps.items():
            if channel.backlog_bytes >= MAX_BACKLOG_BYTES:
                gaps.miss(events)
                self._counts["dropped"] += len(events)
            else:
                message = message or m.Events(0, encode_events(events))
                channel.send(message)
                self._counts["delivered"] += len(events)

    def announce_gaps(self) -> None:
        for channel, gaps in self._gaps.items():
            if channel.backlog_bytes < MAX_BACKLOG_BYTES and (gap := gaps.take()):
                channel.send(m.Events(0, encode_events([gap])))

    def status(self) -> SinkStatus:
        """An event counts once for each subscriber."""
        counts = {f"num_{outcome}": self._counts[outcome] for outcome in SINK_OUTCOMES}
        return SinkStatus(name="subscribers", num_queued=0, **counts)

    def _remember(self, events: list[Event], num_bytes: int) -> None:
        recent = self._recent
        recent.append((events, num_bytes))
        self._num_recent += len(events)
        self._recent_bytes += num_bytes
        while recent and (
            self._num_recent - len(recent[0][0]) >= MAX_RECENT_EVENTS or self._recent_bytes > _MAX_RECENT_BYTES
        ):
            oldest, oldest_bytes = recent.popleft()
            self._num_recent -= len(oldest)
            self._recent_bytes -= oldest_bytes
