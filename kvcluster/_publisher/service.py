"""The publisher on real sockets and threads."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kvcluster._core.run import Node, Run, Store
from kvcluster._core.settings.config import Config
from kvcluster._core.status import PublisherStatus, SinkStatus
from kvcluster._net.interfaces import TICK_S
from kvcluster._net.reactor import SocketReactor
from kvcluster._net.redirector import Redirector
from kvcluster._net.sockets import naming_the_port
from kvcluster._publisher.event_log import EventLog, prepare_folder
from kvcluster._publisher.feed import Feed
from kvcluster._publisher.metrics.endpoint import Endpoint, Views
from kvcluster._publisher.metrics.totals import Totals
from kvcluster._publisher.publisher import Publisher
from kvcluster._publisher.sources import Sources
from kvcluster._publisher.teams import Claims
from kvcluster.events._sink import Sink, find_sink

if TYPE_CHECKING:
    from kvcluster._publisher.misses import MissCauses
    from kvcluster._publisher.optimizer import LiveOptimizer

# For the managers' last events, and then again for the sinks.
STOP_PATIENCE_S = 2.0
_START_PATIENCE_S = 120.0
_MAX_CONNECTIONS = 1024
_DEFAULT_PORT = Config().metrics_port
# Two threads that import numba at once can see it half loaded.
_importing = threading.Lock()


class PublisherService:
    """Serves from construction until `stop`. Raises `KVClusterError` for a sink or a folder that cannot be used."""

    def __init__(self, run: Run, store: Store, node: Node) -> None:
        config, self._node = run.config, node
        self._totals = Totals(config.name)
        self._optimizer: LiveOptimizer | None = None
        self._miss_causes: MissCauses | None = None
        sinks = self._sinks(config)
        claims = Claims()
        views = Views(self._totals, run.secret, lambda: claims.may_have_teams)
        with contextlib.ExitStack() as on_failure:
            with naming_the_port("publisher_port", node.host, config.publisher_port):
                self._reactor = reactor = SocketReactor(node.host, run.secret, config.publisher_port, _MAX_CONNECTIONS)
            on_failure.callback(reactor.stop)
            self._endpoint = Endpoint(node.host, config.metrics_port, views) if config.metrics_port else None
            on_failure.pop_all()
        # Clusters that share a machine and the default port are common, and only one of them can have it.
        self._is_port_chosen = config.metrics_port != _DEFAULT_PORT
        self.address = reactor.address
        self.feeds = [Feed(name, make_sink) for name, make_sink in sinks.items()]
        self._sources = Sources(store, reactor, config.num_managers)
        self._publisher = Publisher(self, self._sources, self._totals, claims, reactor)
        self._is_stopped = False
        reactor.start(Redirector(self._publisher, reactor, store, run.run_id))

    def wait_until_at_work(self) -> None:
        """Until every sink has been made and a leader has reported, or for two minutes."""
        give_up_at_s = time.monotonic() + _START_PATIENCE_S
        while time.monotonic() < give_up_at_s:
            if self._sources.has_met_a_leader and all(feed.is_open for feed in self.feeds):
                return
            time.sleep(TICK_S)

    def drain(self, timeout_s: float) -> bool:
        """Wait until all that the connected managers have recorded so far has been offered to the sinks."""
        drained = threading.Event()
        self._reactor.call_soon(lambda: self._publisher.drain(drained.set))
        return drained.wait(timeout_s)

    def stop(self) -> None:
        """Deliver what is on its way, but never wait long for a manager or a sink. Safe to repeat."""
        if self._is_stopped:
            return
        self._is_stopped = True
        self.drain(STOP_PATIENCE_S)
        self._reactor.stop()
        give_up_at_s = time.monotonic() + STOP_PATIENCE_S
        for feed in self.feeds:
            feed.end()
        if self._endpoint is not None:
            self._endpoint.close()
        for feed in self.feeds:
            feed.join(give_up_at_s - time.monotonic())

    def hit_rates(self, capacities_bytes: Sequence[float]) -> list[float]:
        return [] if self._optimizer is None else self._optimizer.hit_rates(capacities_bytes)

    def recall(self, instance_id: str, key: int) -> str:
        return "" if self._miss_causes is None else self._miss_causes.recall(instance_id, key)

    def describe(self, num_events: int, num_subscribers: int, sinks: list[SinkStatus]) -> PublisherStatus:
        return PublisherStatus(
            node_id=self._node.node_id,
            address=self.address,
            pid=os.getpid(),
            metrics_url=None if self._endpoint is None else self._endpoint.url,
            num_events=num_events,
            num_subscribers=num_subscribers,
            sinks=sinks,
        )

    def check(self) -> list[str]:
        problems = [feed.problem for feed in self.feeds]
        if (endpoint := self._endpoint) is not None and endpoint.problem:
            self._reactor.offload(endpoint.claim_port, lambda _: None, lambda _: None)
            if self._is_port_chosen:
                problems.append(f"{endpoint.problem}; until it is free they are at {endpoint.url}")
        return [problem for problem in problems if problem]

    def _sinks(self, config: Config) -> dict[str, Callable[[], Sink]]:
        sinks: dict[str, Callable[[], Sink]] = {"optimizer": self._make_optimizer, "misses": self._make_miss_causes}
        if config.events_path is not None:
            folder = Path(config.events_path)
            prepare_folder(folder)
            sinks["log"] = partial(EventLog, folder, config.events_bytes)
        return sinks | {name: find_sink(name, options) for name, options in config.event_sinks.items()}

    # These two load numba on their own threads, so the cluster's start does not wait for that.

    def _make_optimizer(self) -> Sink:
        with _importing:
            from kvcluster._publisher.optimizer import LiveOptimizer

        self._optimizer = LiveOptimizer()
        return self._optimizer

    def _make_miss_causes(self) -> Sink:
        with _importing:
            from kvcluster._publisher.misses import MissCauses

        self._miss_causes = MissCauses(self._totals)
        return self._miss_causes
