"""LRU's hit rate at every capacity, from one pass.

A block is cached at capacity C if it ranks within the C most recently used. A Fenwick tree over the moments of use,
in which only each block's last use counts, gives that rank in O(log n).
"""

from dataclasses import dataclass

import numpy as np

from kvcluster._core.kernels import nogil_kernel
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._index.eviction.ranks import add_weight, weight_before
from kvcluster._optimizer.workload import Workload


@dataclass(frozen=True)
class LruCurve:
    # Entry C is for a capacity of C blocks. The last holds for any greater capacity.
    hit_tokens: Int64Array
    num_tokens: int
    # False if some query does not write back blocks that it could miss. What it refreshes then depends on the
    # capacity, which no single pass can follow, and the curve assumes that it did write them.
    is_exact: bool

    @property
    def ceiling(self) -> float:
        return self.hit_rate(len(self.hit_tokens))

    @property
    def max_blocks(self) -> int:
        """A capacity that holds every block."""
        return len(self.hit_tokens) - 1

    def hit_rate(self, capacity_blocks: int) -> float:
        return int(self.hit_tokens[min(capacity_blocks, self.max_blocks)]) / self.num_tokens

    def capacity_for(self, percent: int) -> int:
        """The least capacity that reaches this percentage of the ceiling."""
        return int(np.searchsorted(self.hit_tokens, -(-int(self.hit_tokens[-1]) * percent // 100)))


def lru_curve(workload: Workload) -> LruCurve:
    steps = workload.steps
    longest = int((steps["stop"] - steps["start"]).max())
    hit_tokens = np.zeros(workload.num_ids * int(steps["block_size"].max()) // workload.block_size + 1, np.int64)
    is_exact = _score(
        steps, workload.ids, workload.is_local, workload.block_size, workload.num_ids, longest, hit_tokens
    )
    return LruCurve(np.cumsum(hit_tokens, out=hit_tokens), workload.num_tokens, is_exact)


@nogil_kernel
def _score(
    steps: Records, ids: Int32Array, is_local: BoolArray, unit: int, num_ids: int, longest: int, hit_tokens: Int64Array
) -> bool:
    """Add each hit's tokens at the least capacity that has it."""
    # Moments are renumbered when they run out, so the tree's size follows the distinct blocks, not the trace.
    sums = np.zeros(2 * num_ids + longest + 2, np.int64)
    used_by = np.zeros(len(sums), np.int32)
    used_at = np.zeros(num_ids + 1, np.int64)
    weights = np.zeros(num_ids + 1, np.int64)
    now = total = 0
    is_exact = True
    for step in steps:
        needed = 0
        for position in range(step.start, step.stop if step.is_query else step.start):
            block = ids[position]
            if not is_local[position]:
                if used_at[block] == 0:
                    if step.is_prefix_match:
                        break
                    continue
                rank = total - weight_before(sums, used_at[block])
                needed = max(needed, rank) if step.is_prefix_match else rank
            hit_tokens[needed if step.is_prefix_match or not is_local[position] else 0] += step.block_size
        if now + step.stop - step.start >= len(sums):
            sums[:] = 0
            last, now = now, 0
            for moment in range(1, last + 1):
                if used_at[used_by[moment]] == moment:
                    now += 1
                    used_by[now] = used_by[moment]
                    used_at[used_by[now]] = now
                    add_weight(sums, now, weights[used_by[now]])
        for position in range(step.stop - 1, step.start - 1, -1):
            block = ids[position]
            if used_at[block]:
                is_exact &= position < step.written_stop
                add_weight(sums, used_at[block], -weights[block])
            elif position < step.written_stop:
                weights[block] = step.block_size // unit
                total += weights[block]
            else:
                continue
            now += 1
            used_by[now], used_at[block] = block, now
            add_weight(sums, now, weights[block])
    return is_exact
