"""Deals requests to worker actors."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from kvcluster import KVClusterError, Stub
from kvcluster._optimizer.traces import Request
from kvcluster._ray.actors.roster import describe_error, on_node
from kvcluster._routing.baselines import Baseline
from kvcluster._workloads.fleet.engine import Shape
from kvcluster._workloads.fleet.tally import Tally
from kvcluster._workloads.replay.worker import Worker

# A batch ends at whichever comes first. Both keep it well under a second, so that progress shows and stopping is quick.
_BATCH_REQUESTS = 64
_BATCH_BYTES = 256 << 20
_POLL_S = 0.1
_START_TIMEOUT_S = 120.0
_CLOSE_TIMEOUT_S = 5.0


def batches(requests: Iterable[Request], block_bytes: int) -> Iterator[list[Request]]:
    batch: list[Request] = []
    num_bytes = 0
    for request in requests:
        batch.append(request)
        num_bytes += len(request.keys) * block_bytes
        if len(batch) == _BATCH_REQUESTS or num_bytes >= _BATCH_BYTES:
            yield batch
            batch, num_bytes = [], 0
    if batch:
        yield batch


def start_actor(actor_class: type, *arguments: Any, host_node_id: str | None) -> Any:
    """Start an actor on the given node, or spread over the cluster."""
    placement = on_node(host_node_id) if host_node_id else "SPREAD"
    return ray.remote(actor_class).options(num_cpus=0, scheduling_strategy=placement).remote(*arguments)


class Load:
    """A set of workers. Each takes the next batch when it is free, so a single one keeps the order of the trace."""

    def __init__(
        self,
        stub: Stub,
        shape: Shape,
        num_workers: int,
        node_ids: Sequence[str | None],
        router: Baseline | None,
        host_node_id: str | None,
    ) -> None:
        """With a router, every worker has an engine on each of `node_ids`. Otherwise it has one, on a node of its own.

        `node_ids` is read again for each batch, so an engine follows its node's replacement.
        """
        self.tally = Tally()
        self._block_bytes = shape.block_bytes
        self._node_ids, self._router = node_ids, router
        self._workers = [start_actor(Worker, stub, shape, host_node_id=host_node_id) for _ in range(num_workers)]

    def wait_until_ready(self) -> None:
        _results([self._send(*worker, []) for worker in enumerate(self._workers)], _START_TIMEOUT_S)

    def run(self, requests: Iterable[Request], stop: threading.Event, on_progress: Callable[[], None]) -> None:
        """Serve until the requests run out or `stop` is set. `on_progress` is called often, in a stall too."""
        waiting = batches(requests, self._block_bytes)
        idle = list(enumerate(self._workers))
        busy: dict[Any, tuple[int, Any]] = {}
        while True:
            while idle and not stop.is_set() and (batch := next(waiting, None)):
                worker = idle.pop()
                busy[self._send(*worker, batch)] = worker
            if not busy:
                return
            for reference in ray.wait(list(busy), timeout=_POLL_S)[0]:
                self.tally.add(*_results([reference], _START_TIMEOUT_S))
                idle.append(busy.pop(reference))
            on_progress()

    def _send(self, number: int, worker: Any, batch: list[Request]) -> Any:
        if self._router is None:
            return worker.serve.remote([self._node_ids[number % len(self._node_ids)]], [(0, each) for each in batch])
        return worker.serve.remote(list(self._node_ids), [(self._router.route(each.keys), each) for each in batch])

    def close(self) -> None:
        """End the workers. One that is still busy after a short wait is killed, which also ends `run`."""
        workers, self._workers = self._workers, []
        with suppress(KVClusterError):
            _results([worker.close.remote() for worker in workers], _CLOSE_TIMEOUT_S)
        for worker in workers:
            ray.kill(worker)


def _results(references: list[Any], timeout_s: float) -> list[Any]:
    try:
        return list(ray.get(references, timeout=timeout_s))
    except RayError as error:
        cause = describe_error(getattr(error, "cause", None) or error)
        raise KVClusterError(f"a replay worker failed: {cause}") from error
