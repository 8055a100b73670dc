"""Live subscribers. Each one's queue is its connection's backlog."""

from collections import Counter, deque
from typing import NamedTuple

from kvcluster._core.errors import ClientErrorCode
from kvcluster._core.events import Event, encode_events
from kvcluster._core.status import SinkStatus
from kvcluster._metrics.definitions import SINK_OUTCOMES
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m
from kvcluster._publisher.feed import Gaps
from kvcluster._publisher.published import Published

# The first limit is for the admin secret. Subscribers with groups' secrets do not count towards it.
MAX_SUBSCRIBERS = 16
MAX_GROUP_SUBSCRIBERS = 32
MAX_SUBSCRIBERS_PER_GROUP = 4
MAX_BACKLOG_BYTES = 8 << 20
MAX_RECENT_EVENTS = 10_000
_MAX_RECENT_BYTES = 16 << 20


class _Subscriber(NamedTuple):
    # The claim of its group's secret, or None for the admin secret.
    claim: bytes | None
    gaps: Gaps


class Subscribers:
    def __init__(self) -> None:
        self._by_channel: dict[Channel, _Subscriber] = {}
        self._counts: Counter[str] = Counter()
        self._recent: deque[tuple[Published, int]] = deque()
        self._num_recent = self._recent_bytes = 0

    def __len__(self) -> int:
        return len(self._by_channel)

    def add(self, channel: Channel, num_recent: int, claim: bytes | None) -> None:
        if problem := self._why_no_room(claim):
            channel.send(m.Failure(code=ClientErrorCode.ER_SERVICE_INTERNAL_ERROR, text=problem))
            return
        self._by_channel[channel] = _Subscriber(claim, Gaps())
        recent: list[Event] = []
        if num_recent > 0:
            recent = [event for published, _ in self._recent for event in published.seen_by(claim)]
        channel.send(m.Events(events=encode_events(recent[-min(num_recent, MAX_RECENT_EVENTS) :])))

    def _why_no_room(self, claim: bytes | None) -> str:
        claims = Counter(subscriber.claim for subscriber in self._by_channel.values())
        if claim is None:
            return f"the publisher is at its limit of {MAX_SUBSCRIBERS} subscribers" * (claims[None] >= MAX_SUBSCRIBERS)
        if claims[claim] >= MAX_SUBSCRIBERS_PER_GROUP:
            return f"this group is at its limit of {MAX_SUBSCRIBERS_PER_GROUP} subscribers"
        if claims.total() - claims[None] >= MAX_GROUP_SUBSCRIBERS:
            return f"the publisher is at its limit of {MAX_GROUP_SUBSCRIBERS} subscribers with groups' secrets"
        return ""

    def remove(self, channel: Channel) -> None:
        self._by_channel.pop(channel, None)

    def keep_only(self, claims: frozenset[bytes]) -> None:
        """Hang up on the groups' secrets that no longer count."""
        for channel, (claim, _) in list(self._by_channel.items()):
            if claim is not None and claim not in claims:
                del self._by_channel[channel]
                channel.close()

    def offer(self, published: Published, num_bytes: int) -> None:
        self._remember(published, num_bytes)
        self.announce_gaps()
        claims = {subscriber.claim for subscriber in self._by_channel.values()}
        events_by_claim = {claim: published.seen_by(claim) for claim in claims}
        messages = {
            claim: m.Events(events=encode_events(events)) for claim, events in events_by_claim.items() if events
        }
        for channel, (claim, gaps) in self._by_channel.items():
            if not (events := events_by_claim[claim]):
                continue
            if channel.backlog_bytes >= MAX_BACKLOG_BYTES:
                gaps.miss(events)
                self._counts["dropped"] += len(events)
            else:
                channel.send(messages[claim])
                self._counts["delivered"] += len(events)

    def announce_gaps(self) -> None:
        for channel, (_, gaps) in self._by_channel.items():
            if channel.backlog_bytes < MAX_BACKLOG_BYTES and (gap := gaps.take()):
                channel.send(m.Events(events=encode_events([gap])))

    def status(self) -> SinkStatus:
        """An event counts once for each subscriber."""
        counts = {f"num_{outcome}": self._counts[outcome] for outcome in SINK_OUTCOMES}
        return SinkStatus(name="subscribers", num_queued=0, **counts)

    def _remember(self, published: Published, num_bytes: int) -> None:
        recent = self._recent
        recent.append((published, num_bytes))
        self._num_recent += len(published)
        self._recent_bytes += num_bytes
        while recent and (
            self._num_recent - len(recent[0][0]) >= MAX_RECENT_EVENTS or self._recent_bytes > _MAX_RECENT_BYTES
        ):
            oldest, oldest_bytes = recent.popleft()
            self._num_recent -= len(oldest)
            self._recent_bytes -= oldest_bytes
