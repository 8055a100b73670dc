"""A tree's hit counts, and its Prometheus metrics."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import Counter, Gauge

from kvcluster._metrics.definitions import PREFIX
from kvcluster.worker._tree.nodes import CacheStatus
from kvcluster.worker._tree.tiers import Tiers


@dataclass(frozen=True, kw_only=True)
class TreeStats:
    """A token counts for the tier where its match found it. Input tokens include partial blocks."""

    num_requests: int = 0
    num_hit_requests: int = 0
    num_input_tokens: int = 0
    num_gpu_hit_tokens: int = 0
    num_cpu_hit_tokens: int = 0
    num_storage_hit_tokens: int = 0

    @property
    def hit_req_ratio(self) -> float:
        return self.num_hit_requests / max(1, self.num_requests)

    @property
    def gpu_hit_token_ratio(self) -> float:
        return self.num_gpu_hit_tokens / max(1, self.num_input_tokens)

    @property
    def cpu_hit_token_ratio(self) -> float:
        return self.num_cpu_hit_tokens / max(1, self.num_input_tokens)

    @property
    def storage_hit_token_ratio(self) -> float:
        return self.num_storage_hit_tokens / max(1, self.num_input_tokens)

    @property
    def hit_token_ratio(self) -> float:
        return self.gpu_hit_token_ratio + self.cpu_hit_token_ratio + self.storage_hit_token_ratio


class Hits(NamedTuple):
    """One request's hit tokens, by tier."""

    gpu: int
    cpu: int
    storage: int


class _Metrics:
    def __init__(self) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"{PREFIX}tree_{name}", text, ["tree", *labels])

        self.requests = counter("requests", "Requests that got their blocks")
        self.hit_requests = counter("hit_requests", "Requests with at least one hit")
        self.refusals = counter("refusals", "Calls that found no room on the device")
        self.input_tokens = counter("input_tokens", "Prompt tokens, with those of partial blocks")
        self.hit_tokens = counter("hit_tokens", "Prompt tokens by the tier where they were found", "tier")
        self.copies = counter("copied_blocks", "Blocks copied between tiers", "direction", "outcome")
        self.timeouts = counter("timeouts", "Calls that stopped waiting for copies")
        self.blocks = Gauge(f"{PREFIX}tree_blocks", "Blocks of a pool, by use", ["tree", "tier", "state"])


# Only a process that makes a tree gets these in its default registry.
_metrics = functools.cache(_Metrics)

_BLOCK_COUNTS: dict[tuple[str, str], Callable[[Tiers], int]] = {
    ("gpu", "free"): lambda tiers: len(tiers.free_device),
    ("gpu", "cached"): lambda tiers: len(tiers.idle),
    ("gpu", "held"): lambda tiers: tiers.free_device.capacity - len(tiers.free_device) - len(tiers.idle),
    ("cpu", "free"): lambda tiers: len(tiers.free_host),
    ("cpu", "cached"): lambda tiers: tiers.free_host.capacity - len(tiers.free_host),
}


class Meter:
    """Prometheus's counters only ever rise. Assigning to `stats` resets that alone."""

    def __init__(self, name: str, tiers: Tiers) -> None:
        self.stats = TreeStats()
        self._name, self._metrics = name, _metrics()
        # The registry must not keep a tree alive.
        reference = weakref.ref(tiers)
        for labels, count in _BLOCK_COUNTS.items():
            self._metrics.blocks.labels(name, *labels).set_function(functools.partial(_count_blocks, reference, count))

    def count_request(self, num_tokens: int, hits: Hits) -> None:
        stats, metrics = self.stats, self._metrics
        self.stats = TreeStats(
            num_requests=stats.num_requests + 1,
            num_hit_requests=stats.num_hit_requests + any(hits),
            num_input_tokens=stats.num_input_tokens + num_tokens,
            num_gpu_hit_tokens=stats.num_gpu_hit_tokens + hits.gpu,
            num_cpu_hit_tokens=stats.num_cpu_hit_tokens + hits.cpu,
            num_storage_hit_tokens=stats.num_storage_hit_tokens + hits.storage,
        )
        metrics.requests.labels(self._name).inc()
        metrics.hit_requests.labels(self._name).inc(any(hits))
        metrics.input_tokens.labels(self._name).inc(num_tokens)
        for tier, num_hit_tokens in hits._asdict().items():
            metrics.hit_tokens.labels(self._name, tier).inc(num_hit_tokens)

    def count_copies(self, direction: CacheStatus, num_done: int, num_failed: int = 0) -> None:
        for outcome, num_blocks in (("done", num_done), ("failed", num_failed)):
            self._metrics.copies.labels(self._name, direction.name.lower(), outcome).inc(num_blocks)

    def count_refusal(self) -> None:
        self._metrics.refusals.labels(self._name).inc()

    def count_timeout(self) -> None:
        self._metrics.timeouts.labels(self._name).inc()


def _count_blocks(reference: "weakref.ref[Tiers]", count: Callable[[Tiers], int]) -> float:
    return 0 if (tiers := reference()) is None else count(tiers)
