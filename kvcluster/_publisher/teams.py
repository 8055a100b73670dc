"""What a group's secret may see of the events: those of its own instances, under the ids that it knows them by."""

from typing import NamedTuple

from msgspec.structs import replace

from kvcluster._core import limits
from kvcluster._core.events import DROPPED, Event
from kvcluster._protocol import telemetry as t

_MAX_KNOWN_SOURCES = 2 * limits.MAX_INSTANCES


class Published(NamedTuple):
    """Events, each with its instance, or None if it is about the whole cluster."""

    events: list[Event]
    sources: list[t.Source | None]

    def seen_by(self, claim: bytes | None) -> list[Event]:
        """None is the admin's claim."""
        if claim is None:
            return self.events
        seen = []
        for event, source in zip(self.events, self.sources, strict=True):
            if source is None:
                # How many events were lost would tell how busy the other groups are.
                seen.append(replace(event, num_events=0) if event.type == DROPPED else event)
            elif source.claim == claim:
                seen.append(replace(event, source=source.own_id) if source.own_id else event)
        return seen


class Claims:
    """The claims that count, as the newest leader has told them, and the instances that each has had events of."""

    def __init__(self) -> None:
        self.valid: frozenset[bytes] = frozenset()
        self._epoch = 0
        self._by_source: dict[str, bytes] = {}
        self._most_groups = 0

    @property
    def may_have_teams(self) -> bool:
        """False once `default` is known to be the only group. A group's names outlive it in the metrics."""
        return self._most_groups != 1

    def on_batch(self, epoch: int, batch: t.Batch, sources: list[t.Source | None]) -> None:
        if batch.claims is not None and epoch >= self._epoch:
            self._epoch, self.valid = epoch, frozenset(batch.claims)
        self._most_groups = max(self._most_groups, len(batch.claims or ()))
        if len(self._by_source) > _MAX_KNOWN_SOURCES:
            self._by_source.clear()
        self._by_source.update({source.instance_id: source.claim for source in sources if source is not None})

    def owns(self, claim: bytes, listed_id: str) -> bool:
        return self._by_source.get(listed_id) == claim
