"""The actor that runs a replay's engines."""

from collections.abc import Sequence

from kvcluster import Stub
from kvcluster._optimizer.traces import Request
from kvcluster._workloads.fleet.engine import Engine, Shape
from kvcluster._workloads.fleet.tally import Tally


class Worker:
    """Runs as a Ray actor, and takes requests in batches because an actor call costs more than a request."""

    def __init__(self, stub: Stub, shape: Shape) -> None:
        self._stub, self._shape = stub, shape
        self._engines: dict[str | None, Engine] = {}

    def serve(self, node_ids: Sequence[str | None], requests: Sequence[tuple[int, Request]]) -> Tally:
        """It has an engine on each of the nodes. Each request comes with its node's position among them."""
        engines = [self._engines.get(node_id) or Engine(self._stub, self._shape, node_id) for node_id in node_ids]
        self._engines = dict(zip(node_ids, engines, strict=True))
        tally = Tally()
        for node, request in requests:
            engines[node].serve(request, tally)
        tally.counts["steps"] = len(requests)
        for engine in engines:
            tally.counts += engine.take_counters()
        return tally

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()
