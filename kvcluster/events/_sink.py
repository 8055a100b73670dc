"""What a sink is."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from kvcluster._core.events import Event


class Sink(ABC):
    """Takes events in order. It is made and called on a thread of its own, so it may block, and needs no lock."""

    #: The types of event that it is sent, or None for all.
    event_types: Collection[str] | None = None

    @abstractmethod
    def send(self, event: Event) -> bool | None:
        """Return False to refuse the event. A refusal or an exception is counted, and the event is not sent again."""

    def flush(self) -> None:  # noqa: B027
        """Called after each run of events."""

    def stop(self) -> None:  # noqa: B027
        """Called last. The publisher does not wait long for it."""
