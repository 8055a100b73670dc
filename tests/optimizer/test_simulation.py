"""The one-pass curve, the simulator and Belady's bound, against plain Python."""

import functools
import itertools
import random

import numpy as np
import pytest

from kvcluster._optimizer.belady import belady_hit_rate
from kvcluster._optimizer.lru_curve import lru_curve
from kvcluster._optimizer.simulate import simulated_hit_rate
from kvcluster._optimizer.traces import Request
from kvcluster._optimizer.workload import pack
from tests.eviction.policies import lru


def request(keys, num_tokens=None, block_size=16, **fields):
    return Request(np.array(keys, np.int64), num_tokens or block_size * len(keys) + 3, block_size, **fields)


def random_chains(generator, num_chains, width=4, depth=5):
    steps = [[generator.randint(1, width) for _ in range(generator.randint(0, depth))] for _ in range(num_chains)]
    return [list(itertools.accumulate(path, lambda key, step: 10 * key + step)) for path in steps]


def plain_lru_hits(chains, capacity):
    order, num_hits = [], 0
    for chain in chains:
        num_hits += len(list(itertools.takewhile(order.__contains__, chain)))
        order = [*chain, *(key for key in order if key not in chain)][:capacity]
    return num_hits


def most_possible_hits(chains, capacity):
    @functools.cache
    def best(position, cached):
        if position == len(chains):
            return 0
        num_hits = len(list(itertools.takewhile(cached.__contains__, chains[position])))
        known = cached | set(chains[position])
        choices = itertools.combinations(known, min(capacity, len(known)))
        return num_hits + max(best(position + 1, frozenset(kept)) for kept in choices)

    return best(0, frozenset())


def test_the_worked_example():
    workload = pack([request([1, 2, 3], 50), request([1, 4], 32), request([1, 2, 3], 48), request([1, 4], 40)])
    curve, expected = lru_curve(workload), [tokens / 170 for tokens in (0, 48, 48, 64, 96, 96)]
    assert [curve.hit_rate(capacity) for capacity in range(6)] == expected
    assert [simulated_hit_rate(workload, lru, capacity) for capacity in range(6)] == expected
    assert [curve.capacity_for(percent) for percent in (50, 51, 90, 100)] == [1, 3, 4, 4]


@pytest.mark.parametrize("seed", range(5))
def test_the_curve_and_the_managers_lru_agree_with_a_plain_lru(seed):
    chains = random_chains(random.Random(seed), 600, width=2 + seed)
    workload = pack(map(request, chains))
    curve = lru_curve(workload)
    assert curve.is_exact
    for capacity in (1, 2, 7, 30, 200, 5000):
        expected = 16 * plain_lru_hits(chains, capacity) / workload.num_tokens
        assert curve.hit_rate(capacity) == simulated_hit_rate(workload, lru, capacity) == expected


@pytest.mark.parametrize("seed", range(10))
def test_belady_is_the_best_of_all_choices(seed):
    chains = random_chains(random.Random(seed), 12, width=2, depth=3)
    workload = pack(map(request, chains))
    for capacity in range(5):
        assert belady_hit_rate(workload, capacity) == 16 * most_possible_hits(chains, capacity) / workload.num_tokens


@pytest.mark.parametrize(
    ("requests", "hit_blocks"),
    [
        pytest.param([request([1, 2], instance_id="a"), request([1, 2], instance_id="b")], 0, id="instances"),
        pytest.param([request([1, 2], num_written=0), request([1, 2], num_written=0)], 0, id="gets do not write"),
        pytest.param([request([1, 2], is_query=False), request([1, 2, 3], num_written=0)], 2, id="writes"),
        pytest.param([request([1, 2]), request([7, 1, 8, 2], is_prefix_match=False)], 2, id="batch get"),
        pytest.param([request([2]), request([1, 2, 3, 4], local=np.array([1, 0, 0, 1], bool))], 2, id="local hits"),
        pytest.param([request([5, 5, 6, 5]), request([5, 6]), request([6, 5])], 4, id="keys in any order"),
    ],
)
def test_all_three_score_each_kind_of_request_alike(requests, hit_blocks):
    workload = pack(requests)
    expected = 16 * hit_blocks / workload.num_tokens
    assert lru_curve(workload).ceiling == simulated_hit_rate(workload, lru, 50) == expected
    assert belady_hit_rate(workload, 50) == expected


def test_a_get_that_does_not_write_back_makes_the_curve_inexact():
    get = request([1], num_written=0)
    workload = pack([request([1], is_query=False), request([2], is_query=False), get, get])
    assert not lru_curve(workload).is_exact
    assert simulated_hit_rate(workload, lru, 1) == 0


def test_a_block_takes_room_in_proportion_to_its_tokens():
    workload = pack([request([1], block_size=48, instance_id="a"), request([1], block_size=16, instance_id="b")] * 2)
    curve = lru_curve(workload)
    assert (workload.block_size, curve.capacity_for(100)) == (16, 4)
    assert curve.hit_rate(3) == simulated_hit_rate(workload, lru, 3) == 0
