"""The publisher's connections to the managers, and what each has last said of itself."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvcluster._core.announcements import Announcement, announced_managers
from kvcluster._core.run import Store
from kvcluster._metrics import definitions as metric
from kvcluster._metrics.tally import Sample
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._protocol import messages as m
from kvcluster._protocol.telemetry import Batch

_SILENCE_S = 5.0
_SEARCH_INTERVAL_S = 0.25


@dataclass
class Source:
    manager: Announcement
    channel: Channel
    heard_at_s: float = -math.inf
    epoch: int = 0
    is_serving: bool = False
    answered_number: int = 0
    gauges: list[Sample] = field(default_factory=list)
    next_gauges: list[Sample] = field(default_factory=list)


class Sources:
    def __init__(self, store: Store, reactor: Reactor, num_managers: int) -> None:
        self.by_channel: dict[Channel, Source] = {}
        self._store, self._reactor, self._num_managers = store, reactor, num_managers
        self._names: list[str] = []
        self._search_at_s = 0.0
        self._message = m.PollTelemetry(number=0, status_json="")
        self._epoch = 0
        self.has_met_a_leader = False

    @property
    def are_drained(self) -> bool:
        """Whether all that the managers had recorded before the last `tell` with `drain` has arrived."""
        return all(source.answered_number == self._message.number for source in self.by_channel.values())

    def tell(self, status_json: str, drain: bool = False) -> None:
        self._message = m.PollTelemetry(number=self._message.number + drain, status_json=status_json)
        for channel in self.by_channel:
            if not channel.backlog_bytes:
                channel.send(self._message)

    def on_batch(self, source: Source, epoch: int, batch: Batch) -> bool:
        """Returns whether the batch brings a change of leadership."""
        has_changed = (source.epoch, source.is_serving) != (epoch, batch.is_serving)
        if epoch != source.epoch:
            source.gauges, source.next_gauges = [], []
        source.heard_at_s, source.epoch, source.is_serving = self._reactor.now_s(), epoch, batch.is_serving
        source.answered_number, self._epoch = batch.poll_number, max(self._epoch, epoch)
        self.has_met_a_leader |= batch.is_serving
        source.next_gauges += batch.gauges
        if batch.ends_round:
            source.gauges, source.next_gauges = source.next_gauges, []
        return has_changed

    def on_tick(self) -> None:
        if self._reactor.now_s() >= self._search_at_s and len(self._live()) < self._num_managers:
            self._search_at_s = math.inf
            self._reactor.offload(lambda: announced_managers(self._store), self._dial, lambda _: self._dial([]))

    def gauges(self) -> Iterator[Sample]:
        live = {source.manager.name: source for source in self._live()}
        yield metric.EPOCH, "", "", self._epoch
        for name in self._names:
            source = live.get(name)
            leads = source is not None and source.is_serving and source.epoch == self._epoch
            yield metric.MANAGER_UP, name, "", int(source is not None)
            yield metric.LEADER, name, "", int(leads)
            if source is not None and leads:
                yield from source.gauges

    def _live(self) -> list[Source]:
        heard_since_s = self._reactor.now_s() - _SILENCE_S
        return [source for source in self.by_channel.values() if source.heard_at_s > heard_since_s]

    def _dial(self, managers: list[Announcement]) -> None:
        self._search_at_s = self._reactor.now_s() + _SEARCH_INTERVAL_S
        self._names = sorted({*self._names, *(manager.name for manager in managers)})
        sources = {source.manager.name: source for source in self.by_channel.values()}
        for manager in managers:
            old = sources.get(manager.name)
            if old is not None and old.manager == manager:
                continue
            if old is not None:
                self.by_channel.pop(old.channel).channel.close()
            channel = self._reactor.dial(manager.address)
            self.by_channel[channel] = Source(manager, channel)
            channel.send(self._message)
