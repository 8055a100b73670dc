"""A trace through several replicas, each with a cache of its own, behind a router and in front of one cluster.

A fixed number of requests wait for their first token, so the trace's own pace does not matter. A replica computes one
prefill at a time, and a load delays only its own request.
"""

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from kvcluster._core.types import Int32Array
from kvcluster._optimizer.simulate import SimulatedCache
from kvcluster._optimizer.workload import Workload
from kvcluster._routing.baselines import Baseline, RoundRobinRouter, StickyRouter
from kvcluster._routing.estimates import Estimate, Hit, Rates, estimate, hit_of
from kvcluster._routing.replica import OwnCache
from kvcluster._routing.scoring import Prompt, Route, Scorer

_BASELINES: dict[str, Callable[[int], Baseline]] = {"round-robin": RoundRobinRouter, "sticky": StickyRouter}
ROUTINGS = (*_BASELINES, "kvcluster")
_RATES = Rates()
_NOBODY = -1


class Fleet(NamedTuple):
    num_replicas: int
    own_cache_tokens: int
    # How many requests wait for their first token at any time, in the whole fleet.
    concurrency: int


class Outcome(BaseModel):
    # These three are shares of the input tokens.
    own_hit_rate: float
    cluster_hit_rate: float
    computed_share: float
    # The busiest replica's against the mean.
    peak_computed: float
    peak_requests: float
    mean_first_token_s: float
    p99_first_token_s: float


def simulate_fleet(workload: Workload, fleet: Fleet, routing: str, cluster: SimulatedCache) -> Outcome:
    simulation = _Simulation(workload, fleet, routing, cluster)
    served = []
    for step in workload.steps:
        start, stop, written_stop, _, num_tokens, is_query, _ = step.item()
        if is_query:
            served.append(simulation.serve(workload.ids[start:stop], num_tokens, written_stop - start))
        else:
            simulation.write(workload.ids[start:written_stop])
    replicas = [replica for replica, _ in served]
    own, local, remote, computed, _, first_token_s = np.array([each for _, each in served]).T
    return Outcome(
        own_hit_rate=own.sum() / workload.num_tokens,
        cluster_hit_rate=(local + remote).sum() / workload.num_tokens,
        computed_share=computed.sum() / workload.num_tokens,
        peak_computed=np.bincount(replicas, computed).max() * fleet.num_replicas / max(1, computed.sum()),
        peak_requests=np.bincount(replicas).max() * fleet.num_replicas / len(replicas),
        mean_first_token_s=first_token_s.mean(),
        p99_first_token_s=np.percentile(first_token_s, 99),
    )


class _Simulation:
    """Replica i is on node i. A block is stored on its writer's node, and moves to one that uses it twice in a row."""

    def __init__(self, workload: Workload, fleet: Fleet, routing: str, cluster: SimulatedCache) -> None:
        self._cluster, self._block_size, self._concurrency = cluster, workload.block_size, fleet.concurrency
        self._nodes = {number: number for number in range(fleet.num_replicas)}
        self._own_caches = [OwnCache(fleet.own_cache_tokens // self._block_size) for _ in self._nodes]
        self._baseline = _BASELINES[routing](fleet.num_replicas) if routing in _BASELINES else None
        self._scorer = Scorer[int](_RATES, fleet.own_cache_tokens, self._block_size)
        self._node_of = np.zeros(workload.num_ids + 1, np.int16)
        self._last_user = np.full(workload.num_ids + 1, _NOBODY, np.int16)
        self._now_s, self._free_at_s, self._num_served = 0.0, [0.0] * fleet.num_replicas, 0
        self._first_tokens: list[tuple[float, int, Route[int] | None]] = []

    def serve(self, ids: Int32Array, num_tokens: int, num_written: int) -> tuple[int, Estimate]:
        if len(self._first_tokens) == self._concurrency:
            self._now_s, _, finished = heapq.heappop(self._first_tokens)
            if finished is not None:
                self._scorer.finish(finished, self._now_s)
        size, chunks, route = self._block_size, ids.tolist(), None
        if self._baseline is None:
            route = self._scorer.route(Prompt(num_tokens, chunks, self._look_up(ids)), self._nodes, self._now_s)
            replica = route.replica
        else:
            replica = self._baseline.route(ids.astype(np.int64))
        # The engine makes a look-up of its own, which the eviction policy sees too.
        hit, num_own = self._look_up(ids), self._own_caches[replica].match(chunks)
        queue_s = max(0.0, self._free_at_s[replica] - self._now_s)
        actual = estimate(_RATES, num_tokens, hit, replica, num_own * size, queue_s)
        self._free_at_s[replica] = self._now_s + queue_s + actual.computed_tokens / _RATES.prefill_tokens_per_s
        self._num_served += 1
        heapq.heappush(self._first_tokens, (self._now_s + actual.first_token_s, self._num_served, route))

        num_hits = hit.num_tokens // size
        loaded = ids[num_own:num_hits]
        self._node_of[loaded[self._last_user[loaded] == replica]] = replica
        self._node_of[ids[num_hits:]] = self._last_user[ids] = replica
        self._own_caches[replica].use(chunks)
        if num_written and num_hits < len(ids):
            self._cluster.write(ids[:num_written], size)
        return replica, actual

    def write(self, ids: Int32Array) -> None:
        """A write that the trace records apart, which comes from the replica that last had most of its prefix."""
        if len(ids):
            users = self._last_user[ids]
            replica = int(users[users != _NOBODY][-1:].sum())
            self._node_of[ids[users == _NOBODY]] = self._last_user[ids] = replica
            self._own_caches[replica].use(ids.tolist())
            self._cluster.write(ids, self._block_size)

    def _look_up(self, ids: Int32Array) -> Hit:
        num_hits = self._cluster.look_up(ids, np.zeros(len(ids), np.bool_), True, self._block_size)
        return hit_of(self._node_of[ids[:num_hits]], self._block_size, self._nodes)
