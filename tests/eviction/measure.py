"""Print the figures of docs/eviction.md that no command gives: `python -m tests.eviction.measure [TRACE...]`."""

import sys
import time

import numpy as np

from kvcluster._optimizer.lru_curve import lru_curve
from kvcluster._optimizer.simulate import SimulatedCache, simulated_hit_rate
from kvcluster._optimizer.traces import read_trace
from tests.eviction.policies import adaptive, lru
from tests.eviction.workloads import SHAPES, packed
from tests.placement.fleet import Fleet, sticky


def print_hit_rates():
    traces = {name: shape(6000) for name, shape in SHAPES.items()}
    for before, after in (("documents", "chats"), ("chats", "recency"), ("loop", "recency"), ("recency", "loop")):
        traces[f"{before}, then {after}"] = SHAPES[before](5000) + SHAPES[after](5000, first_key=1 << 40)
    for name, chains in traces.items():
        workload = packed(chains)
        curve = lru_curve(workload)
        rates = [(curve.hit_rate(c), simulated_hit_rate(workload, adaptive, c)) for c in (300, 1000, 3000, 6000)]
        print(f"| {name} |", *(f"{lru:.3f} / {adaptive:.3f} |" for lru, adaptive in rates))


def print_eight_pools(trace):
    requests, cells = list(read_trace(trace)), []
    for policy, may_decline in (("lru", False), ("adaptive", False), ("adaptive", True)):
        fleet = Fleet([3000 // 8] * 8, policy)
        sticky([request.keys.tolist() for request in requests if len(request.keys)], fleet, 8, may_decline)
        hit_rate = fleet.counts["hits"] * requests[0].block_size / sum(request.num_tokens for request in requests)
        cells.append(f"{hit_rate:.4f} / {fleet.counts['written']:,} |")
    print(f"| {trace} |", *cells)


class Timed:
    def __init__(self, policy):
        self.policy, self.times_s = policy, {"on_lookup": [], "on_write": [], "evict": []}

    def __getattr__(self, name):
        method = getattr(self.policy, name)

        def call(*arguments):
            start_s = time.perf_counter()
            result = method(*arguments)
            if name != "on_lookup" or len(arguments[0]):
                self.times_s.get(name, []).append(time.perf_counter() - start_s)
            return result

        return call


def print_call_times(make_policy):
    cache = SimulatedCache(lambda blocks: Timed(make_policy(blocks)), 1 << 20, 1 << 22)
    for prompt in (np.random.default_rng(0).random(100_000) ** 2 * 60_000).astype(np.int32):
        ids = np.arange(1, 65, dtype=np.int32) + 64 * prompt
        if cache.look_up(ids, np.zeros(64, np.bool_), True) < 64:
            cache.write(ids, 1)
    for name, times_s in cache._policy.times_s.items():
        median_us, p99_us = np.percentile(times_s[len(times_s) // 2 :], [50, 99]) * 1e6
        print(f"{make_policy.__name__}.{name}: median {median_us:.1f} µs, 99th percentile {p99_us:.0f} µs")


if __name__ == "__main__":
    for trace in sys.argv[1:]:
        print_eight_pools(trace)
    print_hit_rates()
    print_call_times(lru)
    print_call_times(adaptive)
