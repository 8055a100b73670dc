"""The connector's counters, in vLLM's log and on its /metrics."""

from collections import Counter
from typing import Any

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvcluster.integrations._vllm.ledger import COUNTERS


class Stats(KVConnectorStats):  # type: ignore[misc]
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(
        self, config: Any, metric_types: dict[type, Any], label_names: list[str], labels: dict[int, list[object]]
    ) -> None:
        super().__init__(config, metric_types, label_names, labels)
        self._counters: dict[tuple[str, int], Any] = {}
        for name, text in COUNTERS.items():
            counter = metric_types[prometheus_client.Counter](
                name=f"vllm:kvcluster_{name}", documentation=text, labelnames=label_names
            )
            self._counters |= {(name, engine): counter.labels(*values) for engine, values in labels.items()}

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, count in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(count)
