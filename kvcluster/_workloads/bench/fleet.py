"""A cluster with an engine on each node, which the fleet's rows drive and watch from outside."""

import dataclasses
import itertools
import time
import urllib.request
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, Protocol

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import kvcluster
from kvcluster import KVClusterError, Status
from kvcluster._core.types import Int64Array
from kvcluster._metrics import definitions as metric
from kvcluster._optimizer.traces import Request
from kvcluster._routing.baselines import StickyRouter
from kvcluster._workloads.bench.helper import answer, helper
from kvcluster._workloads.bench.rig import Rig
from kvcluster._workloads.bench.timing import require
from kvcluster._workloads.content import scramble
from kvcluster._workloads.fleet.engine import Engine, Shape
from kvcluster._workloads.fleet.requests import laps
from kvcluster._workloads.fleet.tally import Tally
from kvcluster._workloads.processes import wait_for
from kvcluster._workloads.testbed import serving_pools

# The leader sends its counts to the publisher once a second.
_METRICS_DELAY_S = 1.25
_SCRAPE_TIMEOUT_S = 10.0

# A node's id, the prompt's keys and number of tokens, and the keys of prompt and output if the output is saved.
# It is plain data, since the engines may run another commit's code.
Job = tuple[str, Int64Array, int, Int64Array | None]


class RunningCluster(Protocol):
    def status(self) -> Status: ...

    def client_env(self) -> dict[str, str]: ...


class Site(Protocol):
    """One version of kvcluster, with a Ray of its own. Its nodes only ever become more."""

    name: str

    def start_cluster(self, num_nodes: int, memory_bytes: int) -> AbstractContextManager[RunningCluster]: ...

    def start_engines(self, env: dict[str, str], shape: dict[str, Any]) -> AbstractContextManager[Connection]:
        """Start a process that answers as `run_engines` does."""


class OwnSite:
    """The code that is running."""

    name = "kvcluster"

    def __init__(self, rig: Rig) -> None:
        self._rig = rig

    def start_cluster(self, num_nodes: int, memory_bytes: int) -> AbstractContextManager[RunningCluster]:
        return self._rig.start_cluster(num_nodes, memory_bytes=memory_bytes)

    def start_engines(self, env: dict[str, str], shape: dict[str, Any]) -> AbstractContextManager[Connection]:
        return helper(run_engines, env, shape, forked=True)


def run_engines(pipe: Connection, env: dict[str, str], shape: dict[str, Any]) -> None:
    """Answer ("serve", jobs) with their counts, and ("match", jobs) with the sum of their prompts' hits."""
    stub = kvcluster.connect(address=env["KVCLUSTER_ADDRESS"], secret=env["KVCLUSTER_SECRET"])
    engines: dict[str, Engine] = {}
    while True:
        command, jobs = pipe.recv()
        tally = Tally()
        for node_id, keys, num_tokens, output_keys in jobs:
            if node_id not in engines:
                engines[node_id] = Engine(stub, Shape(**shape), node_id)
            if command == "match":
                tally.counts["matched_blocks"] += engines[node_id].match(keys)
            else:
                engines[node_id].serve(Request(keys, num_tokens, shape["block_size"]), tally, output_keys)
        pipe.send(dict(tally.counts))


class Fleet:
    """Takes the requests in their order, lap after lap, and keeps each conversation on one node."""

    def __init__(
        self,
        stack: ExitStack,
        site: Site,
        cluster: RunningCluster,
        num_nodes: int,
        shape: Shape,
        requests: Sequence[Request],
    ) -> None:
        self.name, self.cluster = site.name, cluster
        self._stack, self._site, self._shape, self._num_nodes = stack, site, shape, num_nodes
        self._node_ids = [pool.node_id for pool in self.wait_until_whole().pools]
        self._requests, self._router = laps(requests, forever=True), StickyRouter(num_nodes)
        self._output_keys = (scramble(np.array([number])) for number in itertools.count())
        self._processes: dict[str | None, Connection] = {}

    def wait_until_whole(self) -> Status:
        def whole_status() -> Status | None:
            status = self.cluster.status()
            return status if len(serving_pools(status)) == self._num_nodes and status.publisher else None

        return wait_for(whole_status, f"{self._num_nodes} serving pools")

    def take(self, num_requests: int, *, with_output: bool = False) -> list[Job]:
        """Traces have no keys for an output. With `with_output`, it is one block that no later prompt holds."""
        return [
            (
                self._node_ids[self._router.route(request.keys)],
                request.keys,
                request.num_tokens,
                np.append(request.keys, next(self._output_keys)) if with_output else None,
            )
            for request in itertools.islice(self._requests, num_requests)
        ]

    def serve_in_order(self, jobs: list[Job]) -> Counter[str]:
        """One process plays every engine, so that hits do not depend on timing."""
        return self._ask("serve", [(None, jobs)])

    def serve_at_once(self, jobs: list[Job]) -> Counter[str]:
        """Each node's engine is a process, and serves its share as fast as it can."""
        return self._ask("serve", [(node, [job for job in jobs if job[0] == node]) for node in self._node_ids])

    def count_hits(self, jobs: list[Job]) -> int:
        return self._ask("match", [(None, jobs)])["matched_blocks"]

    def count_calls(self) -> int:
        """The look-ups, and the starts and ends of writes, that the leader has answered so far."""
        publisher = self.wait_until_whole().publisher
        if publisher is None or publisher.metrics_url is None:
            raise KVClusterError("the cluster serves no metrics")
        time.sleep(_METRICS_DELAY_S)
        count, before = _scrape_calls(publisher.metrics_url), None
        while count != before:
            time.sleep(_METRICS_DELAY_S / 4)
            count, before = _scrape_calls(publisher.metrics_url), count
        return count

    def _ask(self, command: str, shares: Iterable[tuple[str | None, list[Job]]]) -> Counter[str]:
        sends = [(self._process(name), jobs) for name, jobs in shares]
        for pipe, jobs in sends:
            pipe.send((command, jobs))
        counts: Counter[str] = Counter()
        for pipe, _ in sends:
            counts.update(answer(pipe))
        require(not counts["wrong_blocks"], "an engine's read")
        return counts

    def _process(self, name: str | None) -> Connection:
        if name not in self._processes:
            starting = self._site.start_engines(self.cluster.client_env(), dataclasses.asdict(self._shape))
            self._processes[name] = self._stack.enter_context(starting)
        return self._processes[name]


@contextmanager
def start_fleet(
    site: Site, num_nodes: int, capacity_blocks: int, shape: Shape, requests: Sequence[Request]
) -> Iterator[Fleet]:
    with ExitStack() as stack:
        memory_bytes = -(-capacity_blocks // num_nodes) * shape.block_bytes
        cluster = stack.enter_context(site.start_cluster(num_nodes, memory_bytes))
        yield Fleet(stack, site, cluster, num_nodes, shape, requests)


def _scrape_calls(url: str) -> int:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=_SCRAPE_TIMEOUT_S) as page:
        families = text_string_to_metric_families(page.read().decode())
    name = f"{metric.PREFIX}{metric.REQUEST_SECONDS}_count"
    return int(sum(sample.value for family in families for sample in family.samples if sample.name == name))
