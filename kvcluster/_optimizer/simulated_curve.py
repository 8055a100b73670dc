"""Hit rates that one pass cannot tell: `adaptive`'s, and LRU's where windows make a save depend on the capacity."""

import functools

from kvcluster._core.settings.config import PolicyName
from kvcluster._index.eviction.policy import Policy
from kvcluster._optimizer.model.footprint import Footprint
from kvcluster._optimizer.simulate import SimulatedCache, simulate, simulated_hit_rate
from kvcluster._optimizer.workload import Workload

_LRU = functools.partial(Policy, "lru")
# A search ends once it has the capacity to within this share.
_PRECISION = 1 / 32


class SimulatedCurve:
    """Like `LruCurve`, with a simulation for each capacity."""

    is_exact = True

    def __init__(self, workload: Workload, footprint: Footprint, policy: PolicyName = "lru") -> None:
        self._workload, self._footprint, self._make_policy = workload, footprint, functools.partial(Policy, policy)
        unlimited = SimulatedCache(_LRU, 1 << 62, workload.num_ids, footprint)
        self.ceiling = simulate(workload, unlimited)
        self.max_blocks = -(-unlimited.used // footprint.layout(workload.block_size).block_bytes)
        self._rates = {0: self._simulate(0), self.max_blocks: self.ceiling}

    def hit_rate(self, capacity_blocks: int) -> float:
        capacity_blocks = min(capacity_blocks, self.max_blocks)
        if capacity_blocks not in self._rates:
            self._rates[capacity_blocks] = self._simulate(capacity_blocks)
        return self._rates[capacity_blocks]

    def capacity_for(self, percent: int) -> int:
        """About the least capacity that reaches this percentage of the ceiling."""
        wanted = self.ceiling * (percent / 100)
        enough = min(capacity for capacity, rate in self._rates.items() if rate >= wanted)
        short = max((capacity for capacity in self._rates if capacity < enough), default=0)
        while enough - short > max(1, _PRECISION * enough):
            middle = (short + enough) // 2
            short, enough = (short, middle) if self.hit_rate(middle) >= wanted else (middle, enough)
        return enough

    def _simulate(self, capacity_blocks: int) -> float:
        return simulated_hit_rate(self._workload, self._make_policy, capacity_blocks, self._footprint)
