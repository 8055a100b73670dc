"""A term as the outbox measures it."""

from collections.abc import Iterator

from kvcluster._manager.admin.report import pool_status
from kvcluster._manager.context import Context
from kvcluster._manager.feature import Feature
from kvcluster._metrics import definitions as metric
from kvcluster._metrics.tally import Sample


class TermGauges:
    def __init__(self, context: Context, features: list[Feature]) -> None:
        self._context, self._features = context, features
        self.take_changes = context.recorder.take_changes

    def gauges(self) -> Iterator[Sample]:
        yield from self._context.recorder.usage()
        for feature in self._features:
            yield from feature.gauges()
        for pool_id in list(self._context.election.state.members):
            if pool_id in self._context.election.state.members:
                yield from self._pool(pool_id)

    def _pool(self, pool_id: str) -> Iterator[Sample]:
        pool = pool_status(self._context, pool_id)
        node = pool.node_id[: metric.NODE_ID_CHARS]
        for state in metric.METRICS[metric.POOL_STATE].variants:
            yield metric.POOL_STATE, node, state, int(pool.state == state)
        for kind in metric.METRICS[metric.POOL_BYTES].variants:
            yield metric.POOL_BYTES, node, kind, getattr(pool, f"{kind}_bytes")
        yield metric.POOL_BLOCKS, node, "", pool.num_blocks
