"""How code outside the core, such as the shared files in `_tair/leader`, adds its own requests to a term."""

from collections.abc import Callable, Iterator, Mapping
from random import Random
from typing import Any, NamedTuple

from kvcluster._core.settings.config import Config
from kvcluster._manager.consensus.lease import Lease
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.index import Index
from kvcluster._manager.serving.replies import Replies
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._manager.telemetry.recorder import Recorder
from kvcluster._metrics.tally import Sample
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._protocol.messages import Message

# A handler returns the reply, or None if it has sent that itself.
Handlers = Mapping[type, Callable[[Channel, Any], Message | None]]
# A slow handler returns a task, whose result is the reply. A request with a `call_id` takes effect once.
SlowHandlers = Mapping[type, Callable[[Any], Task[Message | None]]]


class PluginHost(NamedTuple):
    """What a term lends to its plug-in's constructor. The pools and the election are not among it."""

    config: Config
    reactor: Reactor
    random: Random
    store: StateStore
    lease: Lease
    tasks: Tasks
    pool_index: Index
    replies: Replies
    recorder: Recorder
    save_state_in_pools: Callable[[], Task[None]]
    is_restoring: Callable[[], bool]


class Plugin:
    """This base class does nothing, and is the plug-in of a cluster that has none."""

    def __init__(self) -> None:
        self.handlers: Handlers = {}
        self.slow_handlers: SlowHandlers = {}

    def not_ready_reason(self) -> str:
        """Why requests must wait at the start of the term, if they must."""
        return ""

    def save_registry(self, must_succeed: bool = False) -> Task[None]:
        """Save the registry wherever the plug-in keeps a copy that outlives the GCS."""
        yield from ()

    def gauges(self) -> Iterator[Sample]:
        return iter(())

    def warnings(self) -> list[str]:
        return []

    def may_have_blocks(self, uid: int) -> bool:
        """Whether the instance has blocks here, or may have, which keeps it from expiring."""
        return False

    def on_state(self) -> None:
        """The cluster's state has changed, or the term has begun."""

    def on_tick(self) -> None:
        pass

    def end(self) -> None:
        """The term is over."""


PluginFactory = Callable[[PluginHost], Plugin]
