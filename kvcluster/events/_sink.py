"""What a sink is, and how a user's is found."""

import functools
import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

from kvcluster._core.errors import KVClusterError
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
