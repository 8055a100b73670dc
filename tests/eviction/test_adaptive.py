"""How many hits the adaptive policy earns."""

import random
from functools import partial

import numpy as np
import pytest

from kvcluster._optimizer.lru_curve import lru_curve
from kvcluster._optimizer.simulate import SimulatedCache, simulated_hit_rate
from tests.eviction import workloads
from tests.eviction.policies import adaptive
from tests.eviction.workloads import BLOCK_SIZE, SHAPES, packed


def gain_over_lru(chains, capacity, policy=adaptive):
    workload = packed(chains)
    return simulated_hit_rate(workload, policy, capacity) - lru_curve(workload).hit_rate(capacity)


@pytest.mark.parametrize(
    ("shape", "least_gain"),
    [
        ("chats", 0.08),
        ("documents", 0.08),
        ("loop", 0.15),
        ("chats_with_scans", 0.04),
        ("recency", -0.01),
        ("uniform", -0.01),
    ],
)
def test_it_beats_lru_where_that_is_possible_and_stays_close_elsewhere(shape, least_gain):
    assert gain_over_lru(SHAPES[shape](6000), 1000) > least_gain


@pytest.mark.parametrize(
    ("before", "after", "least_gain"),
    [
        ("documents", "chats", 0.05),
        ("documents", "documents", 0.05),
        ("recency", "loop", 0.1),
        ("loop", "recency", -0.07),
    ],
)
def test_it_follows_a_change_of_workload(before, after, least_gain):
    """Only the requests after the change count."""
    first, second = SHAPES[before](4000), SHAPES[after](4000, first_key=1 << 40)
    first_blocks, second_blocks = sum(map(len, first)), sum(map(len, second))
    gained_blocks = gain_over_lru(first + second, 1000) * (first_blocks + second_blocks)
    gained_blocks -= gain_over_lru(first, 1000) * first_blocks
    assert gained_blocks / second_blocks > least_gain


def test_a_history_smaller_than_the_cache_still_learns_long_waits():
    assert gain_over_lru(workloads.loop(6000), 2000, partial(adaptive, min_history=1024)) > 0.25


def test_repeated_and_interleaved_calls_cost_little():
    workload, generator = packed(workloads.chats(6000)), random.Random(0)
    cache, calls = SimulatedCache(adaptive, 1000, workload.num_ids), []
    for number, step in enumerate(workload.steps):
        ids = workload.ids[step["start"] : step["stop"]]
        # A look-up, two more, half of the chain, and then all of it from two ranks.
        moments = np.cumsum([number, *(generator.random() for _ in range(5))])
        calls += [(moment, call, ids) for call, moment in enumerate(moments)]
    hit_tokens = 0
    for _, call, ids in sorted(calls, key=lambda entry: entry[0]):
        if call < 3:
            hit_tokens += cache.look_up(ids, np.zeros(len(ids), np.bool_), True) * BLOCK_SIZE * (call == 0)
        else:
            cache.write(ids[: (len(ids) + 1) // 2] if call == 3 else ids, 1)
    assert hit_tokens / workload.num_tokens > simulated_hit_rate(workload, adaptive, 1000) - 0.03
