"""A part of a term that brings its own requests."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kvcluster._manager.tasks import Task
from kvcluster._metrics.tally import Sample
from kvcluster._net.interfaces import Channel
from kvcluster._protocol.messages import Message

# Returns the reply, or None if it sends that itself.
Handlers = Mapping[type, Callable[[Channel, Any], Message | None]]
# The task's result is the reply. A request with a `call_id` takes effect once.
SlowHandlers = Mapping[type, Callable[[Any], Task[Message | None]]]


class Feature:
    def handlers(self) -> Handlers:
        return {}

    def slow_handlers(self) -> SlowHandlers:
        return {}

    def not_ready_reason(self) -> str:
        """Why requests must wait at the start of the term, if they must."""
        return ""

    def gauges(self) -> Iterator[Sample]:
        return iter(())

    def warnings(self) -> list[str]:
        return []

    def keeps_alive(self, uid: int) -> bool:
        """Whether the instance has blocks here, or may have, which keeps it from expiring."""
        return False

    def on_state(self) -> None:
        """The cluster's state has changed, or the term has begun."""

    def on_tick(self) -> None:
        pass

    def end(self) -> None:
        """The term is over."""
