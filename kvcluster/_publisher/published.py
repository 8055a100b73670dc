"""A batch's records, which become events only once a sink or a subscriber asks for those."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from kvcluster._core.events import DROPPED, Event
from kvcluster._protocol import telemetry as t
from kvcluster._publisher.convert import num_events_in, to_events
from kvcluster.events._sink import Sink


class Published(Sequence[Event]):
    """Any thread may read it. Two that are the first to do so each make the same events."""

    def __init__(self, records: list[t.AnyRecord], first_id: int) -> None:
        self.records, self._first_id = records, first_id
        self._num_events = sum(map(num_events_in, records))
        self._made: list[tuple[Event, t.Source | None]] | None = None

    def __len__(self) -> int:
        return self._num_events

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __iter__(self) -> Iterator[Event]:
        return (event for event, _ in self._with_sources())

    def seen_by(self, claim: bytes | None) -> list[Event]:
        """A group's secret sees its own instances, under the ids that it knows them by. None is the admin's claim."""
        if claim is None:
            return list(self)
        seen = []
        for event, source in self._with_sources():
            if source is None:
                # How many events were lost would tell how busy the other groups are.
                seen.append(replace(event, num_events=0) if event.type == DROPPED else event)
            elif source.claim == claim:
                seen.append(replace(event, source=source.own_id) if source.own_id else event)
        return seen

    def _with_sources(self) -> list[tuple[Event, t.Source | None]]:
        if self._made is None:
            made: list[tuple[Event, t.Source | None]] = []
            for record in self.records:
                made += to_events(record, self._first_id + len(made))
            self._made = made
        return self._made


class RecordSink(Sink):
    """One of the publisher's own sinks. They always run, so they read the records and spare it the events."""

    @abstractmethod
    def take(self, record: t.AnyRecord) -> bool:
        """Returns whether the record is of a kind that it uses."""

    def send(self, event: Event) -> None:
        """Only the note of a gap comes as an event, and there is nothing to learn from that."""
