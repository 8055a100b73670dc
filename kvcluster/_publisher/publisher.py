"""The publisher's logic: it polls the managers, hands their events to sinks, and adds up everyone's counts."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import msgspec

from kvcluster._core.errors import ClientErrorCode
from kvcluster._core.events import Event
from kvcluster._core.status import CurvePoint, PublisherNews, PublisherStatus, SinkStatus
from kvcluster._metrics import definitions as metric
from kvcluster._metrics.tally import Sample, decode_changes
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._protocol import messages as m
from kvcluster._protocol.admin_messages import Recall, Recalled
from kvcluster._protocol.telemetry import Batch, Gap, decode_batch
from kvcluster._publisher.convert import to_event
from kvcluster._publisher.metrics.totals import Totals
from kvcluster._publisher.sources import Sources
from kvcluster._publisher.subscribers import Subscribers
from kvcluster._publisher.teams import Claims, Published

_REFRESH_INTERVAL_S = 0.5
_SCALES = [float(scale) for scale in metric.CURVE_SCALES]
_log = logging.getLogger(__name__)


class Consumer(Protocol):
    def offer(self, events: list[Event], num_bytes: int) -> None: ...

    def status(self) -> SinkStatus: ...


class Host(Protocol):
    """The parts of the publisher that have threads of their own."""

    @property
    def feeds(self) -> Sequence[Consumer]: ...

    def hit_rates(self, capacities_bytes: Sequence[float]) -> list[float]: ...

    def recall(self, instance_id: str, key: int) -> str:
        """Why that block would miss, or nothing if there is no history yet."""

    def describe(self, num_events: int, num_subscribers: int, sinks: list[SinkStatus]) -> PublisherStatus: ...

    def check(self) -> list[str]:
        """Returns what is wrong."""


class Publisher:
    def __init__(self, host: Host, sources: Sources, totals: Totals, claims: Claims, reactor: Reactor) -> None:
        self._host, self._sources, self._totals, self._reactor = host, sources, totals, reactor
        self._subscribers, self._claims = Subscribers(), claims
        # Ids begin at the time in microseconds, so they keep rising when the publisher restarts.
        self._first_id = self._next_id = int(reactor.wall_s() * 1e6)
        self._counted: dict[tuple[str, str], int] = {}
        self._capacity_bytes = 0
        self._refresh_at_s = 0.0
        self._on_drained: list[Callable[[], None]] = []

    def on_message(self, channel: Channel, message: m.Message) -> None:
        source = self._sources.by_channel.get(channel)
        if source is not None and isinstance(message, m.Telemetry):
            try:
                batch = decode_batch(message.batch)
            except msgspec.DecodeError as error:
                _log.warning("cannot read a batch from %s: %s", source.manager.name, error)
                channel.close()
                return
            self._publish(message.epoch, batch, len(message.batch))
            channel.send(m.Done())
            if self._sources.on_batch(source, message.epoch, batch):
                self._refresh_at_s = 0.0
        else:
            self._serve(channel, None, message)

    def on_group_message(self, channel: Channel, claim: bytes, message: m.Message) -> None:
        if claim in self._claims.valid:
            self._serve(channel, claim, message)
        else:
            text = "the publisher does not know this secret: it has been rotated, or its group removed"
            channel.send(m.Failure(code=ClientErrorCode.ER_CONNECT_FAIL, text=text))
            channel.close()

    def _serve(self, channel: Channel, claim: bytes | None, message: m.Message) -> None:
        if type(message) is m.Subscribe:
            self._subscribers.add(channel, message.num_recent, claim)
        elif type(message) is Recall:
            is_known = -(1 << 63) <= message.key < 1 << 63 and (
                claim is None or self._claims.owns(claim, message.listed_id)
            )
            channel.send(Recalled(cause=self._host.recall(message.listed_id, message.key) if is_known else ""))
        else:
            if not isinstance(message, m.Failure):
                text = f"the publisher takes no {type(message).__name__}"
                channel.send(m.Failure(code=ClientErrorCode.ER_SERVICE_UNSUPPORTED, text=text))
            channel.close()

    def on_close(self, channel: Channel, was_refused: bool) -> None:
        self._subscribers.remove(channel)
        if (source := self._sources.by_channel.pop(channel, None)) and source.is_serving:
            self._refresh_at_s = 0.0

    def on_tick(self) -> None:
        if self._reactor.now_s() >= self._refresh_at_s:
            self._sources.tell(self._refresh())
        self._sources.on_tick()
        self._subscribers.announce_gaps()
        while self._on_drained and self._sources.are_drained:
            self._on_drained.pop()()

    def work(self) -> bool:
        return False

    def drain(self, done: Callable[[], None]) -> None:
        """Call `done` once all that the connected managers have recorded so far has been offered to the sinks."""
        self._on_drained.append(done)
        self._sources.tell(self._refresh(), drain=True)

    def _publish(self, epoch: int, batch: Batch, num_bytes: int) -> None:
        sources = [getattr(record, "source", None) for record in batch.records]
        self._claims.on_batch(epoch, batch, sources)
        self._subscribers.keep_only(self._claims.valid)
        for owner, changes in batch.changes:
            with contextlib.suppress(msgspec.DecodeError):
                self._totals.merge(decode_changes(changes), owner)
        if not batch.records:
            return
        events = [to_event(record, event_id) for event_id, record in enumerate(batch.records, self._next_id)]
        self._next_id += len(events)
        gaps = [record.num_events for record in batch.records if type(record) is Gap]
        self._totals.add(
            [(metric.EVENTS, "", "published", len(events) - len(gaps)), (metric.EVENTS, "", "dropped", sum(gaps))]
        )
        for feed in self._host.feeds:
            feed.offer(events, num_bytes)
        self._subscribers.offer(Published(events, sources), num_bytes)

    def _refresh(self) -> str:
        """Bring the gauges up to date, and return the news for the managers."""
        self._refresh_at_s = self._reactor.now_s() + _REFRESH_INTERVAL_S
        gauges = list(self._sources.gauges())
        # The curve keeps its scale through a failover.
        capacities = (int(value) for name, _, _, value in gauges if name == metric.CAPACITY_BYTES and value)
        self._capacity_bytes = next(capacities, self._capacity_bytes)
        curve = self._live_curve()
        gauges += [
            (metric.LIVE_HIT_RATIO, "", scale, point.hit_rate)
            for scale, point in zip(metric.CURVE_SCALES, curve, strict=False)
        ]
        sinks = [*(feed.status() for feed in self._host.feeds), self._subscribers.status()]
        gauges += [(metric.SINK_QUEUED, sink.name, "", sink.num_queued) for sink in sinks]
        gauges.append((metric.SUBSCRIBERS, "", "", len(self._subscribers)))
        self._totals.set_gauges(gauges, self._reactor.now_s())
        self._totals.add(list(self._new_outcomes(sinks)))
        status = self._host.describe(self._next_id - self._first_id, len(self._subscribers), sinks)
        return PublisherNews(publisher=status, live_curve=curve, warnings=self._host.check()).model_dump_json()

    def _live_curve(self) -> list[CurvePoint]:
        if not self._capacity_bytes:
            return []
        capacities = [scale * self._capacity_bytes for scale in _SCALES]
        return [
            CurvePoint(capacity_bytes=None if math.isinf(capacity) else int(capacity), hit_rate=round(hit_rate, 6))
            for capacity, hit_rate in zip(capacities, self._host.hit_rates(capacities), strict=False)
        ]

    def _new_outcomes(self, sinks: list[SinkStatus]) -> Iterator[Sample]:
        for sink in sinks:
            for outcome in metric.SINK_OUTCOMES:
                total = getattr(sink, f"num_{outcome}")
                yield metric.SINK_EVENTS, sink.name, outcome, total - self._counted.get((sink.name, outcome), 0)
                self._counted[sink.name, outcome] = total
