"""Belady's bound: evict the block whose next use is furthest away."""

import heapq

import numpy as np

from kvcluster._core.kernels import i64, nogil_kernel
from kvcluster._core.types import BoolArray, Int32Array, Records
from kvcluster._optimizer.workload import Workload

_NEVER = 0


def belady_hit_rate(workload: Workload, capacity_blocks: int) -> float:
    next_use = _next_uses(workload.steps, workload.ids, workload.is_local, workload.num_ids)
    capacity_tokens = min(capacity_blocks * workload.block_size, 1 << 62)
    return _hit_tokens(workload.steps, workload.is_local, next_use, capacity_tokens) / workload.num_tokens


@nogil_kernel
def _next_uses(steps: Records, ids: Int32Array, is_local: BoolArray, num_ids: int) -> Int32Array:
    """For each position, where its block is next asked for. A block that will be written first need not be kept."""
    next_use = np.zeros(len(ids), np.int32)
    upcoming = np.zeros(num_ids + 1, np.int32)
    for index in range(len(steps) - 1, -1, -1):
        step = steps[index]
        for position in range(step.start, step.stop):
            next_use[position] = upcoming[ids[position]]
        for position in range(step.stop - 1, step.start - 1, -1):
            if step.is_query and not is_local[position]:
                upcoming[ids[position]] = position
            elif position < step.written_stop:
                upcoming[ids[position]] = _NEVER
    return next_use


@nogil_kernel
def _hit_tokens(steps: Records, is_local: BoolArray, next_use: Int32Array, capacity_tokens: int) -> int:
    # A cached block goes by the position of its next use. Within a request, deeper is later, so prefixes stay whole.
    is_cached = np.zeros(len(next_use), np.bool_)
    furthest_first = [(0, 0)]
    hit_tokens = used_tokens = 0
    for step in steps:
        is_counting = step.is_query
        for position in range(step.start, step.stop):
            if is_cached[position] or is_local[position]:
                hit_tokens += step.block_size * is_counting
            elif step.is_prefix_match:
                is_counting = False
            used_tokens -= step.block_size * is_cached[position]
            following = i64(next_use[position])
            if (
                following != _NEVER
                and not is_cached[following]
                and (is_cached[position] or position < step.written_stop)
            ):
                is_cached[following] = True
                used_tokens += step.block_size
                heapq.heappush(furthest_first, (-following, step.block_size))
        while used_tokens > capacity_tokens:
            negated, block_size = heapq.heappop(furthest_first)
            is_cached[-negated] = False
            used_tokens -= block_size
    return hit_tokens
